"""The codes of sign-in links, and the cookies of browsers. Each stands for a client's token."""

import enum
import time

from sqlalchemy import Connection, delete, select

from . import tokens
from .changes import announce
from .schema import sign_ins


class Kind(enum.StrEnum):
    CODE = "code"
    COOKIE = "cookie"


def add(db: Connection, kind: Kind, secret: str, token_id: str, seconds: float) -> None:
    """Store the digest of a secret that lasts this long, and delete those that have expired."""
    now = time.time()
    db.execute(delete(sign_ins).where(sign_ins.c.expires_at < now))
    row = {"digest": tokens.digest(secret), "kind": kind.value, "token_id": token_id}
    db.execute(sign_ins.insert().values(expires_at=now + seconds, **row))


def identify(db: Connection, kind: Kind, secret: str) -> tokens.Identity | None:
    """Return whose secret this is, or `None` if it is unknown, expired or without its token."""
    token_id = db.scalar(
        select(sign_ins.c.token_id).where(
            sign_ins.c.digest == tokens.digest(secret),
            sign_ins.c.kind == kind.value,
            sign_ins.c.expires_at >= time.time(),
        )
    )
    return None if token_id is None else tokens.owner_of(db, token_id)


def take(db: Connection, kind: Kind, secret: str) -> tokens.Identity | None:
    """Delete a valid secret and return its owner. Of two callers at once, only one gets it."""
    identity = identify(db, kind, secret)
    this = delete(sign_ins).where(sign_ins.c.digest == tokens.digest(secret))
    if identity is None or not db.execute(this).rowcount:
        return None
    announce(db, "tokens")
    return identity
