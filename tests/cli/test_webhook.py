"""`serve --webhook`, against an HTTP server on loopback."""

import json
import queue
import signal
import ssl
import threading
from contextlib import AsyncExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio
import trustme
from sqlalchemy import select

from compass_runner.client import open_client
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link.post import Answer, PostUrl
from compass_runner.plans import webhook
from compass_runner.store import schema
from compass_runner.store.tokens import Identity

from ..postgres import new_database
from ..processes import PATIENCE, until
from ..waiting import eventually
from .repos import step, write_plan

GATED = step("a", "true", approve="start")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status
        self.server.posts.put(body | {"status": status, "path": self.path, "head": self.headers})
        if status is None:
            self.server.closing.wait(PATIENCE)
        else:
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def open_receiver(context=None):
    """It answers with its `status`, or not at all if that is None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.status, server.posts, server.closing = 204, queue.Queue(), threading.Event()
        server.url = f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}"
        server.next = lambda: server.posts.get(timeout=PATIENCE)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def receiver():
    with open_receiver() as server:
        yield server


async def start(stack, tmp_path, url, db=None):
    options = ServerOptions(state_dir=tmp_path, db=db, webhook=url and PostUrl.parse(url))
    hosted = await stack.enter_async_context(host_server(options))
    token = hosted.endpoints.invite(Identity())
    return hosted.store, await stack.enter_async_context(open_client(hosted.url, token))


async def queued(store):
    return await store.read(lambda db: db.execute(select(schema.notifications)).all())


async def all_sent(store):
    async def is_empty():
        return not await queued(store)

    await eventually(is_empty)


async def ask_and_cancel(client):
    plan = (await client.submit_plan("plan.md", markdown=GATED)).plan_id
    await client.cancel_plan(plan)
    return plan


@pytest.mark.slow
def test_events_outlast_an_outage_and_a_restart_and_no_secret_is_logged(processes, receiver):
    url = receiver.url.replace("//", "//me:hush%21@") + "/hush/é?key=hush"
    receiver.status = 503
    server = processes.serve("--webhook", url, "-vv")
    plan = processes.ask(ask_and_cancel)
    failed = receiver.next()
    until(lambda: "HTTP 503; next try in 1 s" in server.errors)
    assert server.end() == 0
    receiver.status = 200
    again = processes.serve(env={"COMPASS_WEBHOOK": url})
    while (asked := receiver.next())["status"] != 200:
        pass
    ended = receiver.next()
    assert (asked["id"], asked["kind"]) == (failed["id"], "step.needs_approval")
    assert ended["text"] == f"Plan plan.md ({plan}): cancelled"
    assert ended["path"] == "/hush/%C3%A9?key=hush"
    assert ended["head"]["Authorization"] == "Basic bWU6aHVzaCE="
    assert ended["head"]["Content-Type"] == "application/json"
    assert "hush" not in server.errors + again.errors


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_servers_that_share_a_database_post_each_event_once(
    tmp_path, receiver, request, kind
):
    db = new_database(request) if kind == "postgres" else None
    async with AsyncExitStack() as stack:
        urls = (receiver.url, receiver.url, None)
        servers = [await start(stack, tmp_path, url, db) for url in urls]
        plans = [await ask_and_cancel(client) for _, client in servers[::-1] * 4]
        await all_sent(servers[0][0])
    posts = list(receiver.posts.queue)
    for plan in plans:
        kinds = [each["kind"] for each in posts if each["plan"]["plan_id"] == plan]
        assert kinds == ["step.needs_approval", "plan.ended"]


async def test_nothing_is_queued_without_a_webhook_or_sent_again_after_a_restart(
    tmp_path, receiver
):
    plans = []
    for url in (None, receiver.url, receiver.url):
        async with AsyncExitStack() as stack:
            store, client = await start(stack, tmp_path, url)
            plans.append(await ask_and_cancel(client))
            assert url or not await queued(store)
            await all_sent(store)
    assert [each["plan"]["plan_id"] for each in receiver.posts.queue] == sorted(
        plans[1:] * 2, key=plans.index
    )


async def test_an_event_that_is_too_old_is_dropped_with_a_warning(
    tmp_path, receiver, monkeypatch, caplog
):
    async with AsyncExitStack() as stack:
        store, client = await start(stack, tmp_path, receiver.url)
        monkeypatch.setattr(webhook, "_MAX_AGE", 0)
        plan = await ask_and_cancel(client)
        await all_sent(store)
    assert f"did not take plan.ended of {plan} within 0 s; it is dropped" in caplog.text
    assert receiver.posts.empty()


@pytest.mark.parametrize(
    ("answer", "delays"),
    [
        (None, [1, 2, 4, 300]),
        (Answer(503), [1, 2, 4, 300]),
        (Answer(429, retry_after=3), [3, 3, 4, 300]),
        (Answer(429, retry_after=10**8), [3600] * 4),
        (Answer(404), [1, 2, None, None]),
        (Answer(302), [1, 2, None, None]),
    ],
)
def test_the_backoff(answer, delays):
    assert [webhook.next_delay(answer, tries) for tries in (1, 2, 3, 999)] == delays


@pytest.mark.parametrize(
    "url", ["hush", "ws://hush", "http://", "http://me:hush/x@h", "http://[hush", "http://h/a hush"]
)
def test_a_bad_url_is_refused_and_not_repeated(here, tmp_path, url):
    said = here("serve", "--webhook", url, code=2).err
    assert "the webhook's URL cannot be read" in said
    assert "hush" not in said
    assert not list(tmp_path.iterdir())


async def test_a_receiver_that_is_down_or_silent_is_tried_again(
    tmp_path, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(webhook, "_POST_SECONDS", 0.2)
    receiver.status = None
    with trio.socket.socket() as closed:
        await closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for url, why in ((down, "Connection refused"), (receiver.url, "no answer in 0.2 s")):
            async with AsyncExitStack() as stack:
                await ask_and_cancel((await start(stack, tmp_path, url))[1])
                await eventually(lambda why=why: f"{why}; next try in 1 s" in caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_post_that_hangs_holds_up_no_plan_and_is_repeated_by_the_next_server(
    processes, receiver, how
):
    receiver.status = None
    server = processes.serve("--webhook", receiver.url)
    runner = processes.connect()
    until(lambda: "enrolled" in runner.errors)
    plan = write_plan(processes.cwd, step("a", "true"))
    processes.run("run", plan, "--server", server.url)
    hung = receiver.next()
    server.end(how)
    receiver.status = 200
    processes.serve("--webhook", receiver.url)
    assert (receiver.next()["id"], hung["message"]) == (hung["id"], "done")


@pytest.mark.slow
def test_https_needs_a_certificate_that_is_trusted(processes, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with open_receiver(context) as receiver:
        server = processes.serve("--webhook", receiver.url)
        processes.ask(ask_and_cancel)
        until(lambda: "certificate verify failed" in server.errors)
        server.end()
        assert receiver.posts.empty()
        processes.serve("--webhook", receiver.url, env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
        assert receiver.next()["kind"] == "step.needs_approval"
