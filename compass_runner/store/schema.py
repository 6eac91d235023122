"""The tables, as the newest migration leaves them. A test checks that the two agree."""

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
    """Stores any JSON value as ASCII text, so it can hold the NULs that PostgreSQL would refuse."""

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

# A browser's cookie, or the code of a link. It is valid only while its token is stored.
sign_ins = Table(
    "sign_ins", metadata, _key("digest"), _has("kind"), _has("token_id"), _has("expires_at", Double)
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
    _has("labels", Json),
    _has("features", Json),
    # The server that holds its link, if any does.
    Column("server_id", Text),
    _has("lost", Boolean),
    _has("draining", Boolean, False),
    # Whether it belongs to one `run` process, and so takes nobody else's work.
    _has("private", Boolean),
)

servers = Table("servers", metadata, _key("id"), _has("beat", BigInteger))

relays = Table(
    "relays",
    metadata,
    _key("origin"),
    _key("seq", BigInteger),
    _has("runner_id"),
    # The runner process that the command is for. Another has no record of whether it ran.
    _has("boot_id", Json),
    _has("frame"),
    Column("reply", Text),
)

containers = Table(
    "containers",
    metadata,
    _key("tenant"),
    _key("name"),
    _has("account"),
    _has("runner_id"),
    _has("labels", Json, []),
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
    # The labels of its first container, for when it must resume on another runner.
    _has("labels", Json),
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
    # The length of the entries' JSON. Those that were stored before schema 0002 are not counted.
    Column("size", BigInteger, nullable=False, server_default="0"),
    # A client has let it have so many peers, nested so deep. A step's limits are in its plan.
    Column("max_peers", BigInteger),
    Column("peer_depth", BigInteger),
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

# This is separate from `entries`, so that a repeat is still known once its entry is archived.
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
    Column("end_seq", BigInteger),
    Column("outcome", Json),
    sqlite_with_rowid=False,
)

plans = Table(
    "plans",
    metadata,
    _key("id"),
    _has("tenant"),
    _has("account"),
    _has("name"),
    Column("origin", Text),
    # Who runs the plan: the runner id of one `run` process, or "" for the `serve` processes.
    _has("scope"),
    _has("state"),
    # The state it will take once its running steps have ended. No step begins meanwhile.
    Column("halt", Text),
    Column("reason", Json),
    # Why its next step has no runner, as last reported.
    Column("waiting", Json),
    _has("options", Json),
    # The account that continued it last, and so gave it these options.
    Column("continued_by", Text),
    _has("context", Json),
    # Null until it has been reserved.
    Column("branch", Text),
    # The commits of finished steps, but for those that a later one is known to contain. It is null
    # in a plan from before schema 0003.
    Column("holds", Json),
    Column("max_parallel", BigInteger),
    Column("spend_cap", Double),
    _has("spent", Double, 0),
    Column("currency", Json),
    # The most that one round of an agent has cost, or null while that is not known.
    Column("turn_cost", Double),
    # The agents whose providers have refused. See `policy.providers`.
    Column("refusals", Json),
    # Counted down by the heartbeat, so that a jump of the wall clock ends no plan.
    Column("time_left", Double),
    # Higher for the plan that was given a slot more recently.
    _has("served", BigInteger, 0),
    _has("first_event", BigInteger, 1),
    _has("last_event", BigInteger, 0),
    _has("created_at", Double),
    Column("ended_at", Double),
    Index("plans_by_scope", "scope", "state"),
    Index("plans_by_age", "tenant", "created_at"),
)

steps = Table(
    "steps",
    metadata,
    _key("plan_id"),
    _key("position", BigInteger),
    _has("id"),
    # Names its work on the branch, so that landing twice lands once.
    _has("key"),
    # A commit that had landed before the key was first used, or "" for none. Null until then.
    Column("since", Text),
    # Null for a join.
    Column("definition", Json),
    # This repeats the definition's `lock`, for queries.
    Column("lock", Text),
    Column("ticked", Boolean),
    # The positions of what it depends on. Unlike the edges, a ticked step has them too.
    Column("waits_for", Json),
    # Whether the artifacts of other steps are restored in its workspace.
    Column("restores", Boolean),
    # Its agent and the features that its runner must have, or null if it needs no feature.
    Column("needs", Text),
    _has("state"),
    # Whether a person has yet to approve its start.
    Column("gated", Boolean),
    # The `Stage` with which its next attempt begins, or null for the first.
    Column("opening", Json),
    # Who was given its latest turn.
    Column("agent", Text),
    # A join, or a step that was done from the outset. It only passes the order on.
    _has("free", Boolean),
    # How many it still waits for; -1 once one of them has failed.
    _has("blockers", BigInteger),
    _has("attempts", BigInteger),
    _has("failures", BigInteger),
    # How many of its attempts were interrupted, which costs no retry.
    _has("setbacks", BigInteger),
    Column("session_id", Text),
    Column("started_at", Double),
    Column("ended_at", Double),
    Column("result", Json),
    Index("steps_by_state", "plan_id", "state", "position"),
)

