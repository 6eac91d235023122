"""A server made of the `websockets` package and plain dicts drives the real runner."""

import json
from concurrent.futures import Future
from functools import partial
from itertools import count
from threading import Thread

import trio
from websockets.sync.server import serve

from compass_runner.agents.shell import ShellAgent
from compass_runner.engines.process import ProcessEngine
from compass_runner.link.dial import dial
from compass_runner.runner.options import RunnerOptions
from compass_runner.runner.runner import assemble_runner


class Server:
    """It agrees to no feature, so it must never see an array or a call beyond the basic four."""

    def __init__(self, socket):
        self.socket = socket
        self.ids = (f"id-{number}" for number in count())
        self.results, self.stored, self.keys, self.base, self.binds = {}, [], set(), 0, 0

    def step(self):
        frame = json.loads(self.socket.recv(30))
        if "request_id" in frame:
            self.results[frame.pop("request_id")] = frame
        else:
            call_id = frame.pop("call_id")
            ((kind, body),) = frame.items()
            self.socket.send(json.dumps({"call_id": call_id, kind: getattr(self, kind)(body)}))

    def enroll(self, body):
        assert body["runner_id"] == "r1"
        return {"reattached": False, "features": []}

    def bind_lifetime(self, body):
        assert self.entries()[-1]["type"] == "lifetime_end"
        self.base, self.binds = len(self.stored), self.binds + 1
        return {}

    def commit_transcript(self, body):
        for entry in body["entries"]:
            if (key := entry.pop("idempotency_key")) not in self.keys:
                self.keys.add(key)
                self.stored.append(entry | {"entry_seq": self.base + entry["entry_seq"]})
                assert self.stored[-1]["entry_seq"] == len(self.stored)
        return {}

    def fetch_transcript(self, body):
        rest = self.stored[body["after_seq"] :]
        return {"entries": rest[:2], "more": len(rest) > 2}

    def entries(self, **having):
        found = [json.loads(each["entry_json"]) for each in self.stored]
        return [each for each in found if having.items() <= each.items()]

    def ask(self, kind, request_id=None, **body):
        """Return the result, or the error's code."""
        request_id = request_id or next(self.ids)
        self.socket.send(json.dumps({"request_id": request_id, kind: body}))
        while request_id not in self.results:
            self.step()
        reply = self.results.pop(request_id)
        return reply["error"]["code"] if "error" in reply else reply[kind]

    def wait_for(self, **having):
        while not (found := self.entries(**having)):
            self.step()
        return found[0]


def drive(server):
    ask, web, s = server.ask, {"container_name": "web"}, {"session_id": "s"}
    assert server.socket.request.path == "/prefix/v1/runner"
    assert server.socket.request.headers["Authorization"] == "Bearer secret"
    server.step()

    assert ask("start", **web, **s) == "NOT_FOUND"
    assert ask("provision", **web) == web
    assert ask("start", **web, **s) == s
    assert ask("start", **web, resume_session_id="s") == "ALREADY_RUNNING"
    assert ask("status") == {"statuses": [{**s, **web, "state": "READY"}]}
    assert ask("dance") == "UNIMPLEMENTED"
    assert ask("stop", session_id=5) == "INVALID_ARGUMENT"
    assert server.binds == 0

    for _ in range(2):
        assert ask("prompt", "once", **s, text="echo x >> runs; exit 3") == {"turn_id": "once"}
    assert server.wait_for(type="turn_end", turn_id="once")["exit_code"] == 3

    ask("prompt", "long", **s, text="echo begun; sleep 600")
    server.wait_for(type="output", turn_id="long")
    assert ask("status", **s)["statuses"][0]["state"] == "WORKING"
    assert ask("cancel", **s) == {}
    assert server.wait_for(type="turn_end", turn_id="long")["stop_reason"] == "cancelled"

    assert ask("reload", **s) == s
    assert ask("stop", **s) == {}
    assert ask("status", **s) == "NOT_FOUND"
    assert ask("start", **web, resume_session_id="s") == s
    assert server.binds == 2

    ask("prompt", "count", **s, text="cat runs")
    server.wait_for(type="turn_end", turn_id="count")
    assert [each["text"] for each in server.entries(type="output", turn_id="count")] == ["x\n"]
    assert ask("remove", **web) == {}
    assert ask("status") == {"statuses": []}
    while len(server.entries(type="lifetime_end")) < 3:
        server.step()


async def test_a_foreign_server_drives_the_runner_through_every_command(tmp_path):
    outcome = Future()

    def handle(socket):
        try:
            outcome.set_result(drive(Server(socket)))
        except Exception as error:
            outcome.set_exception(error)

    parts = ProcessEngine(tmp_path / "containers"), {"shell": ShellAgent()}, tmp_path / "spool"
    with serve(handle, "127.0.0.1", 0, subprotocols=["compass.v1"]) as listener:
        thread = Thread(target=listener.serve_forever)
        thread.start()
        url = f"ws://127.0.0.1:{listener.socket.getsockname()[1]}/prefix"
        async with assemble_runner(RunnerOptions(runner_id="r1"), *parts) as runner:
            await runner.connect(partial(dial, url, "/v1/runner", "secret"), once=True)
    await trio.to_thread.run_sync(thread.join)
    outcome.result(0)
