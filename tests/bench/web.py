"""The web page: its first screens on large inputs, and what open pages cost everyone else.

A first screen is timed in Chromium, from the start of the navigation until the page has loaded and
been drawn. The server has served a page before, so the import of the web package is timed apart.
"""

import re
import selectors
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path

import trio

from ..cli.repos import step
from ..processes import until
from ..web.site import open_chromium, open_site
from .harness import Figure
from .latency import against_idle

MB = 1000 * 1000
PAGES = 100
DRAWN = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)
CODE = '    total_& = compute(&, "item") + 1  # Count it.'


def peak_memory(site):
    status = Path(f"/proc/{site.server.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def finish(site, plan):
    while (state := site.get(f"plans/{plan}")["state"]) == "running":
        time.sleep(1)
    assert state == "done", site.get(f"plans/{plan}/steps")
    return plan


def large_inputs(site, scale):
    """Return the paths of each input's views. Every step has really run."""
    steps, megabytes, lines = min(10_000 * scale, 50_000), 500 * scale, 50_000 * scale
    markdown = "".join(
        f"\n## From {n}\n" * (n % 50 == 0) + f"- Step {n}\n  run: `true`\n" for n in range(steps)
    )
    long = "plans/" + finish(site, site.submit(markdown))
    talk = step("a", f"base64 /dev/urandom | head -c {megabytes * MB}")
    loud = finish(site, site.submit(talk, max_output=2 * megabytes * MB))
    session = site.get(f"sessions/{site.await_step(loud, 'a')['session_id']}")
    transcript, middle = f"sessions/{session['session_id']}", session["entries"] // 2
    write = step("a", f"seq {lines} | sed 's/.*/{CODE}/' > big.py")
    diff = f"plans/{finish(site, site.submit(write, site.repository()))}/steps/a/changes"
    tabs = ("", f"?first={steps - 100}", "/timeline", "/events", f"/steps/step-{steps // 2}")
    return {
        f"a plan of {steps:,} steps": ["", *(long + tab for tab in tabs)],
        f"a transcript of {megabytes:,} MB": [
            f"plans/{loud}/steps/a",
            *(transcript + query for query in ("", "?after=0", f"?after={middle}")),
        ],
        f"a diff of {lines:,} lines": [diff, f"{diff}?first={lines - 500}"],
    }


def first_screens(site, inputs):
    site.server.end()  # Its peak memory is then that of serving pages, and nothing is cached.
    site.restart()
    until(lambda: site.runner.errors.count("enrolled") == 2)
    before, began = peak_memory(site), time.perf_counter()
    site.http.get("/ui/runners").raise_for_status()
    took = f"{time.perf_counter() - began:.2f} s, {(peak_memory(site) - before) / MB:.0f} MB"
    yield Figure("a server's first page, which imports the web package", took, "", "", "", None)
    before = peak_memory(site)
    with open_chromium() as browser:
        page = browser.new_page(extra_http_headers=dict(site.http.headers))
        page.goto(f"{site.url}/ui/runners")
        for what, paths in inputs.items():
            seconds = []
            for path in paths:
                assert page.goto(f"{site.url}/ui/{path}").ok
                seconds.append(page.evaluate(DRAWN) / 1000)
                assert not page.locator(".empty").count(), path
            work = f"the first screen of {what}, the slowest of {len(paths)} views"
            yield Figure(work, f"{max(seconds):.2f} s", "", "", "under 1 s", max(seconds) < 1)
    after = peak_memory(site)
    memory = f"{after / MB:.0f} MB", f"before them: {before / MB:.0f} MB", f"{after / before:.2f}"
    yield Figure("the server's peak memory in those", *memory, "at most 1.5", after <= 1.5 * before)


def read_pages(address, token, paths, ready):
    """Follow each page as a browser does. The first one is never read."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for number, path in enumerate(paths):
            stream = stack.enter_context(socket.socket())
            if not number:
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stream.connect(address)
            head = f"GET /ui/{path} HTTP/1.1\r\nHost: here\r\nAccept: text/event-stream\r\n"
            stream.sendall(f"{head}Authorization: Bearer {token}\r\n\r\n".encode())
            if number:
                selector.register(stream, selectors.EVENT_READ)
        for key in selector.get_map().values():
            assert key.fileobj.recv(12) == b"HTTP/1.1 200"
        ready.set()
        while True:
            for key, _ in selector.select():
                assert key.fileobj.recv(MB), "the server has ended a stream"


@contextmanager
def open_pages(site, paths):
    context, port = get_context("spawn"), int(site.url.rpartition(":")[2])
    ready = context.Event()
    reader = context.Process(
        target=read_pages, args=[("127.0.0.1", port), site.token, paths, ready]
    )
    reader.start()
    try:
        assert ready.wait(120)
        time.sleep(10)  # Opening them is not what is measured.
        yield
        assert reader.is_alive()
    finally:
        reader.kill()
        reader.join()


def time_status(site, session, seconds):
    async def ask(client):
        times, end = [], trio.current_time() + seconds
        while trio.current_time() < end:
            began = time.perf_counter()
            await client.status(session)
            times.append(time.perf_counter() - began)
        return times

    return site.processes.ask(ask)


def beside_pages(site, inputs):
    site.post("containers", container_name="idle")
    session = site.post("sessions", container_name="idle")["session_id"]
    # It writes a line a second, so its pages keep changing.
    plan = site.submit(step("a", "seq 8000; while sleep 1; do date; done"))
    site.await_step(plan, "a", state="running")
    live, long = f"plans/{plan}/steps/a", next(iter(inputs.values()))[1]
    views = [live, "", f"plans/{plan}", "runners/local", "sessions"]
    for what, paths in {
        "of five views": views * (PAGES // 5),
        "that all differ": views + [f"{long}?first={100 * n}" for n in range(PAGES - 5)],
    }.items():
        busy, idle = [], []
        for _ in range(2):
            idle += time_status(site, session, 15)
            with open_pages(site, paths):
                busy += time_status(site, session, 15)
        work = f"a client's `status` beside {PAGES} open pages {what}, one never read"
        yield against_idle(work, busy, idle, "no page")
    site.post(f"plans/{plan}/cancel")


def measure(scale):
    with tempfile.TemporaryDirectory() as folder, open_site(Path(folder)) as site:
        inputs = large_inputs(site, scale)
        return [*first_screens(site, inputs), *beside_pages(site, inputs)]
