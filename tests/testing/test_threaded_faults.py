"""Cuts, restarts, gates and scripts of `connect_runner`, from sync, asyncio and Trio tests."""

import asyncio
import json
import ssl
import threading
from queue import Queue

import pytest
import trio
import trustme
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from compass_runner import Code, CompassError, ProcessEngine, ScriptedAgent
from compass_runner.testing import connect_runner

from ..processes import is_running
from .support import ENROLLED, answer

BOX, SESSION = {"container_name": "box"}, {"session_id": "s"}


class Server:
    """A threaded server that enrolls every link, and reports what it sees through queues."""

    def __init__(self, listen, tls=None):
        self.enrolls, self.ends, self.results, self.entries = [], Queue(), Queue(), Queue()
        self._keys, self._sent = set(), 0
        self.url = listen(self._handle, tls)

    def _handle(self, link):
        self.link = link
        call = json.loads(link.recv(20))
        self.enrolls.append(call["enroll"])
        link.send(json.dumps({"call_id": call["call_id"], **ENROLLED}))
        try:
            while True:
                self._receive(link, json.loads(link.recv()))
        except ConnectionClosed as closed:
            self.ends.put(closed.rcvd)

    def _receive(self, link, frame):
        if "request_id" in frame:
            self.results.put(frame)
            return
        for entry in frame["commit_transcript"]["entries"]:
            if entry["idempotency_key"] not in self._keys:
                self._keys.add(entry["idempotency_key"])
                self.entries.put(json.loads(entry["entry_json"]))
        link.send(json.dumps({"call_id": frame["call_id"], "commit_transcript": {}}))

    def send(self, kind, **body):
        self._sent += 1
        self.link.send(json.dumps({"request_id": str(self._sent), kind: body}))

    def ask(self, kind, **body):
        self.send(kind, **body)
        return self.results.get(timeout=20)

    def entry(self, kind):
        while (entry := self.entries.get(timeout=20))["type"] != kind:
            pass
        return entry


@pytest.fixture
def server(listen):
    return Server(listen)


def test_a_cut_sends_no_close_frame_and_the_same_runner_comes_back(server):
    with connect_runner(server.url) as runner:
        for count in range(2, 14):  # With a backoff that grew, this would time out.
            runner.cut()
            assert server.ends.get(timeout=20) is None
            runner.wait_enrolled()
            assert runner.enrolls == len(server.enrolls) == count
    assert len({each["boot_id"] for each in server.enrolls}) == 1


