"""The commands that act on a server, against a real `serve` and `connect`."""

import json
import os
import re

from ..processes import PATIENCE, is_running
from .support import on_a_terminal, wait_for


def test_a_container_from_provision_to_remove(site):
    site.run("provision", "web")
    session = site.run("start", "web", "--env", "WHO=you").stdout.strip()
    done = site.run("prompt", session, "-", input="echo $WHO > note; pwd; echo aside >&2")
    workspace = done.stdout.strip()
    assert done.stderr == "aside\n"
    assert re.search(rf"{session} +web +READY +local +shell", site.run("status").stdout)

    assert site.run("stop", session).stderr == ""
    assert site.ask(lambda client: client.status(session))[0].state == "STOPPED"
    woken = site.run("prompt", session, "cat note; exit 4", code=1)
    assert woken.stdout == "you\n"
    assert "exit code 4" in woken.stderr

    assert os.path.isdir(workspace)
    site.run("remove", "web")
    assert not os.path.exists(workspace)


def test_cancel_ends_the_turn_and_the_session_lives(site, session):
    prompt = site.spawn("prompt", session, "echo $$; sleep 600")
    pid = prompt.line()
    site.run("cancel", session)
    assert prompt.wait(PATIENCE) == 1
    assert "cancelled" in prompt.errors
    assert not is_running(pid)
    assert site.ask(lambda client: client.status(session))[0].state == "READY"


def test_ctrl_c_cancels_the_turn(site, session):
    prompt = site.spawn("prompt", session, "echo $$; sleep 600")
    pid = prompt.line()
    assert prompt.end() == 1
    assert "the turn was cancelled" in prompt.errors
    assert not is_running(pid)


def test_logs_follow_until_the_session_stops(site, session, tmp_path):
    gate = tmp_path / "gate"
    logs = site.spawn("logs", "-f", "--json", "--after", "1", session)
    script = f"echo early; {wait_for(gate)}; echo late"
    turn = site.run("prompt", "--no-wait", session, script).stdout.strip()
    entries = [json.loads(logs.line()) for _ in range(2)]
    gate.touch()
    entries += [json.loads(logs.line()) for _ in range(2)]
    site.ask(lambda client: client.stop(session))
    entries += map(json.loads, logs.stdout)
    assert logs.wait(PATIENCE) == 0
    assert [(each["entry_seq"], each["type"], each.get("text")) for each in entries] == [
        (2, "prompt", script),
        (3, "output", "early\n"),
        (4, "output", "late\n"),
        (5, "turn_end", None),
        (6, "lifetime_end", None),
    ]
    assert entries[3]["turn_id"] == turn


def test_a_terminal_gets_no_escape_sequence_and_a_pipe_the_exact_text(site, session, here):
    script = r"printf '\033]0;title\007 \302\233 é'; printf '\033[2J' >&2"
    for args in [("prompt", session, script), ("logs", session)]:
        shown = on_a_terminal(site, *args)
        assert rb"\x1b]0;title\x07 \x9b" in shown
        assert rb"\x1b[2J" in shown
        assert not re.search(b"\x1b|\x07|\xc2\x9b", shown)
    assert "\x1b]0;title\x07 \x9b é" in here("logs", session, "--state-dir", site.state_dir).out


def test_an_unknown_name_is_said_to_be_unknown(site, here):
    at = ("--state-dir", site.state_dir)
    for command in ("status", "logs", "cancel"):
        assert "no session nope" in here(command, "nope", *at, code=1).err
    assert "provision it first" in here("start", "nope", *at, code=1).err
    assert "nothing was stopped: no session nope" in here("stop", "nope", *at).err


def test_a_runner_never_imports_the_database_libraries(site, session):
    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", site.runner.errors))
    assert "trio" in imported
    assert not imported & {"sqlalchemy", "alembic", "sqlite3"}
