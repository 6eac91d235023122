import datetime

import pytest
import trio
import trustme
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

from compass_runner.cli.commands.connect import connect
from compass_runner.client import open_client
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link import discovery, tls
from compass_runner.link.dial import dial
from compass_runner.link.errors import DialFailed
from compass_runner.protocol.errors import CompassError

from ..link.ends import serving
from ..processes import until


async def status(*where, **options):
    async with open_client(*where, **options) as client:
        return await client.status()


async def test_a_tls_server_is_reached_from_its_folder_or_by_its_name(pki, tmp_path, monkeypatch):
    options = ServerOptions(state_dir=tmp_path, tls_cert=pki.cert, tls_key=pki.key)
    async with host_server(options) as hosted:
        token = discovery.read_token(tmp_path / "client.token")
        by_name = hosted.url.replace("127.0.0.1", "localhost")
        assert await status(by_name, token, ca_file=pki.ca) == []
        assert await status(by_name, token, ca_file=pki.cert) == []
        with pytest.raises(CompassError, match=r"not trusted.*--ca-file"):
            await status(by_name, token)
        with pytest.raises(CompassError, match=r"for another name.*127\.0\.0\.1"):
            await status(hosted.url, token, ca_file=pki.ca)
        with pytest.raises(CompassError, match="check the scheme"):
            await status(hosted.url.replace("wss", "ws"), token)
        monkeypatch.setenv("HTTPS_PROXY", "socks5://unusable")
        assert await status(state_dir=tmp_path) == []


async def test_the_folders_token_goes_to_no_other_certificate(pki, tmp_path):
    asked = []
    (tmp_path / "client.token").write_text("secret")
    async with serving(asked.append, tls.load_certificate(pki.cert, pki.key).context) as port:
        address_file = discovery.AddressFile(
            tmp_path, f"wss://127.0.0.1:{port}", is_local=False, fingerprint="0"
        )
        with pytest.raises(CompassError, match="not that of the state folder's server"):
            await status(state_dir=tmp_path)
        address_file.withdraw()
    assert asked == []


async def test_an_expired_certificate_is_named(pki, tmp_path):
    old = pki.authority.issue_cert("localhost", not_after=datetime.datetime(2001, 1, 1))
    old.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both.pem")
    async with serving(None, tls.load_certificate(both, None).context) as port:
        with pytest.raises(CompassError, match="has expired; renew it"):
            await status(f"wss://localhost:{port}", "t", ca_file=pki.ca)


@pytest.mark.parametrize(
    ("cert", "key", "problem"),
    [
        ("missing", "key", "cannot read .*missing.*--tls-cert"),
        ("cert", "missing", "cannot read .*missing.*--tls-key"),
        ("key", "cert", "no PEM certificate"),
        ("cert", None, "no PEM private key.*--tls-key"),
        ("cert", "other", "does not belong"),
        ("cert", "locked", "has a passphrase"),
        ("damaged", "key", "cannot use .*damaged"),
    ],
)
async def test_bad_files_stop_the_server_before_it_makes_anything(
    pki, tmp_path, cert, key, problem
):
    locked = serialization.load_pem_private_key(pki.key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"phrase"),
    )
    for name, data in {
        "cert": pki.cert.read_bytes(),
        "key": pki.key.read_bytes(),
        "other": trustme.CA().private_key_pem.bytes(),
        "locked": locked,
        "damaged": pki.cert.read_bytes().replace(b"MII", b"", 1),
    }.items():
        (tmp_path / name).write_bytes(data)
    state = tmp_path / "state"
    options = ServerOptions(
        state_dir=state, tls_cert=tmp_path / cert, tls_key=key and tmp_path / key
    )
    with pytest.raises(CompassError, match=f"INVALID_ARGUMENT.*{problem}"):
        async with host_server(options):
            pass
    assert not state.exists()


@pytest.fixture
def attempts(monkeypatch):
    """Where connections were asked for. None is made, and no name is looked up."""
    asked = []

    async def record(host, port):
        asked.append(host)
        raise OSError("no network in this test")

    monkeypatch.setattr(trio, "open_tcp_stream", record)
    return asked


async def test_a_bad_ca_file_is_named(pki, attempts):
    for path, problem in ((pki.key, "no usable PEM"), (pki.ca.parent, "cannot read")):
        with pytest.raises(CompassError, match=f"INVALID_ARGUMENT.*{problem}.*--ca-file"):
            await status("wss://localhost", "t", ca_file=path)
    assert attempts == []


@pytest.mark.parametrize(
    "host", ["far.invalid", "192.0.2.1", "[2001:db8::1]", "127.0.0.1.invalid", "localhost.invalid"]
)
async def test_a_token_goes_beyond_loopback_in_the_clear_only_if_allowed(attempts, host):
    with pytest.raises(CompassError, match=r"INVALID_ARGUMENT.*--allow-insecure"):
        await status(f"ws://{host}", "t")
    with pytest.raises(CompassError, match="--allow-insecure"):
        async with dial(f"http://{host}", "/v1/runner", "t"):
            pass
    assert attempts == []
    with pytest.raises(CompassError, match="no network"):
        await status(f"ws://{host}", "t", allow_insecure=True)
    assert attempts == [host.strip("[]")]


@pytest.mark.parametrize("host", ["localhost", "127.8.8.8", "[::1]", "[::ffff:127.0.0.1]"])
async def test_plain_loopback_needs_no_flag_and_takes_no_proxy(attempts, monkeypatch, host):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid")
    with pytest.raises(DialFailed, match="no network"):
        async with dial(f"ws://{host}", "/v1/runner", "t"):
            pass
    assert attempts == [host.strip("[]")]


def test_connect_refuses_at_once_unless_allowed(attempts):
    def run(*flags):
        words = ["ws://far.invalid", "--once", *flags]
        return CliRunner().invoke(connect, words, env={"COMPASS_TOKEN": "t"}).exception

    assert "--allow-insecure" in run().message
    assert attempts == []
    run("--allow-insecure")
    assert attempts == ["far.invalid"]


@pytest.mark.slow
def test_the_commands_work_over_tls(pki, processes):
    assert "needs --tls-cert" in processes.run("serve", "--tls-key", pki.key, code=2).stderr
    server = processes.serve("--tls-cert", pki.cert, "--tls-key", pki.key)
    url = server.url.replace("127.0.0.1", "localhost")
    token = processes.run("token", "create", "--runner", "far").stdout
    runners = [
        processes.connect(),
        processes.connect(url, "--ca-file", pki.ca, env={"COMPASS_TOKEN": token}),
    ]
    until(lambda: all("enrolled" in runner.errors for runner in runners))
    processes.run("provision", "web")
    remote = ("status", "--server", url, "--token-file", processes.state_dir / "client.token")
    assert "--ca-file" in processes.run(*remote, code=1).stderr
    processes.run(*remote, "--ca-file", pki.ca)
    assert "Traceback" not in server.errors
