"""Runs a server on a port, with its database, tokens and address in a state folder."""

import fcntl
import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio
from attrs import frozen
from sqlalchemy import Connection

from ._nursery import open_service_nursery
from .git.diff_pages import read_page
from .link import discovery, tls
from .link.address import Address
from .link.listen import Answer, HttpRequest, serve_http
from .link.post import PostUrl
from .peers.calls import PeerCalls
from .peers.keeper import open_keeper
from .plans.api import PlanApi
from .plans.attempt import Attempts
from .plans.remover import Remover
from .plans.supervisor import open_supervisor
from .plans.transactions.stopping import interrupt_all
from .plans.webhook import open_webhook
from .protocol.errors import Code, CompassError
from .protocol.tokens import new_token
from .server import transactions
from .server.endpoints import Endpoints, WebRoute
from .server.scope import FLEET, NO_WORK, Scope
from .server.server import Server, open_server
from .store import tokens
from .store.store import Store, open_store
from .store.tokens import Identity

if TYPE_CHECKING:
    from .web.app import Web

log = logging.getLogger(__name__)

_DRAIN = 5
_LAST_WRITE = 2
_LOCK_RETRY = 0.05
_FIRST_TOKENS = {
    discovery.CLIENT_TOKEN: Identity(),
    discovery.RUNNER_TOKEN: Identity(runner_id="local"),
}


@frozen(kw_only=True)
class ServerOptions:
    """Where a server listens and keeps its state, and whose work it does."""

    state_dir: Path
    host: str = "127.0.0.1"
    port: int = 0
    tls_cert: Path | None = None
    # By default, the key is in the certificate's file.
    tls_key: Path | None = None
    # By default, the database is a SQLite file in the state folder.
    db: str | None = None
    keepalive: float = 10
    lost_after: float = 60
    max_parallel: int = 16
    scope: Scope = FLEET
    # Whether other commands may find it through the state folder.
    advertised: bool = True
    # The events that people must hear of are posted here.
    webhook: PostUrl | None = None

    @property
    def database(self) -> str | Path:
        return self.db or self.state_dir / "compass.db"


@frozen
class Hosted:
    """A running server, with the URL at which this machine reaches it."""

    url: str
    server: Server
    endpoints: Endpoints
    store: Store


@asynccontextmanager
async def host_server(options: ServerOptions) -> AsyncIterator[Hosted]:
    """Run a server for the block. Raises `FAILED_PRECONDITION` for an unusable folder or address.

    Leaving the block normally gives running steps a few seconds, and releases the claims of the
    rest. However it ends, the parts end in this order: the supervisor, the keeper of peers, the
    address file, the port, the server, the webhook and the store.
    """
    scope, certificate = options.scope, None
    if options.tls_cert is not None:
        certificate = await trio.to_thread.run_sync(
            tls.load_certificate, options.tls_cert, options.tls_key
        )
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        store = await enter(open_store(options.database))
        with _writing_in(options.state_dir):
            await _make_first_tokens(store, options.state_dir, replace=scope != NO_WORK)
        if options.webhook is not None:
            await enter(open_webhook(store, options.webhook, scope.name))
        server = await enter(
            open_server(
                store,
                lost_after=options.lost_after,
                scope=scope,
                plans=PlanApi(store, scope.name, supervised=scope != NO_WORK).handle,
                read_diff=read_page,
                peers=lambda runners: PeerCalls(store, runners, scope).answer,
            )
        )
        endpoints = Endpoints(server, _web_on_first_use(server, store, scope))
        nursery = await enter(open_service_nursery())
        listeners, url = await _listen(options.host, options.port, certificate)
        nursery.start_soon(
            partial(serve_http, listeners, endpoints.route, keepalive=options.keepalive)
        )
        # A server with no work is so brief that it would end while another command was using it.
        if scope != NO_WORK and options.advertised:
            await enter(
                _publish_address(options, url, certificate.fingerprint if certificate else None)
            )
        if scope.runner_id:
            await enter(_interrupt_plans(store, scope))
        if scope != NO_WORK:
            await enter(_run_plans_and_peers(store, server, options))
        yield Hosted(url, server, endpoints, store)


