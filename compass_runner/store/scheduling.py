"""What work needs of a runner, and how much work each runner has."""

from collections import Counter

from attrs import frozen
from sqlalchemy import Connection, bindparam, func, select, true, union

from ..protocol.errors import Code, CompassError
from ..protocol.fleet import RunnerInfo
from . import runners
from .database import exclusive
from .peers import IS_LIVE
from .prepared import Prepared
from .schema import claims, containers, peers, plans, steps
from .schema import sessions as session_rows


@frozen(kw_only=True)
class Needs:
    """What a runner must have or be in order to get a container."""

    runner_id: str | None = None
    agent: str | None = None
    labels: tuple[str, ...] = ()
    workspaces: bool = False
    # These are further features of the protocol.
    features: tuple[str, ...] = ()
    # A local server's work goes to the runner that it names, which takes no other work.
    is_local: bool = False


class NoRunner(CompassError):
    """No runner can take the work at present. The message says why."""

    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, why)

    def copy(self) -> "NoRunner":
        return NoRunner(self.message)


# A step counts from its claim, before it has a session and between its turn and its check. It does
# not count while it is parked. A peer counts until it is removed, so that it can always be woken.
_IN_USE = union(
    select(session_rows.c.runner_id, session_rows.c.container_name).where(
        session_rows.c.tenant == bindparam("tenant"), session_rows.c.held == true()
    ),
    select(containers.c.runner_id, containers.c.name).where(
        containers.c.tenant == bindparam("tenant"),
        containers.c.name.in_(select(claims.c.container).where(claims.c.parked.is_(None))),
    ),
    select(peers.c.runner_id, peers.c.container).where(
        peers.c.tenant == bindparam("tenant"), IS_LIVE
    ),
).subquery()
_LOADS = Prepared(
    select(_IN_USE.c.runner_id, func.count().label("number")).group_by(_IN_USE.c.runner_id)
)
_CONTAINERS = Prepared(
    select(containers.c.runner_id, func.count().label("number"))
    .where(containers.c.tenant == bindparam("tenant"))
    .group_by(containers.c.runner_id)
)


def lock(db: Connection) -> None:
    """Keep the loads from rising until this transaction ends. Claims take the same lock."""
    exclusive(db, "plans")


def loads(db: Connection, tenant: str) -> Counter[str]:
    """Count each runner's containers that hold a session, a running step or a live peer."""
    return Counter({row.runner_id: row.number for row in _LOADS.all(db, tenant=tenant)})


def parked_on(db: Connection, runner_id: str) -> int:
    """Count the parked steps of running plans whose work is in this runner's containers."""
    parked = select(func.count()).where(
        claims.c.runner_id == runner_id,
        claims.c.parked.is_not(None),
        claims.c.plan_id == plans.c.id,
        plans.c.state == "running",
    )
    return db.scalar(parked) or 0


def container_counts(db: Connection, tenant: str) -> Counter[str]:
    """Count each runner's containers, whether they are in use or not."""
    return Counter({row.runner_id: row.number for row in _CONTAINERS.all(db, tenant=tenant)})


def step_counts(db: Connection, tenant: str) -> dict[str, int]:
    """Count the steps in each state, apart from those that were ticked in their plan's file."""
    by_state = (
        select(steps.c.state, func.count())
        .join(plans, plans.c.id == steps.c.plan_id)
        .where(plans.c.tenant == tenant, ~steps.c.free)
        .group_by(steps.c.state)
    )
    return dict(db.execute(by_state).all())


def agents_on_offer(db: Connection, tenant: str, runner_id: str | None) -> set[str] | None:
    """Return the agents of one runner or of the fleet, or `None` if they are not known.

    A runner that is only away counts, since work can wait for it.
    """
    found = [r for r in runners.of_tenant(db, tenant, runner_id) if runner_id or not r.is_local]
    offers = [each.agents for each in found if not each.lost]
    if None in offers or all(each.server_id is None for each in found):
        return None
    return {agent for agents in offers for agent in agents or ()}


def stoppable(db: Connection, runner_id: str) -> set[str]:
    """Return the sessions that a runner holds and that are no step's and no peer's."""
    query = select(session_rows.c.id).where(
        session_rows.c.runner_id == runner_id,
        session_rows.c.held == true(),
        session_rows.c.container_name.not_in(select(claims.c.container)),
        session_rows.c.id.not_in(select(peers.c.id).where(IS_LIVE)),
    )
    return set(db.scalars(query))


def listed(db: Connection, tenant: str, with_local: bool = False) -> tuple[RunnerInfo, ...]:
    """Return the fleet's runners, sorted by id. `with_local` adds those of each live `run`."""
    load = loads(db, tenant)
    return tuple(
        RunnerInfo(
            runner.id,
            _state(runner),
            load[runner.id],
            runner.max_sessions,
            None if runner.agents is None else tuple(runner.agents),
            tuple(runner.labels),
            tuple(runner.features),
        )
        for runner in sorted(runners.of_tenant(db, tenant), key=lambda each: each.id)
        if not runner.is_local or (with_local and runner.server_id is not None)
    )


def _state(runner: runners.RunnerRecord) -> str:
    if runner.server_id is None:
        return "lost" if runner.lost else "away"
    return "draining" if runner.draining else "connected"
