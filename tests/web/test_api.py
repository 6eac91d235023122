"""The HTTP API, on a real server and runner."""

import io
import os
import re
import tarfile
from functools import partial
from pathlib import Path

import attrs
import pytest

from compass_runner import PlanInfo, StepInfo
from compass_runner.protocol import api
from compass_runner.server.endpoints import web_path
from compass_runner.store.changes import Changes
from compass_runner.web import pages
from compass_runner.web.api.table import OPERATIONS

from ..cli.repos import git, step
from .site import events_in, http_client

STREAM = {"Accept": "text/event-stream"}


def refusal(response):
    return response.status_code, *response.json()["error"].values()


def test_it_has_all_that_a_websocket_client_can_ask():
    offered = {each.request for each in OPERATIONS}
    assert set(api.CLIENTS_SERVER.requests.values()) - offered == {api.ListFeatures}


def test_the_manual_lists_every_route_with_its_fields():
    manual = (Path(__file__).parents[2] / "docs/http.md").read_text()
    listed = {}
    for routes, fields in re.findall(r"(?m)^\| (`[A-Z]+ /.*?) \|(.*?)\|", manual):
        for method, path in re.findall(r"`(\w+) (\S+)`", routes):
            listed[method, re.sub("[A-Z]+", "*", path)] = set(re.findall(r"`(\w+)`", fields))
    assert listed == {
        (o.method, re.sub("{.*?}", "*", o.path)): {*o.in_body_or_query} for o in OPERATIONS
    }


@pytest.mark.parametrize("prefix", ["", "/compass", "/api/v1", "/ui", "/ui/v1/x"])
def test_a_path_is_found_under_any_prefix(prefix):
    # A step may be named like one of the server's other paths.
    paths = ["/v1" + re.sub("{.*?}", "metrics", each.path) for each in OPERATIONS]
    paths += [re.sub("{.*?}", "metrics", each.path) for each in pages.routes(Changes())]
    for path in (
        *(each for each in paths if each != "/"),
        "/ui/",
        "/ui",
        "/ui/plans/p/steps/healthz",
        "/v1/nothing",
    ):
        assert web_path(prefix + path) == path
    for path in ("/v1/runner", "/v1/client", "/metrics", "/healthz"):
        assert web_path(prefix + path) is None


def test_a_plan_is_submitted_once_approved_and_followed(site):
    asked = {
        "name": "p",
        "markdown": step("a", "echo a", "1.") + step("b", "true", "2.", approve="start"),
    }
    first, again = (
        site.http.post("/v1/plans", json=asked, headers={"Idempotency-Key": "one"}) for _ in "12"
    )
    assert (first.status_code, again.json()) == (201, first.json())
    assert first.json().keys() == attrs.fields_dict(PlanInfo).keys()
    other = site.http.post(
        "/v1/plans", json=asked | {"name": "q"}, headers={"Idempotency-Key": "one"}
    )
    assert refusal(other)[:2] == (400, "INVALID_ARGUMENT")

    plan, seen = first.json()["plan_id"], []
    with site.http.stream("GET", f"/v1/plans/{plan}/events", headers=STREAM) as stream:
        for event in events_in(stream):
            seen.append(event)
            if event["data"]["kind"] == "step.needs_approval":
                break
    [waiting] = [it for it in site.get("approvals")["approvals"] if it["plan_id"] == plan]
    assert waiting["step"].keys() == attrs.fields_dict(StepInfo).keys()
    site.post(f"plans/{plan}/steps/b/approve")
    resuming = STREAM | {"Last-Event-ID": seen[-1]["id"]}
    with site.http.stream("GET", f"/v1/plans/{plan}/events", headers=resuming) as stream:
        *rest, end = events_in(stream)
    assert end == {"event": "end", "data": {}}
    assert [event["data"] for event in seen + rest] == site.get(f"plans/{plan}/events")["events"]
    assert rest[-1]["data"]["message"] == "done"
    assert refusal(site.http.post(f"/v1/plans/{plan}/steps/b/approve"))[0] == 409


def test_a_turn_runs_once_and_its_stream_has_only_its_entries(site):
    site.post("containers", container_name="box")
    session = site.post("sessions", container_name="box")["session_id"]
    for key in ("a/1", "a/1", "b"):
        body = {"text": "echo é >> log; cat log"}
        site.http.post(
            f"/v1/sessions/{session}/prompt", json=body, headers={"Idempotency-Key": key}
        )
    assert site.get(f"sessions/{session}/turns/a/1")["end"]["exit_code"] == 0
    path = f"/v1/sessions/{session}/transcript?turn_id=b"
    with site.http.stream("GET", path, headers=STREAM) as stream:
        entries = [event["data"].get("data") for event in events_in(stream)]
    assert [each and each["type"] for each in entries] == ["prompt", "output", "turn_end", None]
    assert entries[1]["text"] == "é\né\n"
    last = site.get(f"sessions/{session}")["entries"]
    with site.http.stream("GET", path, headers=STREAM | {"Last-Event-ID": str(last)}) as stream:
        assert list(events_in(stream)) == [{"event": "end", "data": {}}]
    assert site.get(f"sessions/{session}")["state"] == "READY"
    assert site.http.delete("/v1/containers/box?force=true").json() == {}


def test_pages_of_plans_and_sessions_have_each_once(site):
    for plan in [site.submit(step("a", "true")) for _ in range(3)]:
        site.await_plan(plan)
    for path, items, key, size in (
        ("plans", "plans", "plan_id", {"limit": 2}),
        ("sessions", "statuses", "session_id", {"recent": 2}),
    ):
        page = site.get(path, **size)
        found = page[items]
        while page["next"]:
            page = site.get(path, before=page["next"], **size)
            found = page[items] + found
        assert [each[key] for each in found] == [each[key] for each in site.get(path)[items]]


