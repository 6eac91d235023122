"""A real link to a server, which a test can cut as a failed network or a killed process would.

Cancelling the link's task is not enough, since that sends a close frame and the server would see a
clean close. So the link's TCP socket is shut down first. Trio's socket factory, which applies to
one `trio.run`, is how we get hold of it from under the websocket, TLS and any proxy.
"""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar

import trio

from ..link.errors import LinkError
from ..link.redial import Dial
from ..link.transport import Transport
from ..protocol.errors import CompassError
from .harness import RunnerHarness

# It is set only while dialling, so a socket that an agent or an engine opens is left alone.
_dialled: ContextVar[list[trio.socket.SocketType] | None] = ContextVar("dialled", default=None)


class _RecordingFactory(trio.abc.SocketFactory):
    """Makes ordinary sockets, and remembers those that are made while dialling."""

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> trio.socket.SocketType:
        made = trio.socket.from_stdlib_socket(socket.socket(family, type, proto))
        if (sockets := _dialled.get()) is not None:
            sockets.append(made)
        return made


class CuttableLink:
    """Keeps a harness's runner linked. It needs a `trio.run` of its own.

    It calls `on_enroll` after each enroll, and `on_failure` if `Runner.connect` gives up.
    """

    def __init__(
        self,
        harness: RunnerHarness,
        dial: Dial,
        on_enroll: Callable[[], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._harness = harness
        self._dial = dial
        self._on_enroll = on_enroll
        self._on_failure = on_failure
        self._sockets: list[trio.socket.SocketType] = []
        self._scope = trio.CancelScope()
        # A link that was cut lasts until its commands have ended, and the next must wait for that.
        self._one_link = trio.Lock()
        trio.socket.set_custom_socket_factory(_RecordingFactory())

    def connect(self, enroll_timeout: float | None) -> None:
        """Start dialling. The argument is that of `Runner.connect`."""
        scope = self._scope = trio.CancelScope()
        runner = self._harness.runner

        def enrolled() -> None:
            if not scope.cancel_called:  # After a cut, the test is waiting for the next link.
                self._on_enroll()

        async def run() -> None:
            try:
                with scope:
                    async with self._one_link:
                        await runner.connect(
                            self._dial_recorded, on_enroll=enrolled, enroll_timeout=enroll_timeout
                        )
            except (LinkError, CompassError) as error:
                self._on_failure(error)

        self._harness.start_soon(run)

    def cut(self) -> None:
        """Drop the connection with no close frame, and stop dialling."""
        for each in self._sockets:
            with suppress(OSError):  # It never connected, or it is closed already.
                each.shutdown(socket.SHUT_RDWR)
        self._scope.cancel()

    @asynccontextmanager
    async def _dial_recorded(self) -> AsyncIterator[Transport]:
        async with AsyncExitStack() as stack:
            self._sockets = []
            token = _dialled.set(self._sockets)
            try:
                transport = await stack.enter_async_context(self._dial())
            finally:
                _dialled.reset(token)
            yield transport
