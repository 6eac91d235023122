"""An agent runs the model in `COMPASS_MODEL`, or does not start."""

import json
import sys
from pathlib import Path

import pytest

from compass_runner.agents import definitions
from compass_runner.agents.defined import DefinedAgent
from compass_runner.protocol.errors import Code, CompassError
from tests.agents.acp_support import script_agent, talking

SCRIPT = json.dumps([sys.executable, "-IS", str(Path(__file__).with_name("acp_script_agent.py"))])
OFFERS = "choose one of: small, large, broken, ignored"


def defined(tmp_path, table):
    (file := tmp_path / "agents.toml").write_text(f"[agents.mine]\n{table}")
    return DefinedAgent(definitions.load(file)["mine"], {}, allow_commands=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "models"), [("resume", "option"), ("load", "list"), ("", "groups")]
)
async def test_the_model_is_chosen_again_in_each_lifetime(tmp_path, mode, models):
    async with talking(tmp_path, script_agent(mode, MODELS=models), start=False) as talk:
        await talk.start(COMPASS_MODEL="large")
        assert (await talk.turn("say(MODEL)"))["said"] == "large"
        await talk.client.reload(talk.id)
        assert (await talk.turn("say(MODEL)"))["said"] == "large"
        await talk.move()
        assert (await talk.turn("say(MODEL)"))["said"] == "large"


async def test_it_is_chosen_even_if_a_restored_session_lists_no_models(tmp_path):
    agent = script_agent("resume-terse", MODELS="option")
    async with talking(tmp_path, agent, start=False) as talk:
        await talk.start(COMPASS_MODEL="large")
        await talk.turn("say(MODEL)")
        await talk.client.reload(talk.id)
        assert (await talk.turn("say(MODEL)"))["said"] == "large"
        assert [each["how"] for each in await talk.entries("agent_session")] == ["new", "history"]


async def test_with_no_model_the_agent_keeps_its_own(tmp_path):
    async with talking(tmp_path, script_agent(MODELS="option")) as talk:
        assert (await talk.turn("say(MODEL)"))["said"] == "small"


@pytest.mark.parametrize(
    ("models", "name", "said"),
    [
        ("option", "huge", f"does not offer the model huge; {OFFERS}"),
        ("list", "larg", f"does not offer the model larg; did you mean large? If not, {OFFERS}"),
        ("list", "broken", f"refused the model broken (not in your plan); {OFFERS}"),
        ("option", "ignored", f"chose small when asked for the model ignored; {OFFERS}"),
        ("", "large", "offers no choice of model, so it cannot run large; leave the model out"),
    ],
)
async def test_an_agent_that_cannot_run_the_model_does_not_start(tmp_path, models, name, said):
    async with talking(tmp_path, script_agent(MODELS=models), start=False) as talk:
        with pytest.raises(CompassError) as refusal:
            await talk.start(COMPASS_MODEL=name)
    assert refusal.value.code == Code.FAILED_PRECONDITION
    assert said in refusal.value.message


@pytest.mark.parametrize(
    ("table", "prompt"),
    [
        (f"acp = {SCRIPT}\nmodel_env = 'MINE'", "say(os.environ['MINE'])"),
        ("command = ['sh']\nmodel_env = 'MINE'", "printf $MINE"),
        ("command = ['sh']", "printf $COMPASS_MODEL"),
    ],
    ids=["acp", "command", "plain"],
)
async def test_a_defined_agent_can_read_the_model_from_a_variable(tmp_path, table, prompt):
    async with talking(tmp_path, defined(tmp_path, table), start=False) as talk:
        await talk.start(COMPASS_MODEL="large", MINE="other")
        await talk.turn(prompt)
        said = [each for each in await talk.entries() if each["type"] in ("message", "output")]
        assert [each["text"] for each in said] == ["large"]


def test_model_env_must_name_a_variable(tmp_path):
    with pytest.raises(CompassError, match="model_env: the name '--model' must be"):
        defined(tmp_path, "acp = 'x'\nmodel_env = '--model'")
