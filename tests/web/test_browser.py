"""The page in real Chromium, on a real server and runner."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from shlex import quote

import pytest

from compass_runner.store import tokens

from ..cli.repos import git, step
from ..cli.support import wait_for
from ..deploy.test_examples import nginx
from ..processes import until
from .site import open_chromium, open_site

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1) class=injected>\"'><b class=injected>{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A new profile. A script's error, a dialog or anything that is blocked fails the test."""
    problems = []
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said))
        yield page
    assert not problems


def sign_in(page, url, token, path=""):
    page.goto(f"{url}/ui/{path}")
    page.get_by_label("Client token").fill(token)
    page.keyboard.press("Enter")
    page.get_by_text("Sign out").wait_for()


def click(page, name):
    page.get_by_text(name, exact=True).first.click()


def await_state(page, state):
    page.locator("h1 .badge", has_text=state).wait_for()


def test_a_link_signs_in_and_a_plan_is_previewed_watched_and_approved(site, page, tmp_path):
    page.goto(site.processes.run("ui").stdout.strip())
    click(page, "New plan")
    assert page.evaluate("document.cookie") == ""
    page.get_by_label("Markdown").fill("- Think")
    click(page, "Preview")
    page.get_by_text('step "think" has no agent').wait_for()
    markdown = step("slow", wait_for(tmp_path / "go"), "1.") + step(
        "last", "true", "2.", approve="start"
    )
    page.get_by_label("Markdown").fill(markdown)
    assert page.get_by_text("Run the plan").is_disabled()
    click(page, "Preview")
    page.get_by_text("Read as compass: 2 steps in 2 waves").wait_for()
    click(page, "Run the plan")

    page.locator("#node-slow [data-state=running]").wait_for()
    page.evaluate("window.notReloaded = true")
    (tmp_path / "go").touch()
    click(page, "Approve")
    await_state(page, "done")
    assert page.locator(".node [data-state=done]").count() == 2
    assert page.evaluate("window.notReloaded")
    click(page, "Sign out")
    page.get_by_label("Client token").wait_for()


def test_comments_on_a_diff_become_one_revision_from_the_keyboard(site, page):
    repository = site.repository()
    markdown = "- Count\n  $ seq 600 > numbers; echo 'x = 1' > a.py\n  approve: land"
    plan = site.submit(markdown, repository, agent="coder")
    sign_in(page, site.url, site.token, f"plans/{plan}/steps/count/changes")
    page.locator(".diff .number").wait_for()  # The diff appears by itself, in colour.
    page.locator("[data-path=numbers] button").first.focus()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.keyboard.type("Spell it.\n$ sed -i s/^3$/three/ numbers")
    click(page, "Next")
    page.get_by_text("numbers:3").wait_for()  # It is listed, though its line is not on this page.
    page.get_by_label("Comment on line 600").click()
    page.keyboard.type("Stop earlier.\n$ sed -i /^600$/d numbers")
    click(page, "First")
    page.get_by_label("A remark on the whole change").fill("Thank you.")
    page.get_by_text("Send 3 comments").wait_for()
    page.locator("tr.remark textarea").first.press("Control+Enter")

    page.locator(".diff .added", has_text="three").wait_for()
    assert page.locator("tr.remark").count() == 0
    click(page, "Approve")
    await_state(page, "done")
    lines = git(repository, "show", "compass/plan:numbers").split()
    assert (lines[2], lines[-1]) == ("three", "599")
    events = site.get(f"plans/{plan}/events")["events"]
    [feedback] = [each["message"] for each in events if each["kind"] == "step.revised"]
    assert "numbers:3\n> 3\nSpell it." in feedback
    assert "numbers:600\n> 600\nStop earlier." in feedback
    assert feedback.endswith("\n\nThank you.")


