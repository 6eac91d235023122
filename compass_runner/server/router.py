"""Takes a command to its runner and brings back the result, across reconnects.

Each runner has a route, which holds its unanswered commands and outlives its links. When the runner
enrolls, the new link takes over the route and is sent those commands again. If the runner has
restarted, they fail instead. Every enroll has a higher epoch, which tells the newer of two links.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import trio
from attrs import Factory, define

from ..link.calls import Calls
from ..link.transport import CLOSE_REPLACED
from ..protocol import frames
from ..protocol.calls import Enroll
from ..protocol.commands import Begin, Begun, Failure, Part, Start, Started
from ..protocol.errors import Code, CompassError
from ..protocol.fields import R, Request
from ..protocol.figures import Durations
from ..store.placement import Lease
from .connected_link import ConnectedLink
from .policy import live_sessions

# The answer to a repeated `begin` whose session is over. Its transcript tells if the turn ran.
SESSION_ENDED = Begun(Failure(Part.PROMPT, Code.NOT_FOUND, "the session has ended"))


@define(eq=False)
class Route:
    """What the server keeps of a runner between its links, including unanswered commands."""

    runner_id: str
    calls: Calls
    connected: ConnectedLink | None = None
    features: tuple[str, ...] = ()
    # The newest enroll that we know of, here or at another server.
    epoch: int = 0
    boot_id: str | None = None
    # Whether another server holds its link, so that commands go by the relay.
    elsewhere: bool = False
    # The sessions that it had entries of when it enrolled here.
    spooled: frozenset[str] = frozenset()
    # Those of them that were not live then.
    ended: frozenset[str] = frozenset()
    # The router's count of enrolls, once this link had made its own.
    enrolled_at: int = 0
    # Since when commands have been waiting for a link.
    down_since: float = Factory(trio.current_time)

    def supersede(self, epoch: int, boot_id: str) -> None:
        """Evict the current link, because the runner has enrolled again or has been fenced."""
        restarted = self.boot_id not in (None, boot_id)
        if self.connected is not None:
            # If the old one is a live twin, this code tells it not to come back and evict in turn.
            why = f"another link has enrolled as {self.runner_id}"
            self.connected.evict(CLOSE_REPLACED if restarted else 1012, why)
            self.connected, self.down_since = None, trio.current_time()
        if restarted:  # Its ledger is gone, so a command sent again might run again.
            self.calls.fail_all(self.restarted())
        self.epoch, self.boot_id = epoch, boot_id
        self.spooled = self.ended = frozenset()

    def restarted(self) -> CompassError:
        """Return the error for a command that was meant for an earlier process of this runner."""
        return CompassError(Code.UNAVAILABLE, f"runner {self.runner_id} restarted; try again")

    def already_started(self, body: object) -> Started | Begun | None:
        """Return the result of a command whose new session is already spooled, or `None`.

        A restarted runner would not know that such a `start` or `begin` is a repeat. For a resume
        it does know, from the session's history.
        """
        if isinstance(body, Start) and body.session_id in self.spooled:
            return Started(body.session)
        if isinstance(body, Begin) and not body.resume and body.session_id in self.ended:
            return SESSION_ENDED
        return None


class Router:
    """The routes of all runners. `on_unlinked_call` is called when a command has no link here."""

    def __init__(self, on_unlinked_call: Callable[[], None]) -> None:
        self._routes: dict[str, Route] = {}
        self._on_unlinked_call = on_unlinked_call
        self.enrolls = 0
        # How long commands have taken, by tenant and kind.
        self.command_times: dict[str, dict[str, Durations]] = {}

    def __iter__(self) -> Iterator[Route]:
        return iter(self._routes.values())

    def route(self, runner_id: str) -> Route:
        """Return a runner's route, which is made on first use."""
        if runner_id not in self._routes:
            calls = Calls(frames.SERVER, partial(self._time_command, runner_id))
            self._routes[runner_id] = Route(runner_id, calls)
        return self._routes[runner_id]

    def _time_command(self, runner_id: str, kind: str, seconds: float) -> None:
        # A relayed command is counted by the server that has the link.
        if (connected := self._routes[runner_id].connected) is not None:
            times = self.command_times.setdefault(connected.identity.tenant, {})
            times[kind] = (times.get(kind) or Durations.none()).plus(seconds)

    async def call(self, runner_id: str, body: Request[R], request_id: str | None = None) -> R:
        """Send a command, and return its result or raise its `CompassError`.

        The command is queued before the first checkpoint. A second call with the same id joins the
        first. This raises `UNAVAILABLE` if the runner restarts or stays away. Cancelling leaves the
        command running.
        """
        route = self.route(runner_id)
        if started := route.already_started(body):
            await trio.lowlevel.checkpoint()
            return cast(R, started)
        pending = route.calls.submit(body, request_id)
        if route.connected is None:
            self._on_unlinked_call()
        return await pending.result()

    def linked(self, runner_id: str) -> Route | None:
        """Return a runner's route if its link is to this server, and otherwise `None`."""
        route = self._routes.get(runner_id)
        return route if route is not None and route.connected is not None else None

    def linked_since(self, runner_id: str, enrolls: int) -> bool:
        """Return whether a runner still has the link that it had when `enrolls` was noted."""
        route = self.linked(runner_id)
        return route is not None and route.enrolled_at <= enrolls

    def linked_at(self, runner_id: str, epoch: int) -> bool:
        """Return whether a runner's link is to this server, and is the one with this epoch."""
        route = self.linked(runner_id)
        return route is not None and route.epoch == epoch

    def reachable(self, runner_id: str) -> bool:
        """Return whether a runner has a link to this server or to another."""
        route = self._routes.get(runner_id)
        return route is not None and (route.connected is not None or route.elsewhere)

    def starting(self, runner_id: str) -> set[str]:
        """Return the new sessions whose `start` or `begin` this runner has not answered."""
        bodies = (pending.body for _, pending in self.route(runner_id).calls.items())
        return {
            each.session_id
            for each in bodies
            if isinstance(each, Start | Begin) and each.session_id
            if not (isinstance(each, Begin) and each.resume)
        }

    def attach(
        self, connected: ConnectedLink, lease: Lease, hello: Enroll, features: tuple[str, ...]
    ) -> None:
        """Give a route to a link that has enrolled, or evict the link if a newer one has.

        The link is sent every unanswered command, in the original order.
        """
        route = self.route(lease.runner_id)
        if route.epoch > lease.epoch:
            connected.evict(1012, "a newer link has enrolled")
            return
        route.supersede(lease.epoch, hello.boot_id)
        route.connected, route.features, route.elsewhere = connected, features, False
        route.spooled = frozenset(hello.spooled or ())
        route.ended = route.spooled - live_sessions(hello)
        route.enrolled_at = self.enrolls = self.enrolls + 1
        for request_id, pending in route.calls.items():
            if started := route.already_started(pending.body):
                route.calls.settle(request_id, started)
        connected.link.adopt(route.calls)

    def detach(self, connected: ConnectedLink) -> None:
        """Note that a link has ended. This changes nothing if the link had been replaced."""
        route = self._routes.get(connected.identity.runner_id or "")
        if route is not None and route.connected is connected:
            route.connected, route.down_since = None, trio.current_time()
