"""Queries on claims. Each running step has one, and it names the supervisor that works on it."""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, bindparam, delete, select, update

from .plans import RUNNING_IN_SCOPE, lock
from .prepared import Prepared, Row
from .schema import claims, plans

_OF_PLAN = claims.c.plan_id == bindparam("plan")
_THIS = claims.c.token == bindparam("this")
_OURS = _THIS, claims.c.owner == bindparam("by")
_HELD = Prepared(
    select(
        *claims.c["token", "plan_id", "halt", "owner", "beat", "parked", "wake_at"],
        plans.c.halt.label("plan_halt"),
    ).where(claims.c.plan_id == plans.c.id, claims.c.scope == bindparam("of"), *RUNNING_IN_SCOPE)
)
_ALL = Prepared(select(*claims.c["token", "position", "halt", "parked", "reason"]).where(_OF_PLAN))
_GET = Prepared(select(claims).where(_THIS))
_OF_STEP = Prepared(select(claims).where(_OF_PLAN, claims.c.position == bindparam("at")))
_COSTS = Prepared(select(claims.c.cost).where(_OF_PLAN, claims.c.cost.is_not(None)))
_SET_COST = Prepared(update(claims).where(_THIS, claims.c.cost.is_not(None)))
_ANY = Prepared(select(claims.c.token).where(_OF_PLAN).limit(1))
_IN_CONTAINER = Prepared(
    select(*claims.c["token", "plan_id", "position", "halt", "runner_id", "session_id"]).where(
        claims.c.container == bindparam("name"),
        claims.c.plan_id == plans.c.id,
        plans.c.tenant == bindparam("tenant"),
    )
)
_ADD = Prepared(claims.insert())
_CHANGE = Prepared(update(claims).where(_THIS))
_DROP = Prepared(
    delete(claims)
    .where(*_OURS)
    .returning(*claims.c["plan_id", "position", "halt", "scope", "stage", "reason", "cost"])
)
_DROP_ALL = Prepared(delete(claims).where(_OF_PLAN).returning(*claims.c))


def held(db: Connection, scope: str) -> Sequence[Row]:
    """Return the claims of the scope's running plans."""
    return _HELD.all(db, of=scope)


def of_plan(db: Connection, plan_id: str) -> Sequence[Row]:
    return _ALL.all(db, plan=plan_id)


def find(db: Connection, token: str) -> Row | None:
    return _GET.first(db, this=token)


def get(db: Connection, token: str) -> Row:
    return _GET.one(db, this=token)


def of_step(db: Connection, plan_id: str, position: int) -> Row | None:
    return _OF_STEP.first(db, plan=plan_id, at=position)


def running_costs(db: Connection, plan_id: str) -> list[float]:
    """Return what each of the plan's rounds that have an agent's turn has cost so far."""
    return [row.cost for row in _COSTS.all(db, plan=plan_id)]


def set_running_cost(db: Connection, token: str, cost: float) -> None:
    """Store the cost of a claim's round, unless that round has ended."""
    _SET_COST.run(db, this=token, cost=cost)


def mark_capped(db: Connection, session_id: str) -> None:
    """Store that the spend cap has cut short the step that has this session."""
    db.execute(update(claims).where(claims.c.session_id == session_id), {"capped": True})


def any_of_plan(db: Connection, plan_id: str) -> bool:
    return _ANY.first(db, plan=plan_id) is not None


def in_container(db: Connection, tenant: str, container: str) -> Row | None:
    """Return the claim of the tenant's step that runs in this container, if one does."""
    return _IN_CONTAINER.first(db, tenant=tenant, name=container)


def is_owner(db: Connection, token: str, owner: str) -> bool:
    ours = select(claims.c.token).where(*_OURS)
    return db.scalar(ours, {"this": token, "by": owner}) is not None


def add(db: Connection, **columns: object) -> None:
    _ADD.run(db, **columns)


def change(db: Connection, token: str, **columns: object) -> None:
    _CHANGE.run(db, this=token, **columns)


def set_halts(db: Connection, halts: Mapping[str, str | None]) -> None:
    """Set the halts of claims, which are given by token."""
    _CHANGE.run_each(db, [{"this": token, "halt": halt} for token, halt in halts.items()])


def renew(db: Connection, owner: str, tokens: Collection[str]) -> set[str]:
    """Raise the heartbeat count of these claims. Return those that are still the owner's."""
    lock(db)
    ours = update(claims).where(claims.c.owner == owner, claims.c.token.in_(tokens))
    return set(db.scalars(ours.values(beat=claims.c.beat + 1).returning(claims.c.token)))


def change_owner(db: Connection, token: str, beat: int, owner: str) -> Row | None:
    """Return the claim with its new owner, or None if its heartbeat count is no longer `beat`."""
    lock(db)
    stale = update(claims).where(claims.c.token == token, claims.c.beat == beat)
    return db.execute(stale.values(owner=owner, beat=beat + 1).returning(claims)).first()


def release_claims(db: Connection, owner: str) -> None:
    """Leave this owner's claims with none, so that another supervisor can take them at once."""
    lock(db)
    db.execute(update(claims).where(claims.c.owner == owner).values(owner=None))


def disown(db: Connection, plan_id: str) -> None:
    """Leave this plan's claims with no owner."""
    db.execute(update(claims).where(claims.c.plan_id == plan_id).values(owner=None))


def drop(db: Connection, token: str, owner: str) -> Row | None:
    """Delete a claim and return it. Returns None if it is no longer the owner's."""
    return _DROP.first(db, this=token, by=owner)


def drop_all(db: Connection, plan_id: str) -> Sequence[Row]:
    """Delete a plan's claims and return them."""
    return _DROP_ALL.all(db, plan=plan_id)