def test_a_page_that_is_out_of_date_cannot_approve_newer_work(site, page):
    plan = site.submit("- Add\n  $ echo > f\n  approve: land", site.repository(), agent="coder")
    site.await_step(plan, "add", waits_for="approval")
    page.route(
        "**/changes",
        lambda route: route.abort() if route.request.resource_type == "fetch" else route.fallback(),
    )
    sign_in(page, site.url, site.token, f"plans/{plan}/steps/add/changes")
    site.post(f"plans/{plan}/steps/add/revise", text="review comments\n$ echo > g")
    site.await_step(plan, "add", waits_for="approval")
    assert page.locator("[name=seen_seq]").is_hidden()
    click(page, "Approve")
    page.get_by_text("has changed since you saw it").wait_for()
    page.unroute("**/changes")
    page.locator("[data-path=g]").wait_for()
    click(page, "Approve")
    await_state(page, "done")

    page.goto(f"{site.url}/ui/plans/{plan}/changes")
    site.post(f"plans/{plan}/steps/add/revise", text="review comments\n$ echo > h")
    site.await_step(plan, "add", waits_for="approval")
    site.post(f"plans/{plan}/steps/add/approve")
    page.locator("[data-path=h]").wait_for()


def test_typed_text_outlasts_its_turn_and_a_diff_comes_with_its_runner(page, tmp_path):
    with open_site(tmp_path / "site") as site:
        markdown = f"- Work\n  $ {wait_for(tmp_path / 'go')}; echo > f"
        plan = site.submit(markdown, site.repository(), agent="coder")
        sign_in(page, site.url, site.token, f"plans/{plan}/steps/work")
        click(page, "Steer")
        page.get_by_label("Tell the agent").fill("Too ")
        (tmp_path / "go").touch()
        await_state(page, "done")
        page.keyboard.type("late.")
        click(page, "Send to the agent")
        page.get_by_text("send this as a revision").wait_for()
        assert page.get_by_label("Tell the agent").input_value() == "Too late."

        site.await_plan(plan)
        assert site.runner.end() == 0
        page.goto(f"{page.url}/changes")
        page.get_by_text("none that can is connected").wait_for()
        site.processes.connect()
        page.locator("[data-path=f]").wait_for()


def test_steering_killing_redoing_rejecting_and_continuing(site, page, tmp_path):
    first, second = (wait_for(tmp_path / name) for name in "12")
    markdown = f"- Work\n  $ {first}\n  $ echo halfway\n  $ {second}\n  approve: start"
    plan = site.submit(markdown, agent="coder")
    sign_in(page, site.url, site.token, f"plans/{plan}/steps/work")
    click(page, "Approve")

    # What is open, typed and focused stays so while the page changes.
    page.locator(".tool summary").click()
    click(page, "Steer")
    page.get_by_label("Tell the agent").fill("Go ")
    (tmp_path / "1").touch()
    page.locator(".message", has_text="halfway").wait_for()
    page.keyboard.type("faster.")
    assert page.locator(".tool[open]").count() == 1
    page.keyboard.press("Control+Enter")
    page.get_by_text("steered by").wait_for()
    session = site.await_step(plan, "work")["session_id"]
    until(lambda: "Go faster." in json.dumps(site.get(f"sessions/{session}/transcript")))

    for first, then, state in (
        ("Kill", "Kill the step", "failed"),
        ("Redo", "Run it again", "waits for approval"),
        ("Reject", "Reject the step", "failed"),
        ("plan.md", None, "failed"),
        ("Continue", "Continue the plan", "running"),
        ("Cancel", "Cancel the plan", "cancelled"),
    ):
        click(page, first)
        if then:
            click(page, then)
        await_state(page, state)


