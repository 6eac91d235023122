"""Takes a screenshot of every view, wide and narrow, light and dark.

    python -m tests.web.screenshots FOLDER

The README's is `plan-wide-light.png`.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx

from ..cli.repos import git
from ..cli.support import wait_for
from ..processes import until
from .site import open_chromium, open_site

BEFORE = '''\
"""Reads the settings."""

import configparser


def load(path):
    parser = configparser.ConfigParser()
    parser.read(path)
    return dict(parser["app"])
'''
AFTER = '''\
"""Reads the settings."""

import tomllib

DEFAULTS = {"port": 8080, "debug": False}


def load(path):
    # A missing file is not an error.
    if not path.exists():
        return DEFAULTS
    return DEFAULTS | tomllib.loads(path.read_text())
'''
PLAN = """\
- List every setting that is read
  id: survey
  $ sleep 1; grep -c parser settings.py | tee survey.txt
  check: `test -s survey.txt`
- Read the settings from TOML
  id: migrate
  after: survey
  $ cat settings.py | wc -l
  $ cp {folder}/after.py settings.py; echo 'port = 8080' > app.toml
  check: `python3 -m py_compile settings.py && echo 'settings.py compiles'`
  approve: land
- Describe the new format in the manual
  id: manual
  after: survey
  $ sleep 2; echo 'Settings are in app.toml.' > MANUAL.md
  check: `grep -q toml MANUAL.md`
- Convert the example files
  id: examples
  after: survey
  $ {forever}
- Run the whole test suite
  id: tests
  after: migrate, examples
  run: `true`
- Tag the release
  id: release
  after: tests, manual
  run: `true`
  approve: start
"""
SIZES = {"wide": {"width": 1200, "height": 760}, "narrow": {"width": 390, "height": 800}}


def prepare(site):
    """Return the path of each view, once it has something to show."""
    forever, repository = wait_for(site.folder / "never"), site.repository()
    (repository / "settings.py").write_text(BEFORE)
    (site.folder / "after.py").write_text(AFTER)
    git(repository, "add", ".")
    git(repository, "commit", "-m", "Read the settings")
    chain = "".join(f"{n}. run: `echo {n}; test {n} != 5`\n" for n in range(1, 8))
    failed = site.submit(chain, name="nightly.md")
    text = PLAN.format(folder=site.folder, forever=forever)
    plan = site.submit(text, repository, "toml-settings.md", agent="coder")
    session = site.await_step(plan, "migrate", waits_for="approval")["session_id"]
    site.await_step(plan, "manual", state="done")
    step = f"plans/{plan}/steps/migrate"
    return {
        "plans": "",
        "plan": f"plans/{plan}",
        "failed": f"plans/{failed}",
        **{tab: f"plans/{plan}/{tab}" for tab in ("timeline", "changes", "events")},
        "step": step,
        "review": f"{step}/changes",
        "session": f"sessions/{session}",
        **{name: name for name in ("sessions", "runners", "new")},
        "runner": "runners/local",
        "error": "plans/p-0",
    }


def keep_the_runner_busy(site):
    for name in ("slow-api", "slow-web", "slow-db"):
        with suppress(httpx.ReadTimeout):
            site.http.post("/v1/containers", json={"container_name": name}, timeout=0.3)
    with suppress(httpx.ReadTimeout):
        site.http.delete("/v1/containers/slow-web", timeout=1)
    until(lambda: "waiting for a slot" in site.http.get("/ui/runners/local").text)


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    hang = "case $COMPASS_CONTAINER in slow*) sleep 600; esac"
    with (
        tempfile.TemporaryDirectory() as folder,
        open_site(Path(folder), "--setup", hang, "--max-provisions", "2") as site,
        open_chromium() as browser,
    ):
        views = prepare(site)
        keep_the_runner_busy(site)
        for size, scheme in (("wide", "light"), ("wide", "dark"), ("narrow", "light")):
            page = browser.new_page(viewport=SIZES[size], color_scheme=scheme)
            page.goto(f"{site.url}/ui/")
            page.screenshot(path=out / f"sign-in-{size}-{scheme}.png")
            page.get_by_label("Client token").fill(site.token)
            page.keyboard.press("Enter")
            page.get_by_text("Sign out").wait_for()
            for name, path in views.items():
                page.goto(f"{site.url}/ui/{path}")
                if name == "new":
                    page.get_by_label("Markdown").fill(PLAN)
                    page.get_by_label("Agent").fill("coder")
                    page.get_by_role("button", name="Preview").click()
                    page.get_by_text("Read as").wait_for()
                elif name == "review":
                    page.get_by_label("Comment on line 11").last.click()
                    page.keyboard.type("Return a copy, or a caller could change the defaults.")
                page.screenshot(path=out / f"{name}-{size}-{scheme}.png", full_page=True)
        (site.folder / "never").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
