"""Choosing a runner for a new container, or saying why there is none."""

import math
from collections import Counter
from collections.abc import Callable

from attrs import frozen
from sqlalchemy import Connection, bindparam, func, select, true, union

from ..protocol.errors import Code, CompassError
from ..protocol.fleet import RunnerInfo
from . import placement, sessions
from .changes import announce
from .database import exclusive
from .prepared import Prepared, Row
from .schema import claims, containers, runners
from .schema import sessions as session_rows
from .tokens import Identity


@frozen(kw_only=True)
class Needs:
    runner_id: str | None = None
    agent: str | None = None
    labels: tuple[str, ...] = ()
    workspaces: bool = False
    # Work of a `run`, which goes to the private runner that it names. No other work does.
    private: bool = False


class NoRunner(CompassError):
    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, why)


_RUNNERS = select(runners).where(runners.c.tenant == bindparam("tenant"))
_OF_TENANT = Prepared(_RUNNERS)
_NAMED = Prepared(_RUNNERS.where(runners.c.id == bindparam("runner")))
# A step counts from its claim, before it has a session and between its turn and its check.
_IN_USE = union(
    select(session_rows.c.runner_id, session_rows.c.container_name).where(
        session_rows.c.tenant == bindparam("tenant"), session_rows.c.held == true()
    ),
    select(containers.c.runner_id, containers.c.name).where(
        containers.c.tenant == bindparam("tenant"),
        containers.c.name.in_(select(claims.c.container)),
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
_ADD = Prepared(containers.insert())


def _by_runner(db: Connection, counts: Prepared, tenant: str) -> Counter[str]:
    return Counter({row.runner_id: row.number for row in counts.all(db, tenant=tenant)})


def loads(db: Connection, tenant: str) -> Counter[str]:
    return _by_runner(db, _LOADS, tenant)


def _eligible(db: Connection, tenant: str, runner_id: str | None, private: bool) -> list[Row]:
    if runner_id is None and not private:
        rows = _OF_TENANT.all(db, tenant=tenant)
    else:
        rows = _NAMED.all(db, tenant=tenant, runner=runner_id)
    return [row for row in rows if private or not row.private]


def agents_on_offer(db: Connection, tenant: str, runner_id: str | None) -> set[str] | None:
    """`None` if that is not known. Runners that are only away count: work can wait for them."""
    rows = _eligible(db, tenant, runner_id, private=runner_id is not None)
    offers = [row.agents for row in rows if not row.lost]
    if None in offers or all(row.server_id is None for row in rows):
        return None
    return set().union(*offers)


def _choose(db: Connection, tenant: str, needs: Needs) -> str:
    eligible = _eligible(db, tenant, needs.runner_id, needs.private)
    fit = [row for row in eligible if row.server_id is not None]
    if not fit:
        raise NoRunner(
            f"no {'such ' if needs.runner_id else ''}runner is connected; start one with"
            " `compass-runner connect URL`"
        )

    def narrow(keep: Callable[[Row], bool], otherwise: str) -> None:
        fit[:] = filter(keep, fit)
        if not fit:
            raise NoRunner(otherwise)

    labels = ", ".join(needs.labels)
    narrow(lambda r: set(needs.labels) <= set(r.labels), f"no runner has the labels {labels}")
    narrow(
        lambda r: None in (needs.agent, r.agents) or needs.agent in r.agents,
        f"no runner {f'with {labels} ' if labels else ''}offers the agent {needs.agent}",
    )
    narrow(lambda r: not needs.workspaces or "workspaces" in r.features, "no runner can use git")
    narrow(lambda r: not r.draining, "every runner that fits is draining")
    if len(fit) == 1 and fit[0].max_sessions is None:
        return str(fit[0].id)
    load = loads(db, tenant)
    narrow(
        lambda r: load[r.id] < (r.max_sessions or math.inf),
        "every runner that fits has its --max-sessions",
    )
    # The most free places, where no limit is the most of all; then the least to do.
    made = _by_runner(db, _CONTAINERS, tenant)
    best = min(
        fit, key=lambda r: (load[r.id] - (r.max_sessions or math.inf), load[r.id], made[r.id])
    )
    return str(best.id)


def place(db: Connection, who: Identity, name: str, needs: Needs) -> str:
    """The runner that has this container, or is to make it. Raises `NoRunner` before any write."""
    exclusive(db, "plans")  # The lock that claims take, since they are counted.
    if (row := placement.find_container(db, who.tenant, name)) is not None:
        return str(row.runner_id)
    runner_id = _choose(db, who.tenant, needs)
    owner = {"tenant": who.tenant, "account": who.account}
    _ADD.run(db, name=name, runner_id=runner_id, labels=needs.labels, **owner)
    return runner_id


def leave_if_draining(db: Connection, who: Identity, name: str, needs: Needs) -> None:
    """Place an unused container anew, if its runner is draining. Its files stay behind."""
    exclusive(db, "plans")
    row = placement.find_container(db, who.tenant, name)
    if row is None or sessions.held_in(db, who.tenant, name):
        return
    if is_draining(db, who.tenant, row.runner_id):
        placement.drop_container(db, who.tenant, name, row.runner_id)
        place(db, who, name, needs)


def is_draining(db: Connection, tenant: str, runner_id: str) -> bool:
    row = _NAMED.first(db, tenant=tenant, runner=runner_id)
    return row is not None and row.draining


def set_draining(db: Connection, tenant: str, runner_id: str, draining: bool) -> None:
    this = runners.c.id == runner_id, runners.c.tenant == tenant, ~runners.c.private
    if not db.execute(runners.update().where(*this).values(draining=draining)).rowcount:
        raise CompassError(Code.NOT_FOUND, f"no runner {runner_id}; `runners` lists them")
    announce(db, "runners")


def stoppable(db: Connection, runner_id: str) -> set[str]:
    """The sessions on a runner that are no step's."""
    query = select(session_rows.c.id).where(
        session_rows.c.runner_id == runner_id,
        session_rows.c.held == true(),
        session_rows.c.container_name.not_in(select(claims.c.container)),
    )
    return set(db.scalars(query))


def listed(db: Connection, tenant: str) -> tuple[RunnerInfo, ...]:
    load = loads(db, tenant)
    return tuple(
        RunnerInfo(
            row.id,
            _state(row),
            load[row.id],
            row.max_sessions,
            None if row.agents is None else tuple(row.agents),
            tuple(row.labels),
        )
        for row in sorted(_OF_TENANT.all(db, tenant=tenant), key=lambda row: row.id)
        if not row.private
    )


def _state(row: Row) -> str:
    if row.server_id is None:
        return "lost" if row.lost else "away"
    return "draining" if row.draining else "connected"
