"""A real `serve` and `connect` with an agent, for tests that use HTTP or a browser."""

import importlib.util
import itertools
import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from ..cli.repos import make_repository
from ..processes import PATIENCE, open_processes, until

AGENT = Path(__file__).with_name("agent.py")


class Site:
    def __init__(self, processes, *connect_flags, db=None):
        self.processes, self.folder = processes, processes.folder
        config = self.folder / "config" / "compass-runner"
        config.mkdir(parents=True)
        command = json.dumps([sys.executable, str(AGENT)])
        (config / "agents.toml").write_text(f"[agents.coder]\nacp = {command}\n")
        self.server = processes.serve(*(("--db", db) if db else ()))
        self.url = self.server.url.replace("ws:", "http:")
        self.token = (processes.state_dir / "client.token").read_text().strip()
        self.runner = processes.connect(*connect_flags, env={"XDG_CONFIG_HOME": str(config.parent)})
        self.http = http_client(self.url, self.token)
        self._numbers = itertools.count()
        until(lambda: "enrolled" in self.runner.errors)

    def restart(self):
        self.server = self.processes.serve(listen=self.url.removeprefix("http://"))

    def repository(self):
        return make_repository(self.folder / f"repo-{next(self._numbers)}")

    def get(self, path, **query):
        return self.http.get(f"/v1/{path}", params=query).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(f"/v1/{path}", json=body).raise_for_status().json()

    def submit(self, markdown, repository=None, name="plan.md", **options):
        if repository:
            options["workspace"] = {"repository": str(repository), "branch": "compass/plan"}
        return self.post("plans", name=name, markdown=markdown, options=options)["plan_id"]

    def await_plan(self, plan, state="done"):
        until(lambda: self.get(f"plans/{plan}")["state"] != "running")
        assert self.get(f"plans/{plan}")["state"] == state, self.get(f"plans/{plan}/steps")

    def await_step(self, plan, step, **fields):
        def matches():
            found = self.get(f"plans/{plan}/steps/{step}")["step"]
            return fields.items() <= found.items() and found

        return until(matches)

    def new_token(self, *flags):
        return self.processes.run("token", "create", "--client", *flags).stdout.strip()


def http_client(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    # With no TLS there is nothing to verify, and loading the authorities takes a while.
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, verify=False)


@contextmanager
def open_site(folder, *connect_flags, db=None):
    with open_processes(folder) as processes:
        site = Site(processes, *connect_flags, db=db)
        with site.http:
            yield site
        assert "Traceback" not in site.server.errors, site.server.errors


def events_in(response):
    """Yield the server-sent events of a response, each as a dict of its fields."""
    fields = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if name:
            fields[name] = json.loads(value) if name == "data" else value
        elif fields:
            yield fields
            fields = {}


def require(what, found):
    """Skip on a user's machine, and fail in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


@contextmanager
def open_chromium():
    chromium = require("chromium", shutil.which("chromium"))
    require("playwright, of the extra web-test,", importlib.util.find_spec("playwright"))
    from playwright.sync_api import sync_playwright

    # No name resolves, so the browser's own background requests cannot leave this machine.
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=[offline]) as browser,
    ):
        yield browser
