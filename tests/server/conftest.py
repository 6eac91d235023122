from ..store.support import database, empty_database, store  # noqa: F401
from .support import world  # noqa: F401
