"""`open_runner` against a real server, and the arguments that all four entry points share."""

import ast
import socket
import sys
from contextlib import asynccontextmanager

import attrs
import pytest
import trio
import trio.testing

import compass_runner
from compass_runner import (
    CompassError,
    DialFailed,
    Outcome,
    ProcessEngine,
    Replaced,
    ScriptedAgent,
    TokenRefused,
    open_client,
    open_runner,
)
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.runner.options import RunnerOptions
from compass_runner.testing import connect_runner, open_rig, open_stack

from ..processes import Child, open_processes
from ..waiting import eventually
from .support import DENIED, ENROLLED, ROOT, answer


async def echo(turn):
    await turn.say(turn.text)
    return 3


class Counter:
    """An agent that is written to the protocols, and keeps state between turns."""

    @asynccontextmanager
    async def launch(self, context):
        self.recorder, self.turns = context.recorder, 0
        yield self

    async def take_turn(self, turn):
        self.turns += 1
        self.recorder.record("output", turn_id=turn.id, stream="stdout", text=str(self.turns))
        return Outcome(exit_code=0)


async def say(client, session, text):
    turn = await client.prompt(session, text)
    await client.wait(session, turn)
    entries = [entry.data async for entry in client.transcript(session, turn=turn)]
    return "".join(each["text"] for each in entries if each["type"] == "output")


@pytest.fixture
def processes(tmp_path):
    with open_processes(tmp_path) as processes:
        yield processes


@pytest.fixture
async def client(tmp_path):
    async with (
        host_server(ServerOptions(state_dir=tmp_path)),
        open_client(state_dir=tmp_path) as client,
    ):
        yield client


async def test_the_stack_takes_an_engine_and_agents_beside_the_shell(tmp_path):
    folders = []

    def engine(folder):
        folders.append(folder)
        return ProcessEngine(folder)

    async with open_stack(tmp_path, engine=engine, agents={"count": Counter()}) as stack:
        await stack.client.provision("box")
        session = await stack.client.start("box", agent="count")
        assert [await say(stack.client, session, "go") for _ in range(2)] == ["1", "2"]
        await stack.client.provision("other")
        assert await say(stack.client, await stack.client.start("other"), "echo hi") == "hi\n"
    assert [each.name for each in folders] == ["containers"]


async def test_leaving_stops_the_sessions_and_stores_their_last_entries(client, tmp_path):
    began = trio.Event()

    async def linger(turn):
        began.set()
        await trio.sleep_forever()

    agents = {"linger": ScriptedAgent(linger), "shell": None}
    async with open_runner(state_dir=tmp_path, agents=agents, labels=["gpu"]) as runner:
        (info,) = await client.runners()
        assert (info.runner_id, info.agents, info.labels) == ("local", ("linger",), ("gpu",))
        await client.provision("box")
        session = await client.start("box", agent="linger")
        await client.prompt(session, "go")
        await began.wait()
        assert runner.statistics().live_sessions == 1
    *_, turn_end, last = [entry.data async for entry in client.transcript(session)]
    assert (turn_end["stop_reason"], last["type"]) == ("cancelled", "lifetime_end")


async def test_a_drain_lets_a_running_turn_end(client, tmp_path):
    async def finish(turn):
        await draining.wait()
        await trio.testing.wait_all_tasks_blocked()  # With no time for turns, it is cancelled here.
        return 7

    draining = trio.Event()
    async with open_runner(state_dir=tmp_path, agents={"mine": ScriptedAgent(finish)}) as runner:
        await client.provision("box")
        session = await client.start("box", agent="mine")
        turn = await client.prompt(session, "go")
        draining.set()
        await runner.drain(20)
    assert (await client.wait(session, turn)).exit_code == 7


async def test_it_redials_and_then_fails_with_the_bare_cause(listen, tmp_path):
    for code, error in [(4401, TokenRefused), (4409, Replaced)]:
        links, inside = [], trio.Event()
        token = trio.lowlevel.current_trio_token()

        def handler(link, links=links, inside=inside, token=token, code=code):
            links.append(answer(link, ENROLLED)["runner_id"])
            trio.from_thread.run(inside.wait, trio_token=token)
            link.close(1011 if len(links) == 1 else code)

        with trio.fail_after(20), pytest.raises(error):
            async with open_runner(listen(handler), "runner.r7.key", state_dir=tmp_path) as runner:
                inside.set()
                await trio.sleep_forever()
        assert links == [runner.runner_id] * 2 == ["r7"] * 2


@pytest.mark.parametrize(
    ("handler", "seconds", "error", "why"),
    [
        (lambda link: (answer(link, DENIED), link.recv(20)), 20, TokenRefused, "who are you"),
        (lambda link: link.recv(20), 20, DialFailed, "closed the link without answering"),
        (list, 0.2, DialFailed, "no answer in 0.2 s"),
    ],
    ids=["refused", "closed", "silent"],
)
async def test_a_first_failure_is_final(listen, tmp_path, handler, seconds, error, why):
    with pytest.raises(error, match=why):
        async with open_runner(listen(handler), "key", state_dir=tmp_path, enroll_timeout=seconds):
            pytest.fail("the block ran")


