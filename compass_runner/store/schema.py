"""The tables, as the newest migration leaves them. A test holds the two together."""

import json
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

metadata = MetaData()


class Json(TypeDecorator[Any]):
    """Any JSON value as ASCII text, which also lets in the NULs that PostgreSQL would refuse."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _has(name: str, kind: Any = Text, default: object = None) -> Column[Any]:
    return Column(name, kind, nullable=False, default=default)


tenants = Table(
    "tenants",
    metadata,
    _key("id"),
    _has("secrets_version", BigInteger, 0),
    _has("config_version", BigInteger, 0),
    Column("config_archive", Text),
)

secrets = Table("secrets", metadata, _key("tenant"), _key("name"), _has("value"))

# A runner's token has a `runner_id`, a client's an `account`.
tokens = Table(
    "tokens",
    metadata,
    _key("id"),
    Column("digest", Text, nullable=False, unique=True),
    _has("tenant"),
    Column("account", Text),
    Column("runner_id", Text),
    _has("created_at", Double),
)

runners = Table(
    "runners",
    metadata,
    _key("id"),
    _has("tenant"),
    _has("boot_id", Json),
    # Rises with every enroll. A write from a link with an older epoch is refused.
    _has("epoch", BigInteger),
    Column("agents", Json),
    Column("max_sessions", BigInteger),
)

containers = Table(
    "containers",
    metadata,
    _key("tenant"),
    _key("name"),
    _has("account"),
    _has("runner_id"),
    Index("containers_by_runner", "runner_id"),
)

sessions = Table(
    "sessions",
    metadata,
    _key("id"),
    _has("tenant"),
    _has("account"),
    _has("runner_id"),
    _has("container_name"),
    _has("agent"),
    _has("env", Json),
    # True from a start or a bind until that lifetime's `lifetime_end` is stored.
    _has("held", Boolean, True),
    _has("errored", Boolean, False),
    _has("base", BigInteger, 0),
    _has("last_seq", BigInteger, 0),
    _has("checkpoint_seq", BigInteger, 0),
    # Entries up to here are in `segments`; the rest, `tail_size` long, are in `entries`.
    _has("archived_seq", BigInteger, 0),
    _has("tail_size", BigInteger, 0),
    _has("updated_at", Double),
    Index("sessions_by_holder", "runner_id", "held"),
    Index("sessions_by_age", "tenant", "held", "updated_at"),
)

entries = Table(
    "entries",
    metadata,
    _key("session_id"),
    _key("seq", BigInteger),
    _has("size", BigInteger),
    _has("checkpoint", Boolean),
    _has("entry_json"),
)

# Apart from `entries`, so that a repeat is still known once its entry has been archived.
entry_keys = Table("entry_keys", metadata, _key("session_id"), _key("key"), sqlite_with_rowid=False)

segments = Table(
    "segments",
    metadata,
    _key("session_id"),
    _key("last_seq", BigInteger),
    _has("first_seq", BigInteger),
    _has("data", LargeBinary),
)

turns = Table(
    "turns",
    metadata,
    _key("session_id"),
    _key("turn_id", Json),
    # Null while the runner has accepted the turn but not yet sent its `prompt` entry.
    Column("prompt_seq", BigInteger),
    Column("outcome", Json),
    sqlite_with_rowid=False,
)
