from ..postgres import postgres, postgres_url  # noqa: F401
from .support import database, empty_database, store  # noqa: F401