def _web_on_first_use(server: Server, store: Store, scope: Scope) -> WebRoute:
    """Return a route that imports the web package at its first request. Most servers get none."""
    web: Web | None = None
    loading = trio.Lock()

    def load(endpoints: Endpoints) -> "Web":
        from .web.app import Web

        return Web(server.api, endpoints, store, scope)

    async def route(endpoints: Endpoints, request: HttpRequest, path: str) -> Answer:
        nonlocal web
        if web is None:
            async with loading:
                web = web or await trio.to_thread.run_sync(load, endpoints)
        return await web.route(request, path)

    return route


@asynccontextmanager
async def _interrupt_plans(store: Store, scope: Scope) -> AsyncIterator[None]:
    """Let no plan of a `run`'s scope be `running` before or after the block that runs them."""
    await store.write(interrupt_all, scope.name)
    try:
        yield
    finally:
        # If this fails, or the process is killed, the scope's next server does it.
        with trio.move_on_after(_LAST_WRITE, shield=True), suppress(CompassError):
            await store.write(interrupt_all, scope.name)


@asynccontextmanager
async def _run_plans_and_peers(
    store: Store, server: Server, options: ServerOptions
) -> AsyncIterator[None]:
    async with (
        store.leadership(f"the plans of {options.scope.name or 'the fleet'}") as leadership,
        open_keeper(store, server.runners, options.scope.name, lambda: leadership.held),
        open_supervisor(
            store,
            Attempts(store, server.runners),
            max_parallel=options.max_parallel,
            scope=options.scope.name,
            place=transactions.place_new,
            remover=Remover(store, server.runners),
            leads=lambda: leadership.held,
        ) as supervisor,
    ):
        yield
        # The runner of a `run` has gone by now, so its workers would wait in vain.
        await supervisor.drain(0 if options.scope.is_local else _DRAIN)


@asynccontextmanager
async def _publish_address(
    options: ServerOptions, url: str, fingerprint: str | None
) -> AsyncIterator[None]:
    with _writing_in(options.state_dir):
        address_file = await trio.to_thread.run_sync(
            partial(
                discovery.AddressFile,
                options.state_dir,
                url,
                is_local=options.scope.is_local,
                fingerprint=fingerprint,
            )
        )
    try:
        yield
    finally:
        with trio.move_on_after(5, shield=True):
            await trio.to_thread.run_sync(address_file.withdraw, abandon_on_cancel=True)


@contextmanager
def _writing_in(state_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"cannot write in {state_dir}: {error}; choose another folder with --state-dir",
        ) from None


async def _listen(
    host: str, port: int, certificate: tls.Certificate | None
) -> tuple[Sequence[trio.abc.Listener[Any]], str]:
    """Return the listeners, and their URL as seen from this machine."""
    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"cannot listen on {host}:{port}: {error}; choose another address with --listen",
        ) from None
    host, port = listeners[0].socket.getsockname()[:2]
    if certificate is None and not Address(False, host, port).is_loopback:
        log.warning(
            "listening on %s without TLS, so tokens travel unencrypted; see --tls-cert", host
        )
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    authority = Address(False, host, port).authority
    if certificate is None:
        return listeners, f"ws://{authority}"
    # The handshake happens in the first read, so the limits before authentication cover it.
    secure = [
        trio.SSLListener(each, certificate.context, https_compatible=True) for each in listeners
    ]
    return secure, f"wss://{authority}"


async def _make_first_tokens(store: Store, state_dir: Path, *, replace: bool) -> None:
    """Make each token file that is missing. With `replace`, also one that the database lacks.

    A command that only looks at the folder replaces none: they may be for another database.
    """

    def is_known(db: Connection, path: Path) -> bool:
        if not path.exists():
            return False
        return not replace or tokens.identify(db, discovery.read_token(path)) is not None

    async with _lock_folder(state_dir):  # Two servers may be starting in one folder.
        for name, identity in _FIRST_TOKENS.items():
            if not await store.read(is_known, state_dir / name):
                token = new_token(identity.runner_id)
                await store.write(tokens.create, token, identity)
                await trio.to_thread.run_sync(
                    discovery.write_private, state_dir / name, token + "\n"
                )


@asynccontextmanager
async def _lock_folder(folder: Path) -> AsyncIterator[None]:
    """Make and lock the folder. This polls, because a blocking `flock` cannot be cancelled."""
    await trio.Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    fd = await trio.to_thread.run_sync(os.open, folder, os.O_RDONLY)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await trio.sleep(_LOCK_RETRY)
        yield
    finally:
        os.close(fd)
