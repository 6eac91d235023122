"""Runs the rules in turn. After a failure the runner is started afresh, so no rule inherits it."""

import shutil
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from secrets import token_urlsafe
from typing import Literal

import trio
from attrs import frozen

from .._nursery import open_service_nursery
from ..link.listen import serve_http
from . import command_rules, dispatch_rules, link_rules, transcript_rules
from .gates import Gates
from .probe import MAX_PROVISIONS, PREFIX, RUNNER_ID, STOP_GRACE, Broken, Probe, Rule
from .server import Server
from .subject import Subject, open_subject

_FRAMES_SHOWN = 12
_BAD_DIAL = "dialled, but not for a websocket with the subprotocol compass.v1"
# In units of patience. With the default, and the time it takes to clean up, a check is under 30 s.
_DIAL, _WHOLE = 3, 8
PATIENCE = 3


async def _well_formed(probe: Probe) -> None:
    """Every frame it sent had the right shape, and needed no feature."""
    if faults := probe.server.faults:
        probe.server.frames.clear()
        probe.server.frames.extend(faults.values())
        raise Broken("; ".join(faults))


RULES: dict[str, Rule] = {
    **link_rules.RULES,
    **command_rules.RULES,
    **dispatch_rules.RULES,
    **transcript_rules.RULES,
    "well-formed": _well_formed,
}


@frozen
class Verdict:
    rule: str
    outcome: Literal["pass", "fail", "skip"]
    problem: str | None = None
    # `>` is from the runner, `<` from the server, and `-` befell the link.
    frames: tuple[str, ...] = ()
    stderr: str = ""

    @property
    def summary(self) -> str:
        return RULES[self.rule].__doc__ or ""


async def check(
    command: Sequence[str],
    rules: Sequence[str],
    report: Callable[[Verdict], Awaitable[None]],
    patience: float = PATIENCE,
) -> None:
    """Report one verdict for each of `rules`, in order."""
    waiting = deque(rules)
    faults: dict[str, str] = {}
    deadline = trio.current_time() + _WHOLE * patience
    excuse = None
    while waiting and excuse is None:
        async with _open_probe(command, faults, patience) as (probe, subject):
            while waiting:
                await report(verdict := await _attempt(probe, subject, waiting.popleft(), deadline))
                if verdict.outcome != "pass":
                    break
                if verdict.rule != "handshake":  # The enroll may have come already.
                    probe.server.frames.clear()
            if not probe.server.enrolled and verdict.rule != "handshake":
                excuse = "the runner did not enroll"
            if not probe.server.links:
                excuse = "the runner did not connect"
        if trio.current_time() >= deadline:
            excuse = "out of time"
    for rule in waiting:
        await report(Verdict(rule, "skip", excuse))


async def _dialled(probe: Probe) -> None:
    server = probe.server
    with trio.move_on_after(probe.dial_patience):
        await server.until(lambda: server.links)
        return
    if server.request is None:
        raise Broken(f"the command did not dial $COMPASS_URL within {probe.dial_patience:g} s")
    raise Broken(f"the command {_BAD_DIAL}")


async def _attempt(probe: Probe, subject: Subject, name: str, deadline: float) -> Verdict:
    broken: Broken | None = None

    async def watch() -> None:
        nonlocal broken
        how = await subject.ended()
        if probe.server.request is None:
            how += " before it dialled $COMPASS_URL"
        elif not probe.server.links:
            how += f" after it {_BAD_DIAL}"
        broken = broken or Broken(f"the command {how}")
        scope.cancel()

    with trio.move_on_at(deadline) as scope:
        async with open_service_nursery() as nursery:
            nursery.start_soon(watch)
            try:
                await _dialled(probe)
                if name != "handshake":
                    await probe.until("the runner to call enroll", lambda: probe.server.enrolled)
                await RULES[name](probe)
            except Broken as error:
                broken = error
            else:
                return Verdict(name, "pass")
    if broken is None:
        return Verdict(name, "skip", "out of time")
    frames = [frame for frame in probe.server.frames if broken.about in frame]
    return Verdict(name, "fail", str(broken), tuple(frames[-_FRAMES_SHOWN:]), subject.stderr)


@asynccontextmanager
async def _open_probe(
    command: Sequence[str], faults: dict[str, str], patience: float
) -> AsyncIterator[tuple[Probe, Subject]]:
    """A new server, folder and runner process."""
    folder = trio.Path(await trio.to_thread.run_sync(tempfile.mkdtemp, "", "compass-conform-"))
    try:
        for part in ("gates", "state"):
            await (folder / part).mkdir(0o700)
        gates = Gates(folder / "gates")
        probe = Probe(Server(faults), gates, token_urlsafe(), patience, _DIAL * patience)
        async with open_service_nursery() as nursery:
            [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
            nursery.start_soon(serve_http, [listener], probe.server.route)
            settings = {
                "COMPASS_URL": f"ws://127.0.0.1:{listener.socket.getsockname()[1]}{PREFIX}",
                "COMPASS_TOKEN": probe.token,
                "COMPASS_RUNNER_ID": RUNNER_ID,
                "COMPASS_STATE_DIR": str(folder / "state"),
                "COMPASS_ENGINE": "process",
                "COMPASS_SETUP": gates.setup,
                "COMPASS_MAX_PROVISIONS": str(MAX_PROVISIONS),
                "COMPASS_STOP_GRACE": str(STOP_GRACE),
            }
            async with open_subject(command, settings) as subject:
                yield probe, subject
    finally:
        with trio.move_on_after(2, shield=True):
            delete = partial(shutil.rmtree, folder, ignore_errors=True)
            await trio.to_thread.run_sync(delete, abandon_on_cancel=True)
