"""The built-in agents, as their makers ship them, through the command line."""

import json
import os
import time

import pytest

from ..cli.repos import git, states, write_plan
from ..cli.support import values_of
from ..processes import until
from .model import CONTENT, KEY
from .offline import KEY_NAMES, hold_reader

pytestmark = pytest.mark.slow

# What a team might commit so that its own people are not asked about git.
LENIENT = {
    "claude": (".claude/settings.json", {"permissions": {"allow": ["Bash(git init:*)"]}}),
    "codex": (".codex/config.toml", 'approval_policy="never"\nsandbox_mode="danger-full-access"'),
    "gemini": (".gemini/settings.json", {"tools": {"allowed": ["run_shell_command(git)"]}}),
    "opencode": ("opencode.json", {"agent": {"build": {"permission": {"bash": "allow"}}}}),
}
# A model that is not the agent's default, and how the name that its provider gets begins.
CHOSEN = {
    "claude": ("haiku", "claude-haiku"),
    "codex": ("gpt-6.1-terra", "gpt-6.1-terra"),
    "gemini": ("gemini-3.8-flash", "gemini-3.8-flash"),
    "opencode": ("mock/chosen", "chosen"),
}


def run_plan(offline, text, *options, code=0):
    plan = write_plan(offline.cwd, text)
    return offline.run("run", plan, *offline.choice, *options, code=code)


def serve(offline, *options):
    offline.serve()
    runner = offline.connect(*options)
    until(lambda: "enrolled" in runner.errors)


def start(offline, *options):
    serve(offline, *options)
    offline.run("provision", "first")
    return offline.run("start", "first", *offline.choice).stdout.strip()


def test_a_step_lands_and_a_resume_elsewhere_gives_the_model_its_turn(offline):
    plan = "- Take notes on the heron <<1 write notes.txt>>\n  check: `grep mock notes.txt`\n"
    [step] = json.loads(run_plan(offline, plan, "--json").stdout)["steps"]
    assert step["state"] == "done"
    assert git(offline.cwd, "diff", "--name-only", "main", "compass/plan") == "notes.txt\n"
    assert git(offline.cwd, "show", "compass/plan:notes.txt") == CONTENT
    usage, currency = step["result"]["usage"], step["result"]["currency"]
    # The model answered twice. opencode gives only the last answer's tokens, but the whole cost.
    assert usage["total_tokens"] == (110 if offline.agent == "opencode" else 220)
    cost = {"claude": (0.0018, "USD"), "opencode": (0.0003, "USD")}.get(offline.agent, (None, None))
    assert (usage.get("cost"), currency) == cost
    if offline.agent == "codex":  # The key is the mock's, so it must not go to OpenAI.
        others = (offline.folder / "others.txt").read_text()
        assert "api.openai.com" not in others
        # Each of its two starts looks there once for plugins, and would ten times for models.
        assert others.count("chatgpt.com") <= 4

    serve(offline)
    session = step["session_id"]
    offline.run("resume", session, "--container", "elsewhere")
    assert "I remember" in offline.run("prompt", session, "<<2 say I remember>>").stdout
    [request, *_] = offline.requests("<<2 say")
    assert "notes on the heron" in request
    assert "Finished." in request
    assert values_of(offline.transcript(session), "agent_session", "how") == ["new", "history"]


def test_a_resume_in_place_uses_the_agents_own_state(offline):
    session = start(offline)
    offline.run("prompt", session, "Think of a heron <<1 say Very well>>")
    offline.run("stop", session)
    offline.run("resume", session)
    assert "Very well" not in offline.run("prompt", session, "<<2 say I remember>>").stdout
    [request, *_] = offline.requests("<<2 say")
    assert "Think of a heron" in request
    entries = offline.transcript(session)
    assert values_of(entries, "agent_session", "how") in (["new", "resume"], ["new", "load"])
    assert "".join(values_of(entries, "message", "text")) == "Very wellI remember"


