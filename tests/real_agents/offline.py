"""`compass-runner` and a real agent, in a network namespace that holds only the mock model.

They get a cleared environment, a scratch HOME and a made-up key, so no test can reach an account.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ..cli.repos import BARE_GIT
from ..processes import PATIENCE, PROGRAM, Processes, until
from . import model

PROGRAMS = {
    "opencode": "opencode",
    "gemini": "gemini",
    "claude": "claude-agent-acp",
    "codex": "codex-acp",
}
KEY_NAMES = {
    "opencode": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
    "claude": "ANTHROPIC_API_KEY",
    "codex": "OPENAI_API_KEY",
}
UNSHARE = ("unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh")
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def require(agent):
    """CI names the agents that it has installed, and the absence of one of those is a failure."""
    installed = os.environ.get("INSTALLED_AGENTS", "").split()
    if installed and agent not in installed:
        pytest.skip(f"{agent} is not among INSTALLED_AGENTS, which are {', '.join(installed)}")
    give_up = pytest.fail if installed else pytest.skip
    for program in (PROGRAMS[agent], "unshare", "nsenter", "ip"):
        if not shutil.which(program, path=PATH):
            give_up(f"{program} is not on PATH")
    tried = subprocess.run([*UNSHARE, "true"], env={"PATH": PATH}, capture_output=True, text=True)
    if tried.returncode:
        give_up(f"cannot make a network namespace: {tried.stderr.strip()}")


def settings(agent, url):
    """What points an agent at the mock: variables that its definition hands on, and others."""
    if agent == "claude":
        return {"ANTHROPIC_BASE_URL": url}, {}
    if agent == "gemini":
        return {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_MODEL": "gemini-2.5-pro"}, {}
    if agent == "codex":
        # Its resolver waits 5 s even with no network. As a proxy, the mock refuses at once.
        return {"OPENAI_BASE_URL": f"{url}/v1"}, {"HTTPS_PROXY": url}
    # It reports the cost only of a model that has a limit.
    priced = {"cost": {"input": 1, "output": 5}, "limit": {"context": 200_000, "output": 8000}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:OPENAI_API_KEY}"},
        "models": {"mock": priced, "chosen": {}},
    }
    config = {"provider": {"mock": provider}, "model": "mock/mock", "enabled_providers": ["mock"]}
    no_downloads = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_registry": url}
    return {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, no_downloads


def hold_reader(fifo):
    """Wait until a command reads this named pipe, and return the file whose closing ends it."""

    def open_if_read():
        with suppress(OSError):
            return open(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "w")

    return until(open_if_read, 2 * PATIENCE)


class Offline(Processes):
    """`key` is the API key in the runner's own environment, or None for no key.

    `variables` are the others there, which point the agent at the mock's `url`.
    """

    def __init__(self, folder, agent, url, program):
        super().__init__(folder, program)
        (folder / "home").mkdir()
        self.agent = agent
        self.url = url
        self.key = model.KEY
        self.variables, env = settings(agent, url)
        self.choice = ("--agent", agent, *(f"--env={name}={value}" for name, value in env.items()))

    def _environment(self, extra):
        return {
            "PATH": PATH,
            "HOME": str(self.folder / "home"),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "COMPASS_STATE_DIR": str(self.state_dir),
            "GIT_CEILING_DIRECTORIES": str(self.folder),
            **BARE_GIT,
            **self.variables,
            **({KEY_NAMES[self.agent]: self.key} if self.key else {}),
            **(extra or {}),
        }

    def refuse(self, status, **fields):
        """Make the model answer with an HTTP error. The arguments are those of `model.Refusal`."""
        (draft := self.folder / "refusal.new").write_text(json.dumps({"status": status, **fields}))
        draft.replace(self.folder / "refusal.json")

    def stop_refusing(self):
        (self.folder / "refusal.json").unlink()

    def react(self, reactions):
        """Give the model orders for when it is told certain phrases. Call it before any request."""
        (self.folder / "reactions.json").write_text(json.dumps(reactions))

    def log(self, order=""):
        """The model's record of each request about such an order, side requests left out."""
        *lines, _unfinished = (self.folder / "requests.jsonl").read_text().split("\n")
        return [each for each in map(json.loads, lines) if each["order"] and order in each["order"]]

    def answered(self, order=""):
        """How many requests the model answered, and so would have charged for."""
        return sum(each["status"] == 200 for each in self.log(order))

    def requests(self, order):
        """The bodies in which the agent gave the model this order."""
        return [each["body"] for each in self.log(order)]

    def models(self, order):
        """The models that the agent gave this order to. Google has the name in the path."""
        return {
            json.loads(each["body"]).get("model") or re.search(r"models/(.*):", each["path"])[1]
            for each in self.log(order)
        }

    def transcript(self, session):
        return [
            json.loads(line) for line in self.run("logs", session, "--json").stdout.splitlines()
        ]


@contextmanager
def open_offline(folder, agent):
    require(agent)
    argv = [*UNSHARE, sys.executable, model.__file__, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env={"PATH": PATH}, **pipes) as mock:
        url = mock.stdout.readline().strip()
        assert url, f"the mock model exited with {mock.wait(PATIENCE)}"
        enter = ("nsenter", f"--target={mock.pid}", "--user", "--net", "--preserve-credentials")
        # Before any agent runs, check that what `Offline` starts is in the mock's namespace.
        probe = Offline(folder / "probe", agent, url, (*enter, "readlink", "/proc/self/ns/net"))
        inside = probe.run().stdout.strip()
        assert inside == os.readlink(f"/proc/{mock.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        offline = Offline(folder, agent, url, (*enter, *PROGRAM))
        try:
            yield offline
        finally:
            offline.close()
