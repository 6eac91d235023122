"""Takes a command to its runner and brings back the result, across reconnects."""

from collections.abc import Iterator

import trio
from attrs import Factory, define

from ..link.calls import Calls
from ..link.transport import CLOSE_REPLACED
from ..protocol import frames
from ..protocol.calls import Enroll
from ..protocol.commands import Start
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from ..store.placement import Lease
from .peer import Peer


@define(eq=False)
class Route:
    """All that outlives a runner's link: above all, the commands it has not answered."""

    calls: Calls = Factory(lambda: Calls(frames.SERVER))
    peer: Peer | None = None
    lease: Lease | None = None
    hello: Enroll | None = None
    features: tuple[str, ...] = ()
    # Since when commands have been waiting for a link.
    down_since: float = Factory(trio.current_time)


class Router:
    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}

    def _route(self, runner_id: str) -> Route:
        if runner_id not in self._routes:
            self._routes[runner_id] = Route()
        return self._routes[runner_id]

    async def call(self, runner_id: str, body: Request[R], request_id: str | None = None) -> R:
        """A second call with the same id joins the first. Cancelling leaves the command running."""
        return await self._route(runner_id).calls.submit(body, request_id).result()

    def linked(self, runner_id: str) -> Route | None:
        route = self._routes.get(runner_id)
        return route if route is not None and route.peer is not None else None

    def all_linked(self) -> Iterator[tuple[str, Route]]:
        return ((name, route) for name, route in self._routes.items() if route.peer is not None)

    def spooled(self, runner_id: str, session_id: str) -> bool:
        """Whether the runner had entries of this session when it last enrolled."""
        hello = self._route(runner_id).hello
        return hello is not None and session_id in (hello.spooled or ())

    def starting(self, runner_id: str) -> set[str]:
        """The new sessions whose `start` this runner has not answered."""
        unanswered = self._route(runner_id).calls
        return {
            each.session_id for each in unanswered if isinstance(each, Start) and each.session_id
        }

    def attach(self, peer: Peer, lease: Lease, hello: Enroll, features: tuple[str, ...]) -> None:
        """The newest link wins, and is sent every unanswered command in its first order."""
        route = self._route(lease.runner_id)
        if route.lease is not None and route.lease.epoch > lease.epoch:
            peer.evict(1012, "a newer link has enrolled")
            return
        restarted = route.hello is not None and route.hello.boot_id != hello.boot_id
        if route.peer is not None:
            # If the old one is a live twin, this code tells it not to come back and evict in turn.
            why = f"another link has enrolled as {lease.runner_id}"
            route.peer.evict(CLOSE_REPLACED if restarted else 1012, why)
        if restarted:  # Its ledger is gone, so a command sent again might run again.
            route.calls.fail_all(
                CompassError(Code.UNAVAILABLE, f"runner {lease.runner_id} restarted; try again")
            )
        route.peer, route.lease, route.hello, route.features = peer, lease, hello, features
        peer.link.adopt(route.calls)

    def detach(self, peer: Peer) -> None:
        """The close of a link that has been replaced changes nothing."""
        route = self._routes.get(peer.identity.runner_id or "")
        if route is not None and route.peer is peer:
            route.peer, route.down_since = None, trio.current_time()

    def give_up(self, patience: float) -> None:
        """Fail the commands of runners that have been away for longer than this."""
        for runner_id, route in self._routes.items():
            if route.peer is None and trio.current_time() - route.down_since > patience:
                route.calls.fail_all(
                    CompassError(Code.UNAVAILABLE, f"runner {runner_id} is not connected")
                )
