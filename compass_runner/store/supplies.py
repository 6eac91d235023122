"""A tenant's config bundle and secrets. Each has a version that rises with every change."""

from sqlalchemy import Connection, bindparam, delete, select, true, update

from ..protocol.calls import Config, Secrets
from ..protocol.errors import Code, CompassError
from ..protocol.limits import MAX_SECRETS
from .changes import announce
from .database import insert
from .prepared import Prepared
from .schema import secrets, sessions, tenants

# This is one statement, so that the values and the version are read at the same moment.
_SECRETS = Prepared(
    select(tenants.c.secrets_version, secrets.c.name, secrets.c.value)
    .outerjoin(secrets, secrets.c.tenant == tenants.c.id)
    .where(tenants.c.id == bindparam("tenant"))
)
_SECRETS_VERSION = Prepared(
    select(tenants.c.secrets_version).where(tenants.c.id == bindparam("tenant"))
)


def versions(db: Connection) -> dict[str, tuple[int, int]]:
    """Return each tenant's config version and secrets version."""
    rows = db.execute(select(tenants.c.id, tenants.c.config_version, tenants.c.secrets_version))
    return {tenant: (config, secret) for tenant, config, secret in rows}


def live_sessions(db: Connection, tenant: str) -> list[tuple[str, str]]:
    """Return the runner's id and the session's id for each held session of a tenant."""
    query = select(sessions.c.runner_id, sessions.c.id)
    rows = db.execute(query.where(sessions.c.tenant == tenant, sessions.c.held == true()))
    return [(runner_id, session_id) for runner_id, session_id in rows]


def push_config(db: Connection, tenant: str, archive: str) -> int:
    """Store a bundle and return its version. The same bundle again keeps the version."""
    row = db.execute(select(tenants).where(tenants.c.id == tenant).with_for_update()).one()
    if row.config_archive == archive:  # A new version would reload every session.
        return int(row.config_version)
    version: int = row.config_version + 1
    change = update(tenants).values(config_version=version, config_archive=archive)
    db.execute(change.where(tenants.c.id == tenant))
    announce(db, "supplies")
    return version


def config(db: Connection, tenant: str, have_version: int) -> Config:
    """Return the current bundle, without its archive if the caller has this version."""
    query = select(tenants.c.config_version, tenants.c.config_archive)
    row = db.execute(
        query.where(tenants.c.id == tenant, tenants.c.config_version != have_version)
    ).first()
    return Config(have_version) if row is None else Config(*row)


def read_secrets(db: Connection, tenant: str) -> Secrets:
    """Return a tenant's secrets, sorted by name, with their version."""
    rows = _SECRETS.all(db, tenant=tenant)
    # They are sorted here, since PostgreSQL's order depends on its locale.
    values = dict(sorted((name, value) for _, name, value in rows if name))
    return Secrets(rows[0].secrets_version if rows else 0, values)


def never_had_secrets(db: Connection, tenant: str) -> bool:
    return not any(row.secrets_version for row in _SECRETS_VERSION.all(db, tenant=tenant))


def set_secret(db: Connection, tenant: str, name: str, value: str) -> int:
    """Store a secret and return the new version. Raises `FAILED_PRECONDITION` for too many."""
    version = _next_secrets_version(db, tenant)
    if len(read_secrets(db, tenant).secrets.keys() | {name}) > MAX_SECRETS:
        raise CompassError(Code.FAILED_PRECONDITION, f"there are {MAX_SECRETS} secrets; remove one")
    new = insert(db, secrets).values(tenant=tenant, name=name, value=value)
    db.execute(new.on_conflict_do_update(index_elements=["tenant", "name"], set_={"value": value}))
    return version


def remove_secret(db: Connection, tenant: str, name: str) -> None:
    """Delete a secret, or raise `NOT_FOUND`."""
    _next_secrets_version(db, tenant)
    this = delete(secrets).where(secrets.c.tenant == tenant, secrets.c.name == name)
    if not db.execute(this).rowcount:
        raise CompassError(Code.NOT_FOUND, f"no secret {name}; see `secret list`")


def _next_secrets_version(db: Connection, tenant: str) -> int:
    announce(db, "supplies")
    change = update(tenants).values(secrets_version=tenants.c.secrets_version + 1)
    db.execute(change.where(tenants.c.id == tenant))
    return int(db.scalars(select(tenants.c.secrets_version).where(tenants.c.id == tenant)).one())
