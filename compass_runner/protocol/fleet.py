"""What a client asks about runners."""

from attrs import frozen

from .fields import Name, Request


@frozen
class RunnerInfo:
    """A runner as the server sees it.

    `state` is `connected`, `draining`, `away` while it may yet come back, or `lost`.
    """

    runner_id: str
    state: str
    # This counts its live sessions, and the steps that are about to start one.
    sessions: int
    max_sessions: int | None
    # This is `None` if it has not said which agents it offers.
    agents: tuple[str, ...] | None
    labels: tuple[str, ...]
    # These are the optional parts of the protocol that it offered when it last enrolled.
    features: tuple[str, ...] = ()


@frozen
class RunnerList:
    runners: tuple[RunnerInfo, ...]


@frozen
class ListRunners(Request[RunnerList]):
    """List the fleet's runners, sorted by id."""

    kind = "list_runners"


@frozen
class Draining:
    sessions: int


@frozen
class DrainRunner(Request[Draining]):
    """Place nothing more on a runner, and stop its idle sessions. Ask again until none is left."""

    kind = "drain_runner"
    runner_id: Name
    undo: bool = False


FleetRequest = ListRunners | DrainRunner
