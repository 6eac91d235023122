"""Tokens and their owners. Only a digest is stored, and a token is too random to need salt."""

import hashlib
import time
from collections.abc import Collection

from attrs import frozen
from sqlalchemy import ColumnElement, Connection, delete, select

from ..protocol.errors import Code, CompassError
from .changes import announce
from .database import exclusive, insert
from .schema import runners, tenants, tokens

DEFAULT = "default"


@frozen
class Identity:
    """A token's owner: a runner if it has a `runner_id`, or else a client of `account`."""

    tenant: str = DEFAULT
    account: str = DEFAULT
    runner_id: str | None = None
    token_id: str | None = None


@frozen
class TokenInfo:
    """What may be shown of a stored token."""

    id: str
    tenant: str
    account: str | None
    runner_id: str | None
    created_at: float


def digest(token: str) -> str:
    """Return the form in which a token is stored."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def add_tenant(db: Connection, tenant: str) -> None:
    """Make a tenant, unless it exists."""
    db.execute(insert(db, tenants).values(id=tenant).on_conflict_do_nothing())


def create(db: Connection, token: str, identity: Identity) -> None:
    """Store a token. Raises `FAILED_PRECONDITION` if its runner id is another tenant's."""
    if (runner_id := identity.runner_id) is not None:
        exclusive(db, "tokens")  # There may be no row yet to lock.
        owners = select(tokens.c.tenant).where(tokens.c.runner_id == runner_id)
        both = owners.union(select(runners.c.tenant).where(runners.c.id == runner_id))
        if set(db.scalars(both)) - {identity.tenant}:
            raise CompassError(
                Code.FAILED_PRECONDITION, f"runner {runner_id} is another tenant's; choose a new id"
            )
    add_tenant(db, identity.tenant)
    db.execute(
        tokens.insert().values(
            id=digest(token)[:12],
            digest=digest(token),
            tenant=identity.tenant,
            account=identity.account if runner_id is None else None,
            runner_id=runner_id,
            created_at=time.time(),
        )
    )


def identify(db: Connection, token: str) -> Identity | None:
    """Return a token's owner, or `None` if the token is unknown."""
    return _owner(db, tokens.c.digest == digest(token))


def owner_of(db: Connection, token_id: str) -> Identity | None:
    """Return the owner of the token with this id, or `None` if there is no such token."""
    return _owner(db, tokens.c.id == token_id)


def _owner(db: Connection, which: ColumnElement[bool]) -> Identity | None:
    row = db.execute(select(tokens).where(which)).first()
    return (
        None if row is None else Identity(row.tenant, row.account or DEFAULT, row.runner_id, row.id)
    )


def list_all(db: Connection) -> list[TokenInfo]:
    """Return every token, oldest first."""
    rows = db.execute(select(tokens).order_by(tokens.c.created_at))
    return [TokenInfo(r.id, r.tenant, r.account, r.runner_id, r.created_at) for r in rows]


def revoke(db: Connection, token_id: str) -> None:
    """Delete a token, which makes servers close its links. Raises `NOT_FOUND` if it is unknown."""
    if not db.execute(delete(tokens).where(tokens.c.id == token_id)).rowcount:
        raise CompassError(Code.NOT_FOUND, f"no token has the id {token_id!r}; see `token list`")
    announce(db, "tokens")


def revoked_among(db: Connection, token_ids: Collection[str]) -> set[str]:
    """Return those of these token ids that are no longer stored."""
    return set(token_ids).difference(db.scalars(select(tokens.c.id)))
