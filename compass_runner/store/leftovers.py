"""Queries on what the `run` processes of one runner folder have left behind."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, exists, select

from .schema import claims, plans, runners


def belongs_to_run(db: Connection, runner_id: str) -> bool:
    """Return whether the last runner with this id was that of a `run`, and not one of a fleet."""
    return bool(db.scalar(select(runners.c.private).where(runners.c.id == runner_id)))


def interrupted(db: Connection, scope: str) -> Sequence[Any]:
    """Return the scope's plans that have ended and still have claims, oldest first.

    `replaced` says whether there is a newer plan of the same origin.
    """
    newer = plans.alias()
    replaced = exists().where(
        newer.c.tenant == plans.c.tenant,
        newer.c.origin == plans.c.origin,
        newer.c.created_at > plans.c.created_at,
    )
    query = select(*plans.c["id", "origin", "ended_at"], replaced.label("replaced")).where(
        plans.c.scope == scope,
        plans.c.state != "running",
        plans.c.id.in_(select(claims.c.plan_id)),
    )
    return db.execute(query.order_by(plans.c.created_at)).all()


def claimed_containers(db: Connection, scope: str) -> set[str]:
    """Return the containers of the scope's running and interrupted steps."""
    return set(db.scalars(select(claims.c.container).where(claims.c.scope == scope)))