def test_continuing_runs_only_what_is_not_done_in_its_order(site, tmp_path):
    log, fixed = tmp_path / "log", tmp_path / "fixed"
    box = partial(step, marker="- [ ]")
    first = box("a", f"echo a >> {log}") + box("b", f"test -e {fixed} && echo b >> {log}")
    second = box("c", f"echo c >> {log}") + "- [x] Ticked\n" + box("d", f"echo c >> {log}")
    plan = site.submit(f"## One\n{first}\n## Two\n{second}")
    site.await_plan(plan, "failed")
    fixed.touch()
    site.post(f"plans/{plan}/continue")
    site.await_plan(plan)
    assert log.read_text().split() == ["a", "b", "c", "c"]


def test_a_plan_at_its_spend_cap_needs_a_higher_one_and_stays_in_sight(site):
    plan = site.submit("1. One\n2. Two", name="costly.md", agent="coder", spend_cap=0.2)
    site.await_plan(plan, "paused")
    waiting = site.submit("".join(step(f"s{n}", "true", approve="start") for n in range(25)))
    for _ in range(25):
        site.submit("- [x] Done already")
    assert "costly.md" in site.http.get("/ui/").text
    first = site.get("approvals")
    found = first["approvals"] + site.get("approvals", first=first["next"])["approvals"]
    assert [it["step"]["id"] for it in found if it["plan_id"] == waiting] == [
        f"s{n}" for n in range(25)
    ]
    site.post(f"plans/{waiting}/cancel")
    assert "higher spend cap" in refusal(site.http.post(f"/v1/plans/{plan}/continue"))[2]
    site.post(f"plans/{plan}/continue", spend_cap=9)
    site.await_plan(plan)


def test_a_diff_comes_from_the_runner_and_artifacts_as_a_tar_file(site, tmp_path):
    repository, big = site.repository(), tmp_path / "big"
    big.write_bytes(os.urandom(600_001))
    make = f"mkdir out; cp {big} 'out/é x'; ln -s ../shared.txt out/l; echo out > .gitignore"
    plan = site.submit(step("a", make, artifacts="out", approve="land"), f"file://{repository}")
    kept = site.await_step(plan, "a", waits_for="approval")["result"]["kept_branch"]
    before = site.get(f"plans/{plan}/steps/a/diff")
    assert (before["kept_branch"], site.get(f"plans/{plan}/diff")["lines"]) == (kept, [])
    site.post(f"plans/{plan}/steps/a/approve")
    site.await_plan(plan)
    assert site.get(f"plans/{plan}/diff") == before | {"kept_branch": None}
    assert before["lines"][-1] == {"kind": "added", "text": "out", "old": None, "new": 1, "cut": 0}
    assert git(repository, "show", "compass/plan:.gitignore") == "out\n"

    fetched = site.http.get(f"/v1/plans/{plan}/steps/a/artifacts").content
    with tarfile.open(fileobj=io.BytesIO(fetched)) as tar:
        assert sorted(tar.getnames()) == ["out", "out/l", "out/é x"]
        assert tar.extractfile("out/é x").read() == big.read_bytes()
        assert tar.getmember("out/l").linkname == "../shared.txt"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "plans", '{"name": "p", "markdown": "- a"}', 400, 'p:1: step "a" has no agent'),
        ("POST", "plans", '{"name": "p", "options": {"spendcap": 1}}', 400, "mean spend_cap?"),
        (
            "POST",
            "plans",
            '{"name": "p", "options": {"workspace": {"x": 1}}}',
            400,
            "workspace has",
        ),
        ("POST", "plans", '{"name": 5}', 400, "name: expected a string"),
        ("POST", "plans", "name=p", 400, "not JSON"),
        ("POST", "plans", "[]", 400, "a JSON object"),
        ("POST", "plans", "[" * 100_000, 400, "nested"),
        ("POST", "plans", b"\xff", 400, "UTF-8"),
        ("POST", "plans/p-0/cancel", "\ufeff{}\r\n", 404, "no plan p-0"),
        ("POST", "plans/p-0/cancel", '{"plan_id": "p-1"}', 400, "it takes nothing"),
        ("POST", "plans/p-0/steps/a/redo?dependents=true", "", 400, "the query has"),
        ("GET", "plans?limit=x", "", 400, "limit: expected an integer"),
        ("GET", "plans?mine=1", "", 400, "true or false"),
        ("GET", "plans/%00/steps", "", 400, "plan_id"),
        ("GET", "nothing", "", 404, "nothing at this address"),
        ("DELETE", "plans", "", 405, "POST"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(site, method, path, body, status, says):
    found, _, message = refusal(site.http.request(method, f"/v1/{path}", content=body))
    assert (found, says in message) == (status, True), message


def test_every_operation_needs_a_client_token(site):
    runners = (site.processes.state_dir / "runner.token").read_text().strip()
    for token in (None, runners):
        with http_client(site.url, token) as http:
            for each in OPERATIONS:
                response = http.request(each.method, "/v1" + re.sub("{.*?}", "x", each.path))
                assert refusal(response)[:2] == (401, "PERMISSION_DENIED"), each.path
            assert http.get("/v1/openapi.json").json()["openapi"] == "3.1.0"


@pytest.mark.slow
def test_a_run_imports_none_of_it(processes):
    ran = processes.run(
        "run", "--agent", "shell", "-p", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = set(re.findall(r"(?m)\| +([\w.]+)$", ran.stderr))
    assert "compass_runner.hosting" in imported
    assert not imported & {"compass_runner.web", "starlette", "hypercorn", "jinja2"}