step_edges = Table(
    "step_edges",
    metadata,
    _key("plan_id"),
    _key("earlier", BigInteger),
    _key("later", BigInteger),
    sqlite_with_rowid=False,
)

# Each running step has one claim. `max-parallel` is enforced by counting those not parked.
claims = Table(
    "claims",
    metadata,
    _key("token"),
    _has("plan_id"),
    _has("position", BigInteger),
    _has("scope"),
    _has("container"),
    _has("session_id"),
    # The supervisor that works on it; null if that one has released it.
    Column("owner", Text),
    _has("beat", BigInteger, 0),
    Column("halt", Text),
    # Only a supervisor of schema 0001 writes this: how the attempt ended, ahead of its removal.
    Column("verdict", Json),
    # Where its container was placed. It is null in a claim from schema 0001.
    Column("runner_id", Text),
    # The step's inputs as they were at the claim, so that a repeated `begin` has the same.
    Column("inputs", Json),
    # How far its attempt has got, as a `Stage`.
    Column("stage", Json),
    # What it waits for while it has no slot, and the earliest time at which it can go on.
    Column("parked", Text),
    Column("wake_at", Double),
    # Why it is parked or halted, in words for the user.
    Column("reason", Json),
    # What its agent has reported in this round, or null if no agent has a turn in it.
    Column("cost", Double),
    # This is true once the spend cap has refused its agent a peer's turn, or has ended one.
    Column("capped", Boolean),
)

# An agent that another has spawned. Its `id` is that of its session.
peers = Table(
    "peers",
    metadata,
    _key("id"),
    _has("tenant"),
    _has("account"),
    # Who keeps it, as for a plan.
    _has("scope"),
    # The session at the top of its tree and the one that spawned it. A base names one lifetime.
    _has("root_id"),
    _has("root_base", BigInteger),
    _has("parent_id"),
    _has("parent_base", BigInteger),
    # The names from the root down to its own, joined by "/".
    _has("path"),
    # The step that the root belongs to, if any. The id is "" once that is no longer in the plan.
    Column("plan_id", Text),
    Column("step_id", Text),
    _has("runner_id"),
    _has("container"),
    _has("agent"),
    # This is equal for two spawns that ask for the same.
    _has("digest"),
    # The `begin` that starts it, until it has ended.
    Column("command", Json),
    # Its `peers.Phase`, and why it ends.
    _has("state"),
    Column("reason", Json),
    Column("cost", Double),
    Column("currency", Json),
    Column("denied", Json),
    Column("unread", Boolean),
    # This rises with each peer.
    _has("number", BigInteger),
    Index("peers_by_state", "state"),
    Index("peers_by_root", "root_id", "path"),
    Index("peers_by_step", "plan_id", "step_id"),
    Index("peers_by_number", "number"),
)

# The archive that an attempt has uploaded. `store.artifacts` describes its states.
artifacts = Table(
    "artifacts",
    metadata,
    _key("id"),
    _has("plan_id"),
    _has("step_key"),
    _has("claim"),
    _has("state"),
    _has("chunks", BigInteger, 0),
    Column("notes", Json),
    Index("artifacts_by_step", "plan_id", "step_key"),
    Index("artifacts_by_claim", "claim"),
    Index("artifacts_by_state", "state"),
)

artifact_chunks = Table(
    "artifact_chunks",
    metadata,
    _key("archive_id"),
    _key("seq", BigInteger),
    _has("data", LargeBinary),
)

# The container of each attempt that has ended, until its runner has confirmed that it is gone.
removals = Table(
    "removals",
    metadata,
    _key("tenant"),
    _key("container"),
    _has("runner_id"),
    _has("plan_id"),
    _has("step_id"),
    _has("scope"),
    # The `keep` command to send first, if its work could not be kept at the time.
    Column("keep", Json),
    # Whether the plan's end waits for it. It does so only for the first try.
    _has("awaited", Boolean),
    sqlite_with_rowid=False,
)

plan_events = Table(
    "plan_events",
    metadata,
    _key("plan_id"),
    _key("seq", BigInteger),
    _has("event", Json),
    sqlite_with_rowid=False,
)

# The events of this scope's plans are queued for a webhook until this time.
webhook = Table("webhook", metadata, _key("scope"), _has("until", Double))

# The events that have yet to be posted to it.
notifications = Table(
    "notifications",
    metadata,
    _key("plan_id"),
    _key("seq", BigInteger),
    # No server tries it before this time.
    _has("due", Double),
    _has("tries", BigInteger),
)
