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
from .gates import FileGates
from .probe import MAX_PROVISIONS, PREFIX, RUNNER_ID, STOP_GRACE, Probe, Rule, RuleViolation
from .process import RunnerProcess, open_runner_process
from .server import ProbeServer

_FRAMES_SHOWN = 12
_BAD_DIAL = "dialled, but not for a websocket with the subprotocol compass.v1"
# These are multiples of `--patience`. With its default, a check and its clean-up take under 30 s.
_DIAL, _WHOLE = 3, 8
PATIENCE = 3


async def _well_formed(probe: Probe) -> None:
    """Every frame it sent had the right shape, and needed no feature."""
    if faults := probe.server.faults:
        probe.server.frames.clear()
        probe.server.frames.extend(faults.values())
        raise RuleViolation("; ".join(faults))


RULES: dict[str, Rule] = {
    **link_rules.RULES,
    **command_rules.RULES,
    **dispatch_rules.RULES,
    **transcript_rules.RULES,
    "well-formed": _well_formed,
}


@frozen
class RuleResult:
    """The outcome of one rule, with the evidence if it failed."""

    rule: str
    outcome: Literal["pass", "fail", "skip"]
    problem: str | None = None
    # `>` is from the runner, `<` from the server, and `-` is something that happened to the link.
    frames: tuple[str, ...] = ()
    stderr: str = ""

    @property
    def summary(self) -> str:
        return RULES[self.rule].__doc__ or ""


async def check(
    command: Sequence[str],
    rules: Sequence[str],
    report: Callable[[RuleResult], Awaitable[None]],
    patience: float = PATIENCE,
) -> None:
    """Start `command` as a runner, and report one result for each of `rules`, in order.

    `patience` is how many seconds an answer may take. If this is cancelled, the runner's processes
    are ended and its folder is deleted.
    """
    waiting = deque(rules)
    faults: dict[str, str] = {}
    deadline = trio.current_time() + _WHOLE * patience
    skip_reason = None
    while waiting and skip_reason is None:
        async with _open_probe(command, faults, patience) as (probe, runner):
            while waiting:
                await report(result := await _attempt(probe, runner, waiting.popleft(), deadline))
                if result.outcome != "pass":
                    break
                if result.rule != "handshake":  # The enroll may have come already.
                    probe.server.frames.clear()
            if not probe.server.enrolled and result.rule != "handshake":
                skip_reason = "the runner did not enroll"
            if not probe.server.links:
                skip_reason = "the runner did not connect"
        if trio.current_time() >= deadline:
            skip_reason = "out of time"
    for rule in waiting:
        await report(RuleResult(rule, "skip", skip_reason))


async def _dialled(probe: Probe) -> None:
    """Wait for the runner's first link. Raises `RuleViolation` if none comes in time."""
    server = probe.server
    with trio.move_on_after(probe.dial_timeout):
        await server.until(lambda: server.links)
        return
    if server.request is None:
        raise RuleViolation(
            f"the command did not dial $COMPASS_URL within {probe.dial_timeout:g} s"
        )
    raise RuleViolation(f"the command {_BAD_DIAL}")


async def _attempt(probe: Probe, runner: RunnerProcess, name: str, deadline: float) -> RuleResult:
    """Run one rule. It fails if the runner exits, and is skipped if the deadline comes first."""
    violation: RuleViolation | None = None

    async def watch() -> None:
        nonlocal violation
        how = await runner.ended()
        if probe.server.request is None:
            how += " before it dialled $COMPASS_URL"
        elif not probe.server.links:
            how += f" after it {_BAD_DIAL}"
        violation = violation or RuleViolation(f"the command {how}")
        scope.cancel()

    with trio.move_on_at(deadline) as scope:
        async with open_service_nursery() as nursery:
            nursery.start_soon(watch)
            try:
                await _dialled(probe)
                if name != "handshake":
                    await probe.until("the runner to call enroll", lambda: probe.server.enrolled)
                await RULES[name](probe)
            except RuleViolation as error:
                violation = error
            else:
                return RuleResult(name, "pass")
    if violation is None:
        return RuleResult(name, "skip", "out of time")
    frames = [frame for frame in probe.server.frames if violation.about in frame]
    return RuleResult(name, "fail", str(violation), tuple(frames[-_FRAMES_SHOWN:]), runner.stderr)


@asynccontextmanager
async def _open_probe(
    command: Sequence[str], faults: dict[str, str], patience: float
) -> AsyncIterator[tuple[Probe, RunnerProcess]]:
    """Set up a new server, folder and runner process, and remove them all afterwards."""
    folder = trio.Path(await trio.to_thread.run_sync(tempfile.mkdtemp, "", "compass-conform-"))
    try:
        for part in ("gates", "state"):
            await (folder / part).mkdir(0o700)
        gates = FileGates(folder / "gates")
        probe = Probe(ProbeServer(faults), gates, token_urlsafe(), patience, _DIAL * patience)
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
            async with open_runner_process(command, settings) as runner:
                yield probe, runner
    finally:
        with trio.move_on_after(2, shield=True):
            delete = partial(shutil.rmtree, folder, ignore_errors=True)
            await trio.to_thread.run_sync(delete, abandon_on_cancel=True)
