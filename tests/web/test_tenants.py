"""Every route answers another tenant's id as it does an unknown one."""

import re

import pytest

from compass_runner.store.changes import Changes
from compass_runner.web import pages
from compass_runner.web.api.table import OPERATIONS

from ..cli.repos import step
from .site import http_client

UNKNOWN = {
    "plan_id": "p-0000000000",
    "session_id": "s-0000000000000000",
    "runner_id": "nobody",
    "container_name": "nowhere",
    "name": "NOTHING",
    "turn_id": "never",
    "step": "none",
}
BODIES = {
    "answer": {"text": "yes"},
    "revise": {"text": "again"},
    "prompt": {"text": "true"},
    "steer": {"text": "stop"},
}
# These name something in their query or their body, and not in their path.
OTHERS = [
    ("GET", "/v1/plans?before={plan_id}", None),
    ("GET", "/v1/sessions?before={session_id}", None),
    ("GET", "/ui/?before={plan_id}", None),
    ("GET", "/ui/sessions?before={session_id}", None),
    ("POST", "/v1/continuations", {"plan_id": "{plan_id}"}),
    ("POST", "/v1/sessions", {"container_name": "{container_name}"}),
    (
        "POST",
        "/v1/plans",
        {"name": "p", "markdown": "- run: true", "continued": True, "plan_id": "{plan_id}"},
    ),
]


def requests():
    routes = [(each.method, f"/v1{each.path}") for each in OPERATIONS]
    routes += [(max(each.methods - {"HEAD"}), each.path) for each in pages.routes(Changes())]
    for method, path in routes:
        if "{" in path and "static" not in path:
            body = {"value": "theirs"} if method == "PUT" else BODIES.get(path.rpartition("/")[2])
            yield method, path.replace(":path", ""), body
    yield from OTHERS


@pytest.fixture(scope="module")
def owned(site):
    markdown = step("wait", "echo > f", approve="land", artifacts="f")
    plan = site.submit(markdown, site.repository(), name="private-name")
    site.await_step(plan, "wait", waits_for="approval")
    site.post("containers", container_name="owned")
    session = site.post("sessions", container_name="owned")["session_id"]
    turn = site.post(f"sessions/{session}/prompt", text="true")["turn_id"]
    site.get(f"sessions/{session}/turns/{turn}")
    site.http.put("/v1/secrets/OWNED", json={"value": "hush-hush"}).raise_for_status()
    yield dict(zip(UNKNOWN, (plan, session, "local", "owned", "OWNED", turn, "wait"), strict=True))
    site.http.delete("/v1/secrets/OWNED")
    site.http.delete("/v1/containers/owned")
    site.post(f"plans/{plan}/cancel")
    site.await_plan(plan, "cancelled")


def test_another_tenants_ids_are_unknown_and_its_things_are_untouched(site, owned):
    def state():
        paths = ("plans/{plan_id}/events", "sessions/{session_id}/transcript", "secrets", "runners")
        return [site.get(path.format(**owned)) for path in paths]

    def answer(http, method, path, body, accept, ids):
        body = body and {k: v.format(**ids) if isinstance(v, str) else v for k, v in body.items()}
        headers = {"X-Compass": "1"} if method != "GET" else {"Accept": accept}
        response = http.request(method, path.format(**ids), json=body, headers=headers)
        text = re.sub(r'"version": \d+', "", response.text)
        for name in re.findall(r"{(\w+)}", path + str(OTHERS) * (method == "POST")):
            text = text.replace(ids[name], name)
        return response.status_code, text

    before = state()
    with http_client(site.url, site.new_token("--tenant", "other")) as http:
        for path in ("/v1/plans", "/v1/sessions", "/v1/runners", "/v1/approvals", "/v1/secrets"):
            assert not any(http.get(path).json().values()), path
        for path in ("/ui/", "/ui/sessions", "/ui/runners"):
            assert not re.search("private-name|owned|runners/local", http.get(path).text)
        for method, path, body in requests():
            for accept in ("*/*", "text/event-stream") if method == "GET" else ("*/*",):
                theirs, unknown = (
                    answer(http, method, path, body, accept, i) for i in (owned, UNKNOWN)
                )
                assert theirs == unknown, (method, path)
                # Stopping or removing what does not exist succeeds, and a secret is made anew.
                succeeds = re.search(r"/stop$|^/v1/containers|^/v1/secrets", path)
                assert succeeds or theirs[0] == 404, (method, path, theirs)
    assert state() == before


def test_a_stream_is_not_shared_between_tenants(site, owned):
    headers = {"Accept": "text/event-stream"}
    with (
        http_client(site.url, site.new_token("--tenant", "other")) as http,
        site.http.stream("GET", "/ui/", headers=headers) as ours,
        http.stream("GET", "/ui/", headers=headers) as theirs,
    ):
        assert ["private-name" in next(s.iter_lines()) for s in (ours, theirs)] == [True, False]
