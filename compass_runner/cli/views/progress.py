"""The views of a running plan that only append: a line per event, or the prompts' own output."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...client import Client
from ...protocol.plans import PlanEvent, PlanInfo
from ..output import STDERR, STDOUT, Console
from . import transcript

log = logging.getLogger(__name__)

# People must see these events, whatever else a view shows.
NOTICES = ("plan.notice", "plan.spend_refused", "step.waiting", "worker.dispatch_error")


def describe(event: PlanEvent) -> str:
    """Return an event as one line, with no newline."""
    what = event.kind.removeprefix("step.").replace(".", " ").replace("_", " ")
    label = f"[{event.step}] " if event.step else ""
    message = " ".join((event.message or "").split())
    if event.kind == "plan.notice":
        return label + message
    return f"{label}{what}: {message}" if message else label + what


class View:
    """Shows a running plan. A subclass overrides the hooks that it needs."""

    @asynccontextmanager
    async def showing(self, client: Client, info: PlanInfo) -> AsyncIterator[None]:
        """Set the view up, for a block that lasts as long as the plan runs."""
        yield

    async def event(self, event: PlanEvent) -> None:
        """Show one of the plan's events."""

    async def turn(self, client: Client, step: str, session: str, turn: str) -> None:
        """Show one turn. Each call has its own task, and the plan's summary waits for it."""

    def cancelling(self) -> None:
        """Say that the plan is being cancelled."""
        log.warning("cancelling the plan; a second Ctrl-C stops at once")


class EventLinesView(View):
    """Shows a line for each event."""

    def __init__(self, console: Console) -> None:
        self._console = console

    async def event(self, event: PlanEvent) -> None:
        if event.kind not in ("step.working", "plan.ended"):
            await self._console.write(STDERR, describe(event) + "\n")


class PromptOutputView(View):
    """Shows what prompts write: exactly for one prompt, and in labelled lines for several."""

    def __init__(self, console: Console, *, labelled: bool, stdout: int) -> None:
        self._console = console
        self._fds = {STDOUT: stdout, STDERR: STDERR}
        self._labelled = labelled

    async def event(self, event: PlanEvent) -> None:
        if event.kind in NOTICES:
            log.warning("%s", describe(event))

    async def turn(self, client: Client, step: str, session: str, turn: str) -> None:
        label = f"[{step}] " if self._labelled else ""
        lines = {fd: transcript.LabelledLines(label) for fd in self._fds}
        async for entry in client.transcript(session, follow=True, turn=turn):
            fd, text = transcript.output_of(entry)
            await self._console.write(self._fds[fd], lines[fd].feed(text) if label else text)
        for fd, rest in lines.items():
            await self._console.write(self._fds[fd], rest.finish())

    def cancelling(self) -> None:
        log.warning("stopping the prompts; a second Ctrl-C stops at once")
