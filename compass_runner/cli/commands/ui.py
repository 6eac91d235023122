"""The `ui` command."""

import logging
import os
import sys
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click
import trio
from attrs import evolve

from ..._nursery import open_service_nursery
from ...client import Client, open_client
from ...link import discovery
from ...link.address import parse_url
from ...protocol.errors import Code, CompassError
from .. import options
from ..failures import Failed
from ..output import STDOUT, Console
from ..signals import ShutdownSignals, run_service
from ..target import Target
from .plan_liveness import interrupt_orphans

if TYPE_CHECKING:
    from ...store.store import Store

log = logging.getLogger(__name__)

# The address of a `ui` is kept apart, since its server runs nothing and is of no use to the rest.
_OWN_FOLDER = "ui"


@click.command()
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@options.target_or_folder
def ui(target: Target, no_browser: bool) -> None:
    """Print and open a link that signs one browser in to the web page, within five minutes.

    If no server or other `ui` is running, this serves the state folder itself until Ctrl-C. At a
    terminal, it also stays beside a running `run`, and takes its page over when that ends.

    \b
    Example:
      compass-runner ui
    """

    async def announce(client: Client, url: str) -> None:
        link = f"{_page_of(url)}#code={await _sign_in_code(client)}"
        await Console().write(STDOUT, f"{link}\n")
        if not no_browser and _has_a_desktop():
            await trio.to_thread.run_sync(webbrowser.open, link, abandon_on_cancel=True)

    async def service(signals: ShutdownSignals) -> None:
        running = partial(trio.to_thread.run_sync, discovery.running_servers, target.state_dir)
        if not (url := target.url or next(iter(await running()), None)):
            others = await trio.to_thread.run_sync(
                discovery.running_servers, target.state_dir / _OWN_FOLDER
            )
            if target.db or not others:
                await _serve_folder(target, 0, announce)
            async with open_client(others[0], await _token(target)) as client:
                await announce(client, others[0])
            return
        async with evolve(target, url=url).open() as client:
            await announce(client, url)
        if target.url or await target.is_serving() or not os.isatty(STDOUT):
            return
        log.warning("this page is a `run`'s, and is served from here once that ends; Ctrl-C leaves")
        address = parse_url(url)
        while url in await running() or await _is_taken(address.host, address.port):  # noqa: ASYNC110
            await trio.sleep(0.2)
        await _serve_folder(target, address.port)

    target.require_history()
    run_service(service)


async def _serve_folder(
    target: Target, port: int, announce: Callable[[Client, str], Awaitable[None]] | None = None
) -> NoReturn:
    async with (
        target.host_folder(port) as hosted,
        _advertised(target, hosted.url),
        open_service_nursery() as nursery,
    ):
        log.warning("serving %s until Ctrl-C", target.state_dir)
        if target.db is None:  # Another database's plans belong to another state folder.
            nursery.start_soon(_watch_for_killed_runs, hosted.store, target.state_dir)
        if announce is not None:
            async with open_client(hosted.url, await _token(target)) as client:
                await announce(client, hosted.url)
        await trio.sleep_forever()


@asynccontextmanager
async def _advertised(target: Target, url: str) -> AsyncIterator[None]:
    """Let a later `ui` find this one, if it shows the state folder's own database."""
    if target.db:
        yield
        return
    folder = target.state_dir / _OWN_FOLDER
    await trio.Path(folder).mkdir(mode=0o700, exist_ok=True)
    file = await trio.to_thread.run_sync(partial(discovery.AddressFile, folder, url, is_local=True))
    try:
        yield
    finally:
        with trio.move_on_after(5, shield=True):
            await trio.to_thread.run_sync(file.withdraw, abandon_on_cancel=True)


async def _watch_for_killed_runs(store: "Store", state_dir: Path) -> None:
    while True:
        await interrupt_orphans(store, state_dir)
        await trio.sleep(2)


async def _token(target: Target) -> str:
    path = target.state_dir / discovery.CLIENT_TOKEN
    return target.token or await trio.to_thread.run_sync(discovery.read_token, path)


async def _sign_in_code(client: Client) -> str:
    try:
        return await client.sign_in_code()
    except CompassError as error:
        if error.code == Code.UNIMPLEMENTED:
            raise Failed("the server is too old to have a web page; upgrade it") from None
        raise


async def _is_taken(host: str, port: int) -> bool:
    """A server withdraws its address a moment before it closes its port."""
    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except OSError:
        return True
    for listener in listeners:
        await listener.aclose()
    return False


def _page_of(url: str) -> str:
    address = parse_url(url)
    return f"{'https' if address.secure else 'http'}://{address}{address.prefix}/ui/"


def _has_a_desktop() -> bool:
    """Without one, `webbrowser` would start a text browser, which cannot run the page's script."""
    named = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(map(os.environ.get, named))
