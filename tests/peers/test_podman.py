"""The gateway inside a Podman container that has no network."""

import json
import shlex

import pytest

from ..cli.repos import git, make_repository, write_plan
from ..podman import containers_of, podman_image
from ..processes import processes

__all__ = ["podman_image", "processes"]
pytestmark = pytest.mark.slow


def call(tool, **arguments):
    """As `script.call`, for BusyBox, whose wget would not obey NO_PROXY."""
    request = {"id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    return (
        f"wget -Y off -qO- --post-data {shlex.quote(json.dumps(request))}"
        ' --header "Authorization: Bearer $COMPASS_GATEWAY_TOKEN" "$COMPASS_GATEWAY_URL"'
    )


def test_a_confined_step_takes_its_peers_patch_and_reports_its_refusal(processes, podman_image):
    repo = make_repository(processes.cwd)
    task = "echo second >> shared.txt; wget http://elsewhere.test || true"
    lines = [call("spawn_peer", name="a", prompt=task), call("wait_peer", name="a")]
    (repo / "lead.sh").write_text("\n".join([*lines, "patch -p1 -i /compass/a-*.patch"]))
    git(repo, "add", ".")
    git(repo, "commit", "-m", "Add the script")
    plan = write_plan(repo, "- Lead\n  run: `sh -e lead.sh`\n")
    flags = "--engine", "podman", "--image", podman_image, "--allow-host", "a.test"
    ran = processes.run("run", plan, "--max-peers", "1", *flags)
    assert git(repo, "show", "compass/plan:shared.txt") == "first\nsecond\n"
    for text in (ran.stdout, processes.run("plan", "report").stdout):
        assert "(needs --allow-host elsewhere.test) (the peer a)" in text
    assert containers_of(podman_image) == []