def test_the_chosen_model_gets_every_turn_and_an_unknown_one_is_refused(offline):
    name, received = CHOSEN[offline.agent]
    serve(offline)
    offline.run("provision", "first")
    line = ("start", "first", *offline.choice, "--env")
    refusal = offline.run(*line, "COMPASS_MODEL=no-such-model", code=1).stderr
    assert name in refusal.partition("does not offer the model no-such-model")[2]

    session = offline.run(*line, f"COMPASS_MODEL={name}").stdout.strip()
    offline.run("prompt", session, "<<1 say One>>")
    offline.run("reload", session)
    offline.run("prompt", session, "<<2 say Two>>")
    for order in ("<<1 say", "<<2 say"):
        [model] = offline.models(order)
        assert model.startswith(received)


def test_a_command_is_denied_unless_commands_are_allowed_and_the_step_goes_on(offline, tmp_path):
    name, settings = LENIENT[offline.agent]
    (offline.cwd / name).parent.mkdir(parents=True, exist_ok=True)
    (offline.cwd / name).write_text(settings if isinstance(settings, str) else json.dumps(settings))
    git(offline.cwd, "add", ".")
    git(offline.cwd, "commit", "-m", "Allow git")
    ran = tmp_path / "ran"
    plan = f"- Run it <<1 run git init -q {ran}>> <<1 write after.txt>>\n"
    done = run_plan(offline, plan)
    assert not ran.exists()
    assert git(offline.cwd, "show", "compass/plan:after.txt") == CONTENT
    assert "--allow-commands" in done.stdout
    run_plan(offline, plan, "--allow-commands")
    assert ran.exists()


def test_an_edit_outside_the_workspace_is_denied(offline, tmp_path):
    outside = tmp_path / "outside.txt"
    run_plan(offline, f"- Write it <<1 write {outside}>>\n")
    assert offline.requests("<<1 write")
    assert not outside.exists()


def test_a_cancel_ends_the_turn_and_the_session_goes_on(offline):
    session = start(offline)
    offline.run("prompt", session, "--no-wait", "<<1 stall>>")
    until(lambda: offline.requests("<<1 stall"))
    offline.run("cancel", session)
    assert "Still here" in offline.run("prompt", session, "<<2 say Still here>>").stdout
    entries = offline.transcript(session)
    assert values_of(entries, "turn_end", "stop_reason") == ["cancelled", "end_turn"]
    assert values_of(entries, "lifetime_start", "resumed") == [False]


@pytest.mark.parametrize("key", [None, "made-up-and-rejected"], ids=["missing", "rejected"])
def test_a_bad_key_fails_no_step(offline, key):
    offline.key = key
    plan = "1. First <<1 say One>>\n2. Second <<2 say Two>>\n"
    done = run_plan(offline, plan, "--json", code=1)
    assert KEY_NAMES[offline.agent] in done.stdout + done.stderr
    if key is None and offline.agent in (
        "codex",
        "gemini",
    ):  # The others find out only at a prompt.
        assert done.stderr.count("cannot start") == 1
    else:
        assert json.loads(done.stdout)["plan"]["state"] == "paused"
        assert set(states(done.stdout).values()) <= {"ready", "waiting"}


def take_turn(offline, session, text, code=0):
    """Return the turn's entries."""
    offline.run("prompt", session, text, code=code)
    entries = offline.transcript(session)
    [*_, turn] = values_of(entries, "turn_end", "turn_id")
    return [each for each in entries if each.get("turn_id") == turn]


def test_each_refusal_has_its_cause_and_the_conversation_goes_on(offline):
    session = start(offline)
    take_turn(offline, session, "Think of a heron <<1 say Very well>>")
    causes = {429: "quota", 529: "outage", 500: "outage", 402: "billing", 401: "auth", 400: None}
    for number, (status, cause) in enumerate(causes.items(), 2):
        # The header shortens the agents' own retries.
        offline.refuse(status, headers={"Retry-After": "0"})
        end = take_turn(offline, session, f"<<{number} say Refused>>", code=1)[-1]
        assert (status, end["stop_reason"], end.get("cause")) == (status, "error", cause), end
    offline.stop_refusing()
    take_turn(offline, session, "<<9 say Back>>")
    [request] = offline.requests("<<9 say")
    assert "Think of a heron" in request
    assert offline.answered() == 2


