"""The published schema and page say what the codec does."""

import itertools
import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import attrs
import pytest
import trio
from jsonschema import Draft202012Validator

from compass_runner.local import open_local
from compass_runner.protocol import activity, commands, diffs, frames, workspaces
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.limits import MAX_PROMPT_BYTES
from compass_runner.protocol.plans import PlanOptions
from tests.engines.repos import BRANCH, repo  # noqa: F401
from tests.peers.script import call
from tests.waiting import eventually

DOCS = Path(__file__).parents[2] / "docs"
PUBLISHED = (DOCS / "protocol.schema.json").read_text()
PAGE = (DOCS / "protocol.md").read_text()
SCHEMA = json.loads(PUBLISHED)
REQUESTS = {**frames.RUNNER.requests, **frames.SERVER.requests}
ODD_VALUES = [
    *(None, True, False, -1, 0, 1, 1.5, 2**53 - 1, 2**53, [], ["a"], ["/a"], [1], {}),
    *("", "a", "1", "-a", "a\n", "a b", "é", "\0", "READY", "merged", "f" * 41),
    *("f" * length for length in (40, 63, 64, 128, 129, 200, 201, 256, 257)),
    *({"A": "b"}, {"1": "b"}, {"A": "\0"}, {"A": 1}),
]


def validator(name):
    return Draft202012Validator({"$defs": SCHEMA["$defs"], "$ref": f"#/$defs/{name}"})


FROM_SERVER, FROM_RUNNER = validator("FromServer"), validator("FromRunner")


def codec_accepts(frame, role):
    try:
        read = frames.read(frame, role)
    except ValueError:
        return False
    if isinstance(read, frames.Answered):
        asked = [REQUESTS[kind] for kind in frame if kind in REQUESTS]
        return any(not isinstance(frames.read_reply(frame, each), CompassError) for each in asked)
    return not isinstance(read, frames.Malformed)


