"""Brings a database up to today's schema, or refuses one that is newer."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from ..protocol.errors import Code, CompassError
from .schema import metadata

# Every revision in `migrations/versions`, oldest first.
REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007")

# Alembic keeps the migration under way in module globals.
_ALEMBIC = threading.Lock()


def is_current(db: Connection) -> bool:
    """Return whether the schema is today's, without writing or importing Alembic, which is slow.

    Raises `FAILED_PRECONDITION` if the schema is newer, or is another program's.
    """
    tables = inspect(db).get_table_names()
    if "alembic_version" not in tables:
        if tables:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"the database {db.engine.url.database} has another program's tables;"
                " choose an empty one with --db",
            )
        return False
    revision = db.scalar(text("SELECT version_num FROM alembic_version"))
    if revision is not None and revision not in REVISIONS:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"the database has schema {revision!r}, newer than this release's {REVISIONS[-1]!r};"
            " upgrade compass-runner",
        )
    return bool(revision == REVISIONS[-1])


def upgrade(db: Connection) -> None:
    """Make or migrate the tables, inside the caller's transaction."""
    if db.dialect.name == "postgresql":  # SQLite's write transaction is exclusive already.
        db.execute(text("SELECT pg_advisory_xact_lock(hashtext('compass.migrate'))"))
    if inspect(db).get_table_names():
        run_migrations(db)
        return
    # A new database gets today's tables at once. A test checks that the migrations agree.
    metadata.create_all(db, checkfirst=False)
    db.execute(text("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY NOT NULL)"))
    db.execute(text("INSERT INTO alembic_version VALUES (:newest)"), {"newest": REVISIONS[-1]})


def run_migrations(db: Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": db})
    folder = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", folder.replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(settings, "head")