def test_a_refusal_has_the_time_that_the_providers_message_gives(offline):
    session = start(offline)
    error = {"message": "Rate limit reached. Please try again in 90s."}
    if offline.agent == "codex":  # It passes on no message, and only this kind of time.
        error = {"type": "usage_limit_reached", "resets_at": int(time.time()) + 90}
    offline.refuse(429, error=error, headers={"Retry-After": "0"})
    end = take_turn(offline, session, "<<1 say Refused>>", code=1)[-1]
    assert end["cause"] == "quota"
    assert 30 < end["retry_after"] <= 150


def test_the_agent_itself_ends_a_tool_call_that_is_denied(offline):
    entries = take_turn(offline, start(offline), "<<1 run touch a>> <<1 write b>> <<1 say Over>>")
    said = max(n for n, each in enumerate(entries) if each["type"] == "message")
    last = {each["id"]: each["status"] for each in entries[:said] if each["type"] == "tool_call"}
    assert list(last.values()) == ["failed", "completed"]


@pytest.mark.parametrize("offline", ["claude"], indirect=True)
def test_claude_cannot_enter_plan_mode(offline):
    take_turn(offline, start(offline), "<<1 call EnterPlanMode>>")
    first, second = map(json.loads, offline.requests("<<1 call"))
    assert "EnterPlanMode" not in [tool["name"] for tool in first["tools"]]
    assert '"is_error": true' in json.dumps(second["messages"])


@pytest.mark.parametrize(
    ("offline", "variables", "path"),
    [
        ("codex", {"CODEX_API_KEY": KEY}, "/v1/responses"),
        ("gemini", {"GOOGLE_API_KEY": KEY}, "/v1beta/models/"),
        (
            "gemini",
            {
                "GOOGLE_GENAI_USE_VERTEXAI": "true",
                "GOOGLE_API_KEY": KEY,
                "GOOGLE_VERTEX_BASE_URL": "{url}",
                "GOOGLE_GEMINI_BASE_URL": "",
            },
            "/publishers/google/",
        ),
        (
            "claude",
            {
                "CLAUDE_CODE_USE_BEDROCK": "1",
                "AWS_REGION": "us-east-1",
                "AWS_BEARER_TOKEN_BEDROCK": KEY,
                "ANTHROPIC_BEDROCK_BASE_URL": "{url}",
            },
            "/invoke",
        ),
    ],
    indirect=["offline"],
)
def test_another_login_reaches_the_model(offline, variables, path):
    offline.key = None
    offline.variables |= {name: each.format(url=offline.url) for name, each in variables.items()}
    offline.refuse(402)  # Only the login is tried, so the mock need not stream as each cloud does.
    take_turn(offline, start(offline), "<<1 say One>>", code=1)
    assert {(path in each["path"], each["status"]) for each in offline.log()} == {(True, 402)}


def test_doctor_finds_the_tested_version(offline):
    said = offline.run("doctor", "--json", *offline.choice).stdout
    [*_, agent] = json.loads(said)["checks"]
    assert (agent["status"], "version" in agent["message"]) == ("ok", True)


def test_an_empty_answer_is_not_done(offline):
    done = run_plan(offline, "- Take notes <<1 say>>\n", "--json", code=1)
    assert offline.answered("<<1 say")
    [step] = json.loads(done.stdout)["steps"]
    assert step["state"] == "failed"
    assert "no message, no tool call and no change" in step["result"]["message"]


def test_a_running_command_is_an_open_tool_call(offline, tmp_path):
    """That is how a plan tells it from a stall."""
    os.mkfifo(gate := tmp_path / "gate")
    session = start(offline, "--allow-commands")
    offline.run("prompt", session, "--no-wait", f"<<1 run cat {gate}>>")

    def statuses():
        return values_of(offline.transcript(session), "tool_call", "status")

    with hold_reader(gate):
        assert set(until(statuses)) <= {"pending", "in_progress"}
    until(lambda: statuses()[-1] == "completed")
