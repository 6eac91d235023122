import base64
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from compass_runner.link import tls
from compass_runner.link.address import parse_url
from compass_runner.link.dial import dial
from compass_runner.link.errors import DialFailed
from compass_runner.link.listen import Upgrade
from compass_runner.link.proxy import proxy_for
from compass_runner.link.redial import redial
from compass_runner.protocol.errors import CompassError

from ..deploy.support import Pki
from .ends import always, background, echo, serving
from .test_dial import answering, dial_and_echo, far

__all__ = ["far"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@asynccontextmanager
async def proxied_echo(pki, *, refusals=(), secure=False):
    """A TLS server, and a proxy that leads only to it. Gives its URL, the proxy, and the heads."""
    context = tls.load_certificate(pki.cert, pki.key).context
    heads, refusals = [], list(refusals)

    async def copy(source, sink):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                await sink.send_all(data)
        await trio.aclose_forcefully(sink)

    async def tunnel(near):
        heads.append(await near.receive_some())
        if refusals:
            await near.send_all(refusals.pop(0))
            return
        async with await trio.open_tcp_stream("127.0.0.1", port) as server:
            await near.send_all(b"HTTP/1.0 200 Connection established\r\n\r\n")
            async with background(copy, server, near):
                await copy(near, server)

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    proxy = f"localhost:{listener.socket.getsockname()[1]}"
    if secure:
        listener = trio.SSLListener(listener, context, https_compatible=True)
    async with (
        serving(always(Upgrade(echo)), context) as port,
        background(trio.serve_listeners, tunnel, [listener]),
    ):
        yield f"wss://localhost:{port}", proxy, heads


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_proxy_gets_its_credentials_and_never_the_token(pki, monkeypatch, scheme):
    trust = tls.trusting(pki.ca)
    monkeypatch.setattr(tls, "_system_context", lambda: trust)
    async with proxied_echo(pki, secure=scheme == "https") as (url, proxy, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:p%40ss@{proxy}/")
        assert await dial_and_echo(url, "secret") == "hi"
        monkeypatch.setenv("NO_PROXY", "localhost")
        assert await dial_and_echo(url, "secret") == "hi"
    target = url.removeprefix("wss://").encode()
    assert heads == [
        b"CONNECT %s HTTP/1.1\r\nHost: %s\r\nProxy-Authorization: Basic %s\r\n\r\n"
        % (target, target, base64.b64encode(b"me:p@ss"))
    ]


async def test_a_proxys_401_and_407_are_tried_again(pki, monkeypatch, caplog):
    refusals = [
        b"HTTP/1.1 407 No\r\nProxy-Authenticate: Basic\r\n\r\n",
        b'HTTP/1.1 401 No\r\nWWW-Authenticate: Bearer realm="compass"\r\n\r\n',
    ]
    trust = tls.trusting(pki.ca)
    async with proxied_echo(pki, refusals=refusals) as (url, proxy, heads):
        monkeypatch.setenv("https_proxy", f"me:hunter2@{proxy}")

        async def serve(transport):
            linked.cancel()

        with trio.CancelScope() as linked:
            await redial(lambda: dial(url, "/v1/runner", "t", ssl_context=trust), serve)
    assert len(heads) == 3
    assert "refused the user name and password (HTTP 407); write https_proxy" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"", "hung up"),
        (b"\x05\xff", "did not answer in HTTP"),
        (b"HTTP/1.1 200 " + b"x" * 20_000, "did not answer in HTTP"),
        (b"HTTP/1.1 407 No\r\n\r\n", "wants a user name"),
        (b"HTTP/1.1 502 No\r\n\r\n", "HTTP 502"),
        (b"HTTP/1.1 200 Yes\r\n\r\nmore", "data of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_answer_names_the_proxy(far, monkeypatch, answer, problem):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    async with answering(far, answer):
        with pytest.raises(DialFailed, match=f"through the proxy 127.0.0.1:3128: .*{problem}"):
            await dial_and_echo("wss://localhost")


async def test_a_silent_proxy_has_a_deadline_and_is_hung_up_on(far, monkeypatch, autojump_clock):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    with pytest.raises(DialFailed, match=r"proxy.*no answer in 10 s"):
        await dial_and_echo("wss://[::1]")
    assert (await far.receive_some()).startswith(b"CONNECT [::1]:443 ")
    assert await far.receive_some() == b""


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "a.test", False),
        ("*", "a.test", True),
        ("x, A.test", "a.test", True),
        ("a.test", "b.a.test", True),
        (".a.test", "a.test", True),
        ("*.a.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("a.test,10.0.0.0/8", "10.1.2.3", True),
        ("2.3", "10.1.2.3", False),
        ("::1", "[::1]", True),
        ("[::1]:443", "[::1]", True),
        ("10.0.0.0/8", "[::1]", False),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    environ = {"HTTPS_PROXY": "proxy:1", "NO_PROXY": no_proxy}
    assert (proxy_for(parse_url(f"wss://{host}"), environ) is None) == direct


def test_each_scheme_has_its_variable_and_lower_case_wins():
    environ = {"HTTPS_PROXY": "a:1", "https_proxy": "b:1", "HTTP_PROXY": "c:1"}
    assert proxy_for(parse_url("wss://h"), environ).address.host == "b"
    assert proxy_for(parse_url("ws://h"), environ).address.host == "c"


@pytest.mark.parametrize(
    "url", ["socks5://u:hunter2@h", "u:hunter2@h:x", "u:1/hunter2@h", "[", "://"]
)
def test_a_bad_proxy_setting_is_named_but_not_shown(url):
    with pytest.raises(CompassError, match=r"INVALID_ARGUMENT.*HTTPS_PROXY") as caught:
        proxy_for(parse_url("wss://h"), {"HTTPS_PROXY": url})
    assert "hunter2" not in str(caught.value)
