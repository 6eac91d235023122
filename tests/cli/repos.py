"""Plans and git repositories for tests of `run`."""

import json
import os
import subprocess

from ..processes import until

# No identity and no settings but the repository's own.
BARE_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(folder, *args):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return subprocess.run(
        ["git", *identity, *args],
        cwd=folder,
        env=ours | BARE_GIT,
        check=True,
        capture_output=True,
        text=True,
    ).stdout


def make_repository(folder):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "--initial-branch", "main")
    (folder / "shared.txt").write_text("first\n")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Begin")
    return folder


def step(id, run, marker="-", **fields):
    lines = [f"{name}: `{value}`" for name, value in {"id": id, "run": run, **fields}.items()]
    indent = " " * (len(marker) + 1)
    return f"{marker} Step {id}\n" + "".join(f"{indent}{line}\n" for line in lines)


def write_plan(folder, *parts, name="plan.md"):
    (folder / name).write_text("".join(parts), encoding="utf-8")
    return name


def states(printed):
    return {each["id"]: each["state"] for each in json.loads(printed)["steps"]}


def await_text(path):
    return until(lambda: path.exists() and path.read_text().strip())
