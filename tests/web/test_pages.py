"""What the views say, without a browser."""

import html
import re
from urllib.parse import urljoin

import pytest

from ..cli.repos import step
from ..cli.support import wait_for
from ..postgres import postgres, postgres_url  # noqa: F401
from ..processes import until
from .site import open_site


def text_of(site, path, status=200):
    response = site.http.get(f"/ui/{path}")
    assert response.status_code == status, response.text
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    return html.unescape(re.sub(r"<[^>]*>", "", response.text))


def test_each_attempt_has_its_own_turn_and_check(site, tmp_path):
    count = f"echo x >> {tmp_path}/n; echo turn-$(wc -l < {tmp_path}/n)"
    plan = site.submit(
        step(
            "é",
            count,
            check=f"echo check-$(wc -l < {tmp_path}/n); false",
            retries=1,
            artifacts="<out>",
        )
    )
    site.await_plan(plan, "failed")
    for query, number in (("", "2"), ("?attempt=1", "1")):
        shown = text_of(site, f"plans/{plan}/steps/é{query}")
        assert set(re.findall(r"(turn|check)-(\d)", shown)) == {("turn", number), ("check", number)}
    assert "Declared artifacts<out>" in shown
    assert "does not work in git" in text_of(site, f"plans/{plan}/steps/é/changes")
    for path in (
        "plans/p-0",
        "plans/%00",
        f"plans/{plan}/steps/%00",
        "sessions/s",
        "runners/r",
        "x",
    ):
        assert "Not Found" in text_of(site, path, 404)
    assert "first: expected" in text_of(site, f"plans/{plan}?first=-1", 400)


def test_a_long_plan_has_pages_and_what_needs_a_person_is_on_each(site):
    ticked = "".join(f"- [x] Old {number}\n" for number in range(120))
    plan = site.submit(
        f"## Old\n{ticked}\n## New\n" + step("last", "true", "- [ ]", approve="start")
    )
    first, second = (text_of(site, f"plans/{plan}?first={at}") for at in (0, 100))
    assert ["Old 99" in first, "Old 100" in first, "Old 100" in second] == [True, False, True]
    assert all("needs approval to start" in page for page in (first, second, text_of(site, "")))
    assert "no steps this far" in text_of(site, f"plans/{plan}?first=900")
    site.post(f"plans/{plan}/cancel")


def test_the_pages_of_a_transcript_have_all_of_it_in_either_direction(site):
    plan = site.submit(step("a", "seq 100001 160000"))
    site.await_plan(plan)
    here = "sessions/" + site.await_step(plan, "a")["session_id"]
    for query, link in (("?after=0", "next"), ("", "prev")):
        pages = []
        while query is not None:
            shown = site.http.get(f"/ui/{here}{query}").text
            pages.append("".join(re.findall(r'class="output ">([\d\n]*)', shown)))
            query = (found := re.search(rf'rel="{link}" href="(.*?)"', shown)) and found[1]
        whole = "".join(pages if link == "next" else pages[::-1]).replace("\n", "")
        assert len(pages) > 2
        assert whole == "".join(map(str, range(100001, 160001)))


def test_a_step_is_steered_only_during_its_agents_turn(site, tmp_path):
    go, steered = tmp_path / "go", tmp_path / "steered"
    plan = site.submit(f"- Work\n  $ {wait_for(go)}", agent="coder")

    def steer():
        path, body = f"/ui/plans/{plan}/steps/work/steer", {"text": f"$ echo >> {steered}"}
        return site.http.post(path, json=body, headers={"X-Compass": "1"}).status_code

    until(lambda: "Steer" in text_of(site, f"plans/{plan}/steps/work"))
    assert steer() == 200
    go.touch()
    site.await_plan(plan)
    assert (steer(), steered.read_text()) == (409, "\n")


@pytest.mark.slow
def test_every_link_leads_to_a_page_on_postgresql(postgres_url, tmp_path):  # noqa: F811
    with open_site(tmp_path, db=postgres_url) as site:
        first = step("a", "echo > a") + step("b", "echo > b")
        second = step("c", "echo > c", approve="land") + step("d", "false", retries=1)
        plan = site.submit(f"## One\n{first}\n## Two\n{second}", site.repository())
        session = site.await_step(plan, "c", waits_for="approval")["session_id"]
        site.await_step(plan, "d", state="failed")
        seen, left = (
            set(),
            {f"{site.url}/ui/{x}" for x in ("", f"?before={plan}", f"sessions?before={session}")},
        )
        while left:
            seen.add(url := left.pop())
            page = site.http.get(url).raise_for_status()
            assert "data-load-again" not in page.text, url
            links = map(html.unescape, re.findall(r'<a [^>]*href="([^"#]+)"', page.text))
            left |= {urljoin(url, link) for link in links} - seen
        assert {
            f"{site.url}/ui/plans/{plan}/steps/{x}" for x in ("c/changes", "d?attempt=1")
        } <= seen
