"""Stand-ins for the DNS and for a web server, so that tests of `--allow-host` stay on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trio


class Resolver(trio.abc.HostnameResolver):
    """Knows only the names in `addresses`, and never answers for one that begins with `slow`."""

    def __init__(self):
        self.addresses, self.asked = {}, []

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        self.asked.append(name := host.decode())
        if name.startswith("slow"):
            await trio.sleep_forever()
        if name not in self.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(family, type, proto, "", (each, port)) for each in self.addresses[name]]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


@pytest.fixture
async def resolver():
    trio.socket.set_custom_hostname_resolver(resolver := Resolver())
    return resolver


class _Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello\n")

    def log_message(self, *args):
        pass


@pytest.fixture
def web(request):
    """The `ADDRESS:PORT` of a server that says hello. A container's NO_PROXY does not cover it."""
    with HTTPServer((address := getattr(request, "param", "127.0.0.2"), 0), _Hello) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        yield f"{address}:{server.server_port}"
        server.shutdown()
        thread.join()
