from ..store.support import empty_database  # noqa: F401