def test_a_link_over_tls_can_be_cut_too(listen, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = Server(listen, tls)
    with connect_runner(server.url, ca_file=tmp_path / "ca.pem") as runner:
        runner.cut()
        assert server.ends.get(timeout=20) is None
        runner.wait_enrolled()


def test_it_can_stay_away_after_a_cut(server):
    with connect_runner(server.url) as runner:
        runner.cut(redial=False)
        runner._worker.timeout = 0.2
        with pytest.raises(CompassError, match="has enrolled 1 of 2 times"):
            runner.wait_enrolled()
        runner._worker.timeout = 20
        runner.cut()
        runner.wait_enrolled()
        assert "error" not in server.ask("status")


def test_it_waits_for_the_enroll_after_the_servers_own_close(server, compass_connect):
    runner = compass_connect(server.url)
    server.link.close()
    runner.wait_enrolled(2)
    assert len(server.enrolls) == 2


def test_a_restart_loses_the_turn_and_keeps_the_container(server):
    with connect_runner(server.url) as runner:
        server.ask("provision", **BOX)
        server.ask("start", **BOX, **SESSION)
        server.ask("prompt", **SESSION, text="trap '' TERM; echo $$; exec sleep 60")
        pid = server.entry("output")["text"].strip()
        runner.restart()
        assert not is_running(pid)
        assert server.ends.get(timeout=20) is None
        runner.wait_enrolled()
        # A runner that had shut down in good order would have recorded a cancelled turn.
        assert server.entry("turn_end")["stop_reason"] != "cancelled"
        assert server.entry("lifetime_end")["reason"] != "shutdown"
    first, second = server.enrolls
    assert first["boot_id"] != second["boot_id"]
    assert second["containers"] == ["box"]


def test_a_gate_can_fail_and_then_open(server):
    with connect_runner(server.url) as runner:
        gate = runner.gate("commit", "box")
        server.send("provision", **BOX)
        gate.reached()
        gate.fail(CompassError(Code.UNAVAILABLE, "not now"))
        assert server.results.get(timeout=20)["error"]["message"] == "not now"
        gate.open()
        assert server.ask("provision", **BOX)["provision"] == BOX
        with pytest.raises(ValueError, match="no operation 'enroll'; choose from create"):
            runner.gate("enroll")


async def echo(turn):
    await turn.say(turn.text)


@pytest.mark.parametrize(
    "operation", ["create", "commit", "launch", "turn", "end_processes", "destroy"]
)
@pytest.mark.timeout(20)  # The shields of the clean-ups last longer than this.
def test_a_gate_that_stays_shut_delays_no_cut_restart_or_exit(server, operation):
    def reach():
        server.send("provision", **BOX)
        server.send("start", **BOX, session_id=f"s{runner.enrolls}", agent="echo")
        if operation == "turn":
            server.results.get(timeout=20), server.results.get(timeout=20)
            server.send("prompt", session_id=f"s{runner.enrolls}", text="go")
        elif operation in ("end_processes", "destroy"):
            server.send("remove", **BOX)
        gate.reached(runner.enrolls)

    with connect_runner(server.url, agents={"echo": ScriptedAgent(echo)}) as runner:
        gate = runner.gate(operation)
        reach()
        runner.cut(redial=False)
        runner.restart()
        runner.wait_enrolled()
        reach()


def test_it_takes_an_engine_and_a_later_script(server):
    folders = []

    def engine(folder):
        folders.append(folder)
        return ProcessEngine(folder)

    with connect_runner(server.url, engine=engine) as runner:
        runner.agent("echo", echo)
        server.ask("provision", **BOX)
        server.ask("start", **BOX, **SESSION, agent="echo")
        server.ask("prompt", **SESSION, text="hello")
        assert server.entry("output")["text"] == "hello"
        runner.restart()
        runner.wait_enrolled()
    assert [each["agents"] for each in server.enrolls] == [["shell"], ["shell", "echo"]]
    assert folders == [folders[0]] * 2


def test_a_wait_ends_with_the_cause_when_the_runner_is_replaced(server):
    with connect_runner(server.url, timeout=100) as runner:
        server.link.close(4409)
        for wait in (runner.gate("create").reached, runner.cut, lambda: runner.wait_enrolled(2)):
            with pytest.raises(CompassError, match=r"was turned away.*4409"):
                wait()


async def test_under_trio_a_wait_and_the_block_can_be_cancelled(server):
    with trio.CancelScope() as scope:
        async with connect_runner(server.url, timeout=100) as runner:
            await runner.restart()
            await runner.wait_enrolled()
            assert runner.enrolls == 2
            scope.relative_deadline = 0.05
            await runner.gate("create").reached()
    assert scope.cancelled_caught
    assert "compass-runner" not in [each.name for each in threading.enumerate()]


@pytest.mark.parametrize("enrolls", [False, True], ids=["entering", "inside"])
def test_under_asyncio_the_loop_runs_on_and_a_cancel_ends_the_runner(enrolls):
    async def main():
        waiting = asyncio.Event()

        async def handle(link):
            call = json.loads(await link.recv())
            if enrolls:
                await link.send(json.dumps({"call_id": call["call_id"], **ENROLLED}))
            else:
                waiting.set()
            await link.wait_closed()

        async def use(url):
            async with connect_runner(url, timeout=100) as runner:
                waiting.set()
                await runner.gate("create").reached()

        async with serve(handle, "127.0.0.1", 0, subprotocols=["compass.v1"]) as listener:
            task = asyncio.create_task(
                use(f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
            )
            await waiting.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert "compass-runner" not in [each.name for each in threading.enumerate()]

    asyncio.run(asyncio.wait_for(main(), 20))


def test_under_asyncio_the_blocking_form_can_wait_in_another_thread(listen):
    async def main():
        url = listen(lambda link: (answer(link, ENROLLED), list(link)))
        with connect_runner(url, wait=False) as runner:
            await asyncio.to_thread(runner.wait_enrolled)

    asyncio.run(main())
