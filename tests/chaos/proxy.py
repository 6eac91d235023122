"""A TCP proxy on loopback whose connections can be cut or silenced."""

from contextlib import asynccontextmanager, suppress

import trio

from compass_runner._nursery import open_service_nursery

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


class Connection:
    def __init__(self):
        self.scope = trio.CancelScope()
        # The directions, "up" to the server and "down" from it, in which bytes vanish.
        self.silent = ()
        self.reads = {"up": 0, "down": 0}

    @property
    def sound(self):
        """The server has answered the upgrade and said something more, and no fault has hit."""
        return self.reads["down"] >= 2 and not (self.silent or self.scope.cancel_called)

    def cut(self):
        self.scope.cancel()

    def black_hole(self, directions=("up", "down")):
        """Swallow bytes, and the close too, so that each end must find out by itself."""
        self.silent = directions

    async def carry(self, source, sink, direction):
        with suppress(*BROKEN):
            async for data in source:
                self.reads[direction] += 1
                if direction not in self.silent:
                    await sink.send_all(data)
        if not self.silent:
            self.cut()


class Proxy:
    def __init__(self, port, patient):
        self.url = f"ws://127.0.0.1:{port}"
        # None while the server is down, since its port may be someone else's by then.
        self.server_port = None
        # Whether a dial waits for the server. Each refusal would double the runner's next pause.
        self._patient = patient
        self._connections = []

    def link(self):
        """The newest connection, if it is sound."""
        return next((each for each in self._connections[-1:] if each.sound), None)

    def cut_all(self):
        for connection in self._connections:
            connection.cut()

    async def relay(self, near):
        while self._patient and self.server_port is None:  # noqa: ASYNC110
            await trio.sleep(0.01)
        if self.server_port is None:
            return
        try:
            far = await trio.open_tcp_stream("127.0.0.1", self.server_port)
        except OSError:
            return
        self._connections.append(connection := Connection())
        try:
            with connection.scope:
                async with far, trio.open_nursery() as nursery:
                    nursery.start_soon(connection.carry, near, far, "up")
                    nursery.start_soon(connection.carry, far, near, "down")
        finally:
            self._connections.remove(connection)


@asynccontextmanager
async def open_proxy(patient=False):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    proxy = Proxy(listener.socket.getsockname()[1], patient)
    async with listener, open_service_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, proxy.relay, [listener])
        yield proxy
