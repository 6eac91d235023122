import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENROLLED = {"enroll": {"reattached": False, "features": []}}
DENIED = {"error": {"code": "PERMISSION_DENIED", "message": "who are you"}}


def answer(link, reply):
    call = json.loads(link.recv(20))
    link.send(json.dumps({"call_id": call["call_id"], **reply}))
    return call["enroll"]


def documented():
    """Return the code on the manual's page, by the name of the file that it is said to be."""
    page = (ROOT / "docs/testing.md").read_text()
    found = re.findall(r"\(\.\./examples/testing/(\w+\.py)\):\n\n```python\n(.*?)```", page, re.S)
    assert len(found) == page.count("```python"), "an example on the page names no file"
    return dict(found)


def run_pytest(project, *plugins):
    """Run pytest with no configuration and only ours and these plugins, and return its output."""
    options = [f"-p{name}" for name in ("compass_runner.pytest_plugin", *plugins)]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-Werror", "--strict-markers", *options],
        cwd=project,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    return done.stdout + done.stderr
