"""Real sockets, threads and files."""

import json
import shutil
from http.client import HTTPConnection

import pytest
import trio
from trio.to_thread import run_sync
from websockets.sync.client import connect

from compass_runner import TurnEnd, open_client
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link import discovery
from compass_runner.link.dial import dial
from compass_runner.link.errors import TokenRefused
from compass_runner.store import tokens

from ..store.support import refused
from .support import wire_entry


@pytest.fixture
async def hosted(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path)
    async with host_server(ServerOptions(state_dir=tmp_path)) as hosted:
        yield hosted


def token(folder, kind):
    return discovery.read_token(folder / f"{kind}.token")


@pytest.mark.parametrize(("kind", "other"), [("runner", "client"), ("client", "runner")])
async def test_an_endpoint_takes_only_its_own_kind_of_token(hosted, tmp_path, kind, other):
    async with dial(hosted.url, f"/v1/{kind}", token(tmp_path, kind)):
        pass
    for wrong in (token(tmp_path, other), token(tmp_path, kind) + "0"):
        with pytest.raises(TokenRefused, match=f"valid {kind} token"):
            async with dial(hosted.url, f"/v1/{kind}", wrong):
                pass


@pytest.mark.parametrize(("path", "status"), [("/healthz", 200), ("/v1/client", 401), ("/x", 404)])
async def test_plain_http_without_a_token(hosted, path, status):
    def get():
        http = HTTPConnection(hosted.url.removeprefix("ws://"), timeout=30)
        try:
            http.request("GET", path)
            with http.getresponse() as response:
                return response.status
        finally:
            http.close()

    assert await run_sync(get) == status


async def test_files_are_private_and_the_database_holds_no_token(tmp_path):
    async with host_server(ServerOptions(state_dir=(state := tmp_path / "state"))):
        for path in [state, *state.rglob("*")]:
            assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path
    on_disk = b"".join(path.read_bytes() for path in state.glob("compass.db*"))
    for kind in ("client", "runner"):
        assert tokens.digest(token(state, kind)).encode() in on_disk
        assert token(state, kind)[-32:].encode() not in on_disk


@pytest.mark.parametrize("kind", ["runner", "client"])
async def test_revoking_a_token_closes_its_links(hosted, tmp_path, kind):
    store, secret = hosted.store, token(tmp_path, kind)
    identity = await store.read(tokens.identify, secret)
    with pytest.raises(TokenRefused, match="revoked"), trio.fail_after(30):
        async with dial(hosted.url, f"/v1/{kind}", secret) as transport:
            await store.write(tokens.revoke, identity.token_id)
            await transport.receive()


async def test_a_port_in_use_is_a_plain_error(hosted, tmp_path):
    port = int(hosted.url.rpartition(":")[2])
    with refused("FAILED_PRECONDITION", "--listen"):
        async with host_server(ServerOptions(state_dir=tmp_path, port=port)):
            pass


async def test_a_state_folder_that_is_a_file_is_a_plain_error(tmp_path, database):
    (tmp_path / "file").touch()
    with refused("FAILED_PRECONDITION", "--state-dir"):
        async with host_server(ServerOptions(state_dir=tmp_path / "file", db=database)):
            pass


def foreign_runner(url, secret, histories):
    """Knows only the required part of the protocol. Leaves after a `remove`."""
    headers = {"Authorization": f"Bearer {secret}"}
    with connect(f"{url}/v1/runner", subprotocols=["compass.v1"], additional_headers=headers) as ws:
        commands, life, seq = [], 0, 0

        def call(kind, **body):
            ws.send(json.dumps({"call_id": "1", kind: body}))
            while "call_id" not in (frame := json.loads(ws.recv(30))):
                commands.append(frame)
            return frame[kind]

        def record(type, **fields):
            nonlocal seq
            seq += 1
            entries = [wire_entry(seq, type, life=life, **fields)]
            call("commit_transcript", session_id=session, entries=entries)

        call("enroll", runner_id="local", boot_id="b", features=[], containers=[], sessions=[])
        kind = None
        while kind != "remove":
            frame = commands.pop(0) if commands else json.loads(ws.recv(30))
            request_id = frame.pop("request_id")
            ((kind, body),) = frame.items()
            result = {}
            if kind == "provision":
                result = {"container_name": body["container_name"]}
            elif kind == "start":
                session = body.get("session_id") or body["resume_session_id"]
                life, seq, result = life + 1, 0, {"session_id": session}
                where = {"container_name": body["container_name"], "session_id": session}
                if body.get("resume_session_id"):
                    call("bind_lifetime", **where)
                    histories.append(call("fetch_transcript", **where, after_seq=0))
            elif kind == "prompt":
                result = {"turn_id": request_id}
                record("prompt", **result, text=body["text"])
                record("turn_end", **result, stop_reason="end_turn", exit_code=0)
            elif kind == "status":
                result = {"statuses": [{**where, "state": "READY"}]}
            elif kind in ("stop", "remove"):
                record("lifetime_end")
            ws.send(json.dumps({"request_id": request_id, kind: result}))


async def test_a_runner_of_plain_dicts_works_with_our_server(hosted, tmp_path):
    histories = []
    async with trio.open_nursery() as nursery, open_client(state_dir=tmp_path) as client:
        nursery.start_soon(
            run_sync, foreign_runner, hosted.url, token(tmp_path, "runner"), histories
        )
        await client.provision("web")
        session = await client.start("web")
        await client.set_secret("KEY", "no signal is sent for this")
        assert await client.wait(session, await client.prompt(session, "a")) == TurnEnd(
            "end_turn", 0
        )
        assert [each.state for each in await client.status()] == ["READY"]
        await client.stop(session)
        await client.prompt(session, "b")
        await client.remove("web")
        found = [(each.seq, each.data["type"]) async for each in client.transcript(session)]
    assert found == list(enumerate(["prompt", "turn_end", "lifetime_end"] * 2, 1))
    assert [(len(page["entries"]), page["more"]) for page in histories] == [(3, False)]