def test_markup_stays_text_in_every_view(site, page):
    repository, say = site.repository(), f"echo {quote(MARKUP)}"
    write = f"{say} | tee {quote(MARKUP + '.html')}; printf 'a\\342\\200\\256b' > hidden"
    markdown = (
        f"- {MARKUP}\n  id: agent\n  $ {write}\n  check: `{say}`\n  approve: land\n"
        f"- {MARKUP}\n  id: fails\n  run: `{say} >&2; false`\n"
        f"- {MARKUP}\n  id: rejected\n  run: `{say}`\n  approve: start\n"
    )
    workspace = {"repository": str(repository), "branch": "<b>\"'"}
    plan = site.submit(markdown, name=MARKUP, agent="coder", setup=say, workspace=workspace)
    session = site.await_step(plan, "agent", waits_for="approval")["session_id"]
    site.await_step(plan, "fails", state="failed")
    site.post(f"plans/{plan}/steps/rejected/reject", reason=MARKUP)
    headers = {"Idempotency-Key": "\"'><b/class=injected>"}
    site.post("containers", container_name="markup")
    own = site.post("sessions", container_name="markup")["session_id"]
    turn = site.http.post(f"/v1/sessions/{own}/prompt", json={"text": say}, headers=headers)
    site.get(f"sessions/{own}/turns/{turn.json()['turn_id']}")

    def check():
        assert page.locator(".injected, main b, main img, main script").count() == 0, page.url
        assert MARKUP in page.locator("main").text_content().replace("\\'", "'"), page.url
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url

    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, site.url, site.token)
    tabs = (
        "",
        "/timeline",
        "/events",
        "/changes",
        "/steps/fails",
        "/steps/rejected",
        "/steps/agent",
    )
    for path in (
        *("", f"sessions/{session}", f"sessions/{own}?turn={turn.json()['turn_id']}"),
        f"plans/{plan}/steps/{MARKUP}",
        *(f"plans/{plan}{tab}" for tab in (*tabs, "/steps/agent/changes")),
    ):
        page.goto(f"{site.url}/ui/{path}")
        check()
    assert "a<U+202E>b" in page.locator("[data-path=hidden]").text_content()
    page.locator(".diff button").first.click()
    page.keyboard.type(MARKUP)
    page.reload()
    page.locator("tr.remark").wait_for()
    assert page.locator("tr.remark textarea").input_value() == MARKUP
    site.post(f"plans/{plan}/steps/agent/approve")
    await_state(page, "done")  # What comes through the stream is checked too.
    check()
    click(page, "New plan")
    page.get_by_label("Markdown").fill(markdown)
    page.get_by_label("Agent").fill("coder")
    click(page, "Preview")
    page.get_by_text("Read as").wait_for()
    check()
    site.http.delete("/v1/containers/markup")


@contextmanager
def another_site(html):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + html.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_a_page_on_another_port_can_change_nothing(site, page):
    plan = site.submit(step("a", "true", approve="start"))
    sign_in(page, site.url, site.token)
    approve = f"{site.url}/ui/plans/{plan}/steps/a/approve"
    with another_site(f'<form method=post action="{approve}"><button>Win</button></form>') as url:
        page.goto(url)
        for options in ({"mode": "no-cors"}, {"headers": {"X-Compass": "1"}}):
            options |= {"method": "POST", "credentials": "include"}
            page.evaluate("args => fetch(...args).then(() => {}, () => {})", [approve, options])
        click(page, "Win")
        page.get_by_text("Forbidden").wait_for()
    assert site.await_step(plan, "a")["waits_for"] == "approval"
    site.post(f"plans/{plan}/cancel")


def test_behind_nginx_it_catches_up_after_a_restart_and_ends_with_its_token(page, pki, tmp_path):
    with open_site(tmp_path / "site") as site, nginx(tmp_path, pki, site.server.url) as proxy:
        url, token = proxy.replace("wss:", "https:"), site.new_token()
        plan = site.submit(step("a", "true", approve="start") + step("b", "true", approve="start"))
        page.goto(f"{url}/")
        assert page.url == f"{url}/ui/"
        sign_in(page, url, token)
        [cookie] = page.context.cookies()
        assert (cookie["path"], cookie["secure"]) == ("/compass/ui", True)
        click(page, "plan.md")
        click(page, "Approve")
        page.locator("#node-a [data-state=done]").wait_for()

        assert site.server.end() == 0
        page.get_by_text("The server is not answering").wait_for()
        site.restart()
        site.post(f"plans/{plan}/steps/b/approve")
        await_state(page, "done")
        page.get_by_text("The server is not answering").wait_for(state="hidden")

        site.processes.run("token", "revoke", tokens.digest(token)[:12])
        page.get_by_label("Client token").wait_for()


def test_an_opened_form_takes_the_typing_and_shows_a_warning(site, page):
    plan = site.submit("1. Add\n   $ true\n2. Use\n   run: true", agent="coder")
    site.await_plan(plan)
    sign_in(page, site.url, site.token, f"plans/{plan}/steps/add")
    click(page, "Revise")
    page.keyboard.type("Do it again.")
    assert page.get_by_label("What should the agent change?").input_value() == "Do it again."
    page.keyboard.press("Control+Enter")
    page.locator("#toast", has_text="plan redo use --dependents").wait_for()
