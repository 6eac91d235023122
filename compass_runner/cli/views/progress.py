"""How a running plan is shown without a live view: as lines, or as its prompts' own output."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...client import Client
from ...protocol.plans import PlanEvent, PlanInfo
from ..output import STDERR, STDOUT, Console
from . import transcript

log = logging.getLogger(__name__)

# Events that people must see, whatever else a view shows.
NOTICES = ("plan.notice", "plan.spend_refused", "step.waiting", "worker.dispatch_error")


def describe(event: PlanEvent) -> str:
    what = event.kind.removeprefix("step.").replace(".", " ").replace("_", " ")
    label = f"[{event.step}] " if event.step else ""
    message = " ".join((event.message or "").split())
    if event.kind == "plan.notice":
        return label + message
    return f"{label}{what}: {message}" if message else label + what


class View:
    """Each method is a hook that does nothing by default."""

    @asynccontextmanager
    async def showing(self, client: Client, info: PlanInfo) -> AsyncIterator[None]:
        """Entered for as long as the plan runs."""
        yield

    async def event(self, event: PlanEvent) -> None:
        pass

    async def turn(self, client: Client, step: str, session: str, turn: str) -> None:
        """Called in a task of its own, once for each turn. The plan's summary waits for it."""

    def cancelling(self) -> None:
        log.warning("cancelling the plan; a second Ctrl-C stops at once")


class EventLinesView(View):
    """A line for each event."""

    def __init__(self, console: Console) -> None:
        self._console = console

    async def event(self, event: PlanEvent) -> None:
        if event.kind not in ("step.working", "plan.ended"):
            await self._console.write(STDERR, describe(event) + "\n")


class PromptOutputView(View):
    """What prompts write: exactly for one, in labelled lines for several."""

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
        """The streams are the prompts' own."""
