"""A step's peers and its question, in real Chromium."""

import pytest

from ..cli.repos import git
from ..cli.support import wait_for
from ..peers.script import call
from .test_browser import MARKUP, await_state, browser, click, page, sign_in

__all__ = ["browser", "page"]
pytestmark = pytest.mark.slow


def test_peers_are_watched_and_questions_are_answered(site, page, tmp_path):
    (tmp_path / "lead.sh").write_text(f"""
        if [ ! -e asked ]; then
            {call("spawn_peer", name="helper", prompt=f"$ {wait_for(tmp_path / 'peer')}")}
            {wait_for(tmp_path / "lead")}
            touch asked; {call("ask_person", question=MARKUP, options=[MARKUP, "Red"])}
        elif [ ! -e again ]; then
            touch again; {call("ask_person", question="What else?")}
        fi
    """)
    repository, options = site.repository(), {"max_peers": 1, "allow_questions": True}
    plan = site.submit(
        f"- Lead\n  $ sh -e {tmp_path}/lead.sh\n", repository, agent="coder", **options
    )
    sign_in(page, site.url, site.token, f"plans/{plan}/steps/lead")
    page.locator("#peers .badge", has_text="working").wait_for()
    page.get_by_text("Steer", exact=True).wait_for()
    (tmp_path / "peer").touch()
    page.locator("#peers .badge", has_text="idle").wait_for()
    page.locator("#peers", has_text="coder on local · 0.25 USD").wait_for()

    (tmp_path / "lead").touch()
    page.locator(".question pre", has_text=MARKUP).wait_for()
    assert page.locator(".injected").count() == 0
    page.screenshot(path=tmp_path / "question.png", full_page=True)
    page.get_by_role("button", name=MARKUP).click()
    site.await_step(plan, "lead", wait_message="it asks: What else?")

    page.goto(f"{site.url}/ui/")
    click(page, "Answer")
    page.get_by_label("Your answer").fill("$ echo typed > answer")
    click(page, "Send the answer")
    await_state(page, "done")
    assert git(repository, "show", "compass/plan:answer") == "typed\n"