async def test_a_server_that_is_away_or_unsafe_fails_at_once(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{closed.getsockname()[1]}"
        for arguments, error, why in [
            ({"url": url, "token": "key"}, DialFailed, "cannot connect"),
            ({"url": url, "token": "two words"}, CompassError, "one word"),
            ({"url": url, "token": b"key"}, TypeError, "token must be a string"),
            ({"url": url, "token": "key", "ca_file": tmp_path / "no"}, CompassError, "/no"),
            ({}, CompassError, "no server is running"),
        ]:
            with pytest.raises(error, match=why):
                async with open_runner(**arguments, state_dir=tmp_path):
                    pytest.fail("the block ran")


async def test_the_folder_is_locked_until_the_block_raises(listen, tmp_path):
    url = listen(lambda link: (answer(link, ENROLLED), list(link)))
    for _ in range(2):
        with pytest.raises(KeyError, match="the caller's own"):
            async with open_runner(url, "key", state_dir=tmp_path):
                with pytest.raises(CompassError, match="locked by another runner"):
                    async with open_runner(url, "key", state_dir=tmp_path):
                        pass
                raise KeyError("the caller's own")


@pytest.mark.slow
async def test_it_and_connect_take_over_each_others_state(processes):
    processes.serve()
    async with open_client(state_dir=processes.state_dir) as client:
        async with open_runner(state_dir=processes.state_dir):
            await client.provision("box")
            session = await client.start("box")
            await say(client, session, "echo first > notes")
        connect = processes.connect()
        await eventually(lambda: "enrolled" in connect.errors)
        await client.resume(session)
        assert await say(client, session, "echo second >> notes; cat notes") == "first\nsecond\n"
        assert connect.end() == 0
        async with open_runner(state_dir=processes.state_dir):
            await client.resume(session)
            assert await say(client, session, "cat notes") == "first\nsecond\n"


ENTRY_POINTS = {
    "open_runner": lambda url, folder, **more: open_runner(url, "key", state_dir=folder, **more),
    "open_rig": lambda url, folder, **more: open_rig(**more),
    "open_stack": lambda url, folder, **more: open_stack(folder, **more),
    "connect_runner": lambda url, folder, **more: connect_runner(url, **more),
}
MISTAKES = [
    ({"max_session": 1}, TypeError, "no option 'max_session'; choose from .*max_sessions"),
    ({"max_provisions": 0}, ValueError, "max_provisions must be a whole number above 0, not 0"),
    ({"max_provisions": None}, ValueError, "max_provisions must be"),
    ({"stop_grace": float("nan")}, ValueError, "stop_grace must be a number of seconds, 0 or more"),
    ({"labels": "gpu"}, ValueError, "labels must be a list"),
    ({"runner_id": "../up"}, ValueError, "runner_id must be"),
    ({"agents": [Counter()]}, TypeError, "agents must be a dict"),
    ({"agents": {"a b": Counter()}}, ValueError, "an agent's name must be"),
    ({"agents": {"mine": Counter}}, TypeError, "pass an instance of your class"),
    ({"agents": {"mine": echo}}, TypeError, r"or ScriptedAgent\("),
    ({"agents": {"shell": None}}, ValueError, "at least one agent"),
    ({"engine": "podman"}, TypeError, "engine must be a function from a folder"),
    ({"engine": lambda folder: None}, TypeError, "it returned None, which lacks create"),
]


@pytest.mark.parametrize("name", ENTRY_POINTS)
async def test_a_mistake_in_the_arguments_is_explained(name, listen, tmp_path):
    url = listen(list)
    for arguments, error, why in MISTAKES:
        with pytest.raises(error, match=why):
            async with ENTRY_POINTS[name](url, tmp_path, **arguments):
                pytest.fail(f"{arguments} was accepted")


@pytest.mark.parametrize("option", attrs.fields_dict(RunnerOptions))
async def test_every_option_is_checked_and_documented(option):
    assert f"| `{option}` |" in await trio.Path(ROOT, "docs/python.md").read_text()
    with pytest.raises(ValueError, match=f"{option} must be"):
        async with open_rig(**{option: object()}):
            pass


async def returns_text(turn):
    return "hello"


@pytest.mark.parametrize(
    ("script", "why"), [(returns_text, "turn.say"), (lambda turn: 0, "`async def`")]
)
async def test_a_mistake_in_a_script_is_explained(compass_rig, script, why):
    compass_rig.agent("mine", script)
    await compass_rig.session("box", "s", agent="mine")
    turn = await compass_rig.send("prompt", session_id="s", text="go")
    assert why in (await compass_rig.turn_ended("s", turn["turn_id"]))["message"]


EXAMPLE = ROOT / "examples/own_agent.py"


def test_the_example_is_short_and_uses_public_names_only():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 25
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            assert [each.name for each in node.names] == ["trio"]
        elif isinstance(node, ast.ImportFrom):
            assert node.module == "compass_runner"
            assert {each.name for each in node.names} <= set(compass_runner.__all__)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")


@pytest.mark.slow
def test_the_example_answers_a_prompt_from_the_command_line(processes):
    processes.serve()
    env = processes._environment({})
    with Child([sys.executable, EXAMPLE], processes.folder / "example.log", env=env) as example:
        try:
            assert example.line() == "enrolled as local with the server on this machine"
            processes.run("provision", "box")
            session = processes.run("start", "box", "--agent", "shout").stdout.strip()
            assert processes.run("prompt", session, "hello there").stdout == "HELLO THERE!\n"

            async def read(client):
                return [entry.data async for entry in client.transcript(session)]

            types = [each["type"] for each in processes.ask(read)]
            assert types == ["lifetime_start", "prompt", "output", "turn_end"]
        finally:
            example.terminate()
