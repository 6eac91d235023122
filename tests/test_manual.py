"""The manual's snippets, taken from its pages and run as a reader would run them.

Installing is left to tests/cli/test_install.py, and a server takes any free port.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from .deploy.support import program
from .processes import PATIENCE, open_processes, until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
INSTALL = "python3 -m venv .venv && .venv/bin/pip install -q . && "


def section(page, heading):
    """The text between a heading and the next of the second level."""
    _, found, rest = (ROOT / page).read_text().partition(f"# {heading}\n")
    assert found, f"{page} has no heading {heading!r}"
    # A plan in a code block has headings too.
    return re.match(r"(?:^```.*?^```|(?!^## ).)*", rest, re.M | re.S)[0]


def blocks(text, language="sh"):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
    return [code for kind, code in fenced if kind == language]


def swap(text, old, new):
    assert text.count(old) == 1, text
    return text.replace(old, new)


class Terminal:
    """A new user's shell. Its variables and its folder last from one paste to the next."""

    def __init__(self, folder, state_dir):
        home, self.cwd = folder / "home", folder / "cwd"
        home.mkdir()
        self.cwd.mkdir()
        self._env = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HOME": str(home),
            "TMPDIR": str(home),
            "COMPASS_STATE_DIR": str(state_dir),
            "GIT_CEILING_DIRECTORIES": str(folder),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        (home / "variables").touch()

    def paste(self, script, code=0):
        """Run it up to the first command that fails, and return its stdout."""
        recall = '. ~/variables; cd "$PWD"; trap "export -p > ~/variables" EXIT'
        done = subprocess.run(
            ["sh", "-aec", f"{recall}\n{script}"],
            cwd=self.cwd,
            env=self._env,
            input="",
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout


@pytest.fixture
def terminal(tmp_path):
    return Terminal(tmp_path, tmp_path / "state")


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """One `serve`, as `server`, and one `connect`, shared because they are slow to start."""
    with open_processes(tmp_path_factory.mktemp("services")) as processes:
        processes.server = processes.serve()
        runner = processes.connect(env={"XDG_CONFIG_HOME": str(processes.folder)})
        until(lambda: "enrolled" in runner.errors)
        yield processes


@pytest.fixture
def served(tmp_path, services):
    """A terminal on the machine where those two run."""
    return Terminal(tmp_path, services.state_dir)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the plan reads this project's history")
def test_the_readmes_first_commands_land_a_review(terminal):
    first_screen = section("README.md", "compass-runner")
    first, _ = blocks(first_screen)
    terminal.paste(f"git clone -q {shlex.quote(str(ROOT))} .")
    summary = terminal.paste(swap(first, INSTALL, f"mkdir .venv; ln -s '{BIN}' .venv/bin; "))
    assert "done  4: sizes, functions, churn, review" in summary

    shown = terminal.paste(re.search("`(git show .*?)`", first_screen)[1])
    assert re.findall("^## (.*)", shown, re.M) == ["Size", "Longest functions", "Most changed"]
    assert terminal.paste("git status --porcelain") == ""


def test_the_tutorials_plan_fails_once_and_is_fixed(terminal):
    commands, plan, fix = (
        section("docs/tutorial.md", heading)
        for heading in ("Run two commands", "Run a plan", "Fix it and continue")
    )
    shown = terminal.paste(*blocks(commands))
    assert sorted(shown.splitlines()) == blocks(commands, "")[0].splitlines()

    summary = terminal.paste(*blocks(plan), code=1)
    assert "write-the-report failed: its check failed" in summary
    kept = re.search(r"compass-kept/[^:]+", summary)[0]
    assert terminal.paste(f"git show {kept}:report.txt") == "apple\nfig\npear\n"
    assert terminal.paste("git rev-list --count HEAD..compass/plan") == "2\n"
    assert terminal.paste("git status --porcelain") == "?? plan.md\n"

    assert terminal.paste(*blocks(fix)).endswith(*blocks(fix, ""))
    assert terminal.paste("git rev-list --count HEAD") == "4\n"


def test_the_tutorials_session_outlives_its_server(served, services, tmp_path):
    text = section("docs/tutorial.md", "Drive a session by hand")
    assert re.findall(r"\| `compass-runner (.*)` \|", text) == ["serve", "connect"]
    before, after = blocks(text)
    gate = tmp_path / "gate"
    os.mkfifo(gate)

    assert served.paste(swap(before, "sleep 10", f'cat "{gate}"')).startswith("hello\n")
    with gate.open("w"):  # The turn runs from this opening to the closing.
        assert services.server.end() == 0
    services.server = services.serve(listen=services.server.url.removeprefix("ws://"))

    lines = served.paste(after).splitlines()
    assert [line for line in lines if not line.startswith(("[", ">"))] == [
        "hello",  # From `prompt`. The rest is the log.
        "hello",
        "still here",
        "hello",
    ]
    assert lines.count("[done]") == 3


def test_a_session_gets_its_config_secret_and_variables_and_is_pruned(served, services):
    def snippet(heading):
        [script] = blocks(section("docs/sessions.md", heading))
        return script

    served.paste(
        "mkdir agent-config; echo 'Be brief.' > agent-config/rules; echo sesame-1234 > key.txt\n"
        "printf 'CI=0\\nCOLOUR=blue\\n' > .env; export EDITOR=ed"
    )
    assert served.paste(snippet("Config bundles")) == "1\n"
    served.paste(snippet("Secrets"))
    session = served.paste(snippet("Environment")).strip()

    look = (
        'cat "$COMPASS_CONFIG_DIR/rules"; wc -c < "$COMPASS_SECRETS_DIR/API_KEY"; '
        'echo "$API_KEY $COLOUR $CI $EDITOR"'
    )
    shown = served.paste(f"compass-runner prompt {session} '{look}'")
    assert shown == "Be brief.\n11\n*** blue 1 ed\n"

    services.ask(lambda client: client.remove("web"))
    served.paste(swap(snippet("Archive and prune"), "30d", "0s"))
    assert services.ask(lambda client: client.status()) == []


def test_the_python_example_says_hello(served):
    [example] = blocks(section("docs/python.md", "Python reference"), "python")
    (served.cwd / "example.py").write_text(example)
    assert served.paste(f"{shlex.quote(sys.executable)} example.py") == "hello\n"


def test_the_curl_examples_run_a_plan_and_a_session(served, services):
    program("curl"), program("jq")
    script = "".join(blocks((ROOT / "docs/http.md").read_text()))
    script = swap(script, "127.0.0.1:7433", services.server.url.removeprefix("ws://"))
    script = swap(script, "~/.local/state/compass-runner", shlex.quote(str(services.state_dir)))
    plan, _, session = served.paste(script).partition("event: end\ndata: {}\n\n")
    assert re.findall(r'"kind": "(step.approved|step.done)"', plan) == [
        *("step.done", "step.approved", "step.done")
    ]
    assert session.splitlines() == [
        *(
            "done",
            '{"container_name": "box", "setup_output": null}',
            '{"turn_id": "greet-1"}',
            "0",
            "hello",
            "{}",
        )
    ]
    assert (served.cwd / "out/greeting").read_text() == "hello\n"
