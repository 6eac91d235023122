import threading
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


@pytest.fixture
def listen():
    """Give a function that serves a handler in a thread and returns its URL."""
    with ExitStack() as stack:

        def listen(handler, ssl=None):
            def handle(link):
                with suppress(ConnectionClosed):
                    handler(link)

            server = serve(handle, "127.0.0.1", 0, subprotocols=["compass.v1"], ssl=ssl)
            url = f"{'wss' if ssl else 'ws'}://127.0.0.1:{server.socket.getsockname()[1]}"
            thread = threading.Thread(target=server.serve_forever)
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.shutdown)
            return url

        yield listen
    assert "compass-runner" not in [each.name for each in threading.enumerate()]
