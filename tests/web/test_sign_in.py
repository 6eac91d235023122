"""Cookies, links, and the `ui` command."""

import os
import pty
import re
import time
from contextlib import closing, suppress

import httpx
import pytest

from compass_runner.server.sign_in import CODE_SECONDS, COOKIE_SECONDS, SignIns
from compass_runner.store import tokens

from ..cli.repos import make_repository, step, write_plan
from ..processes import PATIENCE, until
from ..store.support import database, store  # noqa: F401
from .site import http_client

OURS = {"X-Compass": "1"}


def sign_in(http, under="", **form):
    return http.post(f"{under}/ui/sign-in", json=form, headers=OURS)


def open_link(link):
    """Return a client that has signed in as a browser would."""
    url, code = link.strip().split("/ui/#code=")
    http = http_client(url)
    sign_in(http, code=code).raise_for_status()
    return http


def test_a_cookie_is_private_and_opens_only_the_pages_under_its_prefix(site):
    with http_client(site.url) as http:
        assert http.get("/pre/ui/sessions").status_code == 401
        runners = (site.processes.state_dir / "runner.token").read_text()
        for wrong in ({}, {"token": runners}, {"token": "x"}, {"code": site.token}):
            assert sign_in(http, **wrong).status_code == 403
        header = sign_in(http, "/pre", token=f" {site.token}\r\n").headers["Set-Cookie"]
        assert re.fullmatch(r"compass-\d+=\w{48}; HttpOnly; Max-Age=604800; SameSite=lax", header)
        assert [http.get(f"{under}/ui/").status_code for under in ("/pre", "")] == [200, 401]
        cookie = {"Cookie": header.partition(";")[0]}
        assert http.get("/v1/plans", headers=cookie).status_code == 401
        http.post("/pre/ui/sign-out", headers=OURS).raise_for_status()
        assert http.get("/ui/", headers=cookie).status_code == 401
        secure = OURS | {"Origin": "https://example.com"}
        answer = http.post("/ui/sign-in", json={"token": site.token}, headers=secure)
        assert "Secure" in answer.headers["Set-Cookie"]


def test_no_change_is_taken_without_the_pages_header(site):
    plan = site.submit(step("a", "true", approve="start"))
    with http_client(site.url) as http:
        assert http.post("/ui/sign-in", json={"token": site.token}).status_code == 403
        sign_in(http, token=site.token)
        approve = f"/ui/plans/{plan}/steps/a/approve"
        assert http.post(approve).status_code == 403
        preflight = http.options(approve, headers={"Access-Control-Request-Method": "POST"})
        assert not any(name.startswith("access-control") for name in preflight.headers)
        assert site.get(f"plans/{plan}/steps/a")["step"]["waits_for"] == "approval"
        assert http.post(approve, headers=OURS).status_code == 200
    site.await_plan(plan)


def test_a_link_works_once(site):
    link = site.processes.run("ui").stdout
    open_link(link).close()
    with http_client(site.url) as http:
        assert "has been used" in sign_in(http, code=link.strip().partition("=")[2]).text


async def test_codes_and_cookies_expire_and_die_with_their_token(store, monkeypatch):  # noqa: F811
    await store.write(tokens.create, "client.1", tokens.Identity("team", "ann"))
    who, sign_ins, now = await store.read(tokens.identify, "client.1"), SignIns(store), time.time()
    used, late, revoked = [(await sign_ins.new_code(who)).code for _ in range(3)]
    assert await sign_ins.identify(used) is None
    cookie = await sign_ins.with_code(used)
    assert (await sign_ins.identify(cookie), await sign_ins.with_code(cookie)) == (who, None)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now + CODE_SECONDS + 60)
        assert (await sign_ins.with_code(late), await sign_ins.identify(cookie)) == (None, who)
        patch.setattr(time, "time", lambda: now + COOKIE_SECONDS + 60)
        assert await sign_ins.identify(cookie) is None
    await store.write(tokens.revoke, who.token_id)
    assert (await sign_ins.with_code(revoked), await sign_ins.identify(cookie)) == (None, None)


@pytest.mark.slow
def test_ui_serves_a_state_folder_and_records_a_decision(processes):
    assert "nothing has run" in processes.run("ui", code=1).stderr
    write_plan(make_repository(processes.cwd), step("a", "echo more >> shared.txt"))
    processes.run("run", "plan.md")
    ui = processes.spawn("ui")
    with closing(open_link(ui.line())) as http:
        [plan] = set(re.findall(r"plans/(p-\w+)", http.get("/ui/").text))
        assert "more" in http.get(f"/ui/plans/{plan}/steps/a/changes").text
        redone = http.post(f"/ui/plans/{plan}/steps/a/redo", headers=OURS).json()
        assert redone == {"steps": ["a"], "running": False, "warnings": []}
        assert f"run --continue --plan {plan} plan.md" in http.get(f"/ui/plans/{plan}").text
        for path in ("plans", f"plans/{plan}/continue"):
            form = {"markdown": "- run: true"} if path == "plans" else {}
            refused = http.post(f"/ui/{path}", json=form, headers=OURS)
            assert (refused.status_code, "serve" in refused.text) == (409, True)
        with closing(open_link(processes.run("ui", "--no-browser").stdout.strip())) as second:
            assert (second.base_url, plan in second.get("/ui/").text) == (http.base_url, True)
    assert ui.end() == 0
    processes.run("run", "--continue", "plan.md")
    assert processes.run("plan", "diff").stdout.count("+more") == 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["done", "killed"])
def test_at_a_terminal_ui_takes_over_the_page_of_a_run(processes, ending):
    write_plan(processes.cwd, step("a", "true", approve="start"))
    run = processes.spawn("run", "plan.md")
    until(lambda: "approve" in run.errors)
    ours, theirs = pty.openpty()
    with open(ours) as terminal:
        ui = processes.spawn("ui", "--no-browser", stdout=theirs)
        os.close(theirs)
        with closing(open_link(terminal.readline())) as http:
            [plan] = set(re.findall(r"plans/(p-\w+)", http.get("/ui/").text))
            assert "No lock is held" in http.get("/ui/runners/run-1").text
            if ending == "done":
                http.post(f"/ui/plans/{plan}/steps/a/approve", headers=OURS).raise_for_status()
            else:
                run.kill()
            run.wait(PATIENCE)

            def shows_the_end():
                with suppress(httpx.TransportError):
                    shown = http.get(f"/ui/plans/{plan}").text
                    return ("1 of 1 done" if ending == "done" else "Its process ended") in shown

            until(shows_the_end)
        assert ui.end() == 0