def spoilt(value):
    """The value with each of its parts in turn replaced, and each of its keys left out."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: each} for each in spoilt(part))
    elif isinstance(value, list) and value:
        yield from ([each] for each in spoilt(value[0]))


async def converse(local, repository, heard):
    client, runners = local.client, local.hosted.server.runners

    async def ask(body):
        return await runners.call(local.runner_id, body)

    await client.provision("web")
    session = await client.start("web", env={"A": "b"})
    await client.wait(session, await client.prompt(session, "echo é", checkpoint=True))
    await ask(commands.Status())
    await client.cancel(session)
    await client.reload(session)
    await client.set_secret("TOKEN", "hush-hush")
    await eventually(lambda: any("secrets_version" in frame for _, frame in heard))
    await client.stop(session)
    await client.push_config(repository / "src")
    await client.resume(session)
    await client.remove("web", force=True)
    with pytest.raises(CompassError):
        await ask(commands.Cancel("nobody"))

    workspace = workspaces.Workspace(repository=str(repository), branch=BRANCH)
    await ask(workspaces.ReserveBranch(workspace))
    await ask(commands.Provision("git", workspace))
    await client.provision("git")  # So that the server knows where it is.
    session = await client.start("git")
    await client.wait(session, await client.prompt(session, "echo new > file"))
    await client.stop(session)
    await ask(workspaces.Merge("git", "key", "Add a file"))
    await ask(workspaces.Reopen("git", kept="kept"))
    await ask(workspaces.Merge("git", "key", "Add a file"))
    landed = await ask(workspaces.Land("git", drop_kept=("kept",)))
    await ask(diffs.ReadDiff(repository=str(repository), commits=(landed.commit,)))
    await ask(activity.Inspect())
    await ask(workspaces.Keep("git", "key", "Add a file", "kept"))
    begin = partial(commands.Begin, container_name="step", session_id="s", text="true", timeout=9)
    assert (await ask(begin(workspace=workspace, agent="none", no_secrets=True))).failure
    steps = "1. Make\n   run: `touch built`\n   artifacts: built\n2. run: cat built"
    plan = await client.submit_plan("p", markdown=steps, options=PlanOptions(setup="true"))
    async for _ in client.plan_events(plan.plan_id, follow=True):
        pass
    script = [call("spawn_peer", name="a", prompt="touch a"), call("wait_peer", name="a")]
    script += [call("message_peer", name="a", text="true"), call("list_peers")]
    script += [call("despawn_peer", name="a")]
    options = PlanOptions(agent="shell", workspace=workspace, max_peers=1)
    plan = await client.submit_plan("p", prompts=[" && ".join(script)], options=options)
    async for _ in client.plan_events(plan.plan_id, follow=True):
        pass
    await eventually(lambda: any("config_version" in frame for _, frame in heard))


@pytest.fixture
def conversation(tmp_path, monkeypatch, repo):  # noqa: F811
    """Every frame between a real server and runner, as (its reader's role, the frame)."""
    heard, read = [], frames.read

    def record(frame, role, now=None):
        if role in (frames.RUNNER, frames.SERVER):
            heard.append((role, frame))
        return read(frame, role, now)

    async def main():
        async with open_local(tmp_path / "state") as local:
            await converse(local, repo, heard)

    with monkeypatch.context() as patch:
        patch.setattr(frames, "read", record)
        trio.run(main)
    return heard


def test_the_published_schema_is_what_the_classes_give():
    command = [sys.executable, "-m", "compass_runner.protocol.schema"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == PUBLISHED, f"run python {' '.join(command[1:])} > docs/protocol.schema.json"


def test_it_is_a_valid_schema():
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.slow
def test_every_frame_of_a_real_conversation_validates(conversation):
    for role, sender in (frames.RUNNER, FROM_SERVER), (frames.SERVER, FROM_RUNNER):
        sent = [frame for reader, frame in conversation if reader is role]
        for frame in sent:
            sender.validate(frame)
        Draft202012Validator(SCHEMA).validate(sent)
        assert {key for frame in sent for key in frame} >= {*REQUESTS, *role.signals}
    assert any("error" in frame for _, frame in conversation)


@pytest.mark.slow
def test_the_schema_and_the_codec_agree_on_real_frames_that_are_spoilt(conversation):
    by_length = sorted(conversation, key=lambda heard: len(str(heard[1])))
    fullest = {tuple(frame): (role, frame) for role, frame in by_length if "error" not in frame}
    verdicts = set()
    for role, real in fullest.values():
        sender = FROM_SERVER if role is frames.RUNNER else FROM_RUNNER
        for frame in spoilt(real):
            if isinstance(frame, dict):
                verdicts.add(accepted := codec_accepts(frame, role))
                assert sender.is_valid(frame) == accepted, frame
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("body", "good"),
    [
        ({"stop": {"session_id": "s", "newer": 1}, "trace": 1}, True),
        ({"prompt": {"session_id": "s", "text": "x" * MAX_PROMPT_BYTES}}, True),
        ({"prompt": {"session_id": "s", "text": "x" * (MAX_PROMPT_BYTES + 1)}}, False),
        ({"stop": {"session_id": "s\n"}}, False),
        ({"stop": {"session_id": 5}}, False),
        ({"stop": {}}, False),
        ({"dance": {}}, False),
        ({"status": {}, "stop": {}}, False),
        ({"status": {}, "request_id": ""}, False),
        ({"config_version": {"version": 1}}, False),
        ({"start": {"container_name": "c", "session_id": "s", "env": {"1": ""}}}, False),
    ],
)
def test_the_schema_and_the_codec_agree_on_a_command(body, good):
    frame = {"request_id": "1", **body}
    assert FROM_SERVER.is_valid(frame) == codec_accepts(frame, frames.RUNNER) == good


def every_mix(**values):
    choices = [({}, {name: None}, {name: value}) for name, value in values.items()]
    for mix in itertools.product(*choices):
        yield {name: value for choice in mix for name, value in choice.items()}


def test_the_schema_and_the_codec_agree_on_rules_across_fields():
    starts = every_mix(container_name="c", session_id="s", resume_session_id="s")
    spaces = every_mix(repository="/r", branch="b", in_place=True)
    bodies = [{"start": each} for each in starts]
    bodies += [{"reserve_branch": {"workspace": each}} for each in spaces]
    for body in bodies:
        frame = {"request_id": "1", **body}
        assert FROM_SERVER.is_valid(frame) == codec_accepts(frame, frames.RUNNER), frame


@pytest.mark.parametrize(("kind", "body"), {**REQUESTS, **frames.RUNNER.signals}.items())
def test_each_kind_is_on_the_page_with_its_fields(kind, body):
    if kind == "enroll":
        text = PAGE.partition("## Enrolling")[2].partition("\n## ")[0]
    else:
        rows = PAGE.partition("## Commands")[2]  # A feature may have the name of a kind.
        text = re.search(rf"^\| `{kind}` \|.*", rows, re.MULTILINE)[0]
    for field in attrs.fields(body):
        either = field.name.endswith("session_id") and kind == "start"
        optional = field.default is not attrs.NOTHING and not either
        assert f"`{field.name}{'?' * optional}`" in text


def test_every_field_and_value_is_on_the_page():
    words = set(re.findall(r"`(\w+)\??`", PAGE)) | set(re.findall(r'"(\w+)"', PAGE))
    assert words >= set(Code)
    for definition in SCHEMA["$defs"].values():
        assert words >= {*definition.get("properties", ()), *definition.get("enum", ())}


def test_the_example_on_the_page_validates():
    lines = re.findall(r"^([<>]) (\{.*)", PAGE, re.MULTILINE)
    assert lines
    for sender, text in lines:
        (FROM_RUNNER if sender == ">" else FROM_SERVER).validate(json.loads(text))
