from .support import database, empty_database, store  # noqa: F401
