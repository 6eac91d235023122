"""Agents that read the prompt on stdin, and the probe, on real processes."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

from compass_runner.agents.command import CommandAgent, NotInstalled
from compass_runner.agents.defined import DefinedAgent
from compass_runner.agents.definitions import Definition
from compass_runner.agents.interface import Turn
from compass_runner.agents.probe import probe
from compass_runner.engines.process import ProcessEngine
from compass_runner.protocol.errors import Code, CompassError

from .test_shell import Recorder


async def ask(agent, container, text="", env=None):
    recorder = Recorder()
    recorder.hidden = []
    recorder.hide = recorder.hidden.extend
    around = SimpleNamespace(container=container, recorder=recorder, env=env or {}, grace=1)
    around.history = None
    async with agent.launch(around) as conversation:
        return await conversation.take_turn(Turn("t", text)), recorder


def defined(script, environ=None, **rest):
    definition = Definition(("sh", "-c", script), speaks_acp=False, **rest)
    return DefinedAgent(definition, environ or {}, allow_commands=False)


async def test_a_large_prompt_arrives_as_text(container):
    text = "$(é) 'x'\n" * 50_000
    outcome, recorder = await ask(CommandAgent(["cat"]), container, text)
    assert (outcome.exit_code, recorder.of()) == (0, text)


async def test_a_program_need_not_read_its_prompt(container):
    outcome, _ = await ask(defined("exit 3"), container, "x" * 500_000)
    assert outcome.exit_code == 3


@pytest.mark.parametrize("program", ["no-such; true", "/dev/null", "/"])
async def test_a_missing_program_is_refused_at_launch(container, program):
    with pytest.raises(NotInstalled, match=r"FAILED_PRECONDITION.*fetch it"):
        await ask(CommandAgent([program], install_hint="fetch it"), container)


async def test_only_named_variables_pass_and_only_keys_are_hidden(container):
    agent = defined(
        'echo "$A $B $C $MY_KEY $OTHER"',
        {"B": "passed", "C": "passed", "MY_KEY": "key", "OTHER": "other"},
        env={"A": "fixed", "B": "fixed"},
        pass_env=("B", "C", "MY_KEY", "MY_TOKEN", "MAX_TOKENS", "UNSET"),
    )
    _, recorder = await ask(
        agent, container, env={"C": "session", "MY_TOKEN": "t", "MAX_TOKENS": "9"}
    )
    assert (recorder.of(), recorder.hidden) == ("fixed passed session key \n", ["key", "t"])


async def test_home_files_are_written_unless_they_are_there(container):
    await ask(defined("echo kept >~/old"), container)
    agent = defined("cat ~/'-a b/c' ~/old", home={"-a b/c": "'$x' %s\n", "old": "new"})
    _, recorder = await ask(agent, container)
    assert recorder.of() == "'$x' %s\nkept\n"


async def test_a_probe_does_not_show_the_key_that_a_refusal_quotes(tmp_path):
    @asynccontextmanager
    async def launch(context):
        context.recorder.hide(["hunter2", "2fast"])
        raise CompassError(Code.FAILED_PRECONDITION, "bad keys hunter2 and hunter2fast")
        yield

    problem = await probe(ProcessEngine(tmp_path), SimpleNamespace(launch=launch), {})
    assert problem.message == "bad keys *** and ***"


async def test_a_cancelled_probe_leaves_no_container(tmp_path):
    @asynccontextmanager
    async def launch(context):
        assert list(tmp_path.glob("probe-*"))
        scope.cancel()
        yield await trio.sleep_forever()

    with trio.CancelScope() as scope:
        await probe(ProcessEngine(tmp_path), SimpleNamespace(launch=launch), {})
    assert scope.cancelled_caught
    assert not list(tmp_path.glob("probe-*"))
