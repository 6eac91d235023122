"""The views of a running plan that only append: a line per event, steps' output, or both."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from ..._nursery import open_service_nursery
from ...client import Client
from ...display.events import TURNS
from ...protocol.errors import Code, CompassError
from ...protocol.plans import PlanEvent, PlanInfo, StepInfo
from ..output import STDERR, STDOUT, Console
from . import transcript
from .events import NOTICES, describe
from .hints import Hints

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
# An event waits this many seconds for the output that came before it.
_OUTPUT_PATIENCE = 2
_STREAMED = ("output", "background", "message", "message_break", "tool_call", "permission")


class View:
    """Shows a running plan. A subclass overrides the hooks that it needs."""

    _hints: Hints

    @asynccontextmanager
    async def showing(self, client: Client, info: PlanInfo) -> AsyncIterator[None]:
        """Set the view up, for a block that lasts as long as the plan runs."""
        self._hints = Hints.for_plan(info.plan_id)
        async with open_service_nursery() as nursery:
            nursery.start_soon(self._poll_queued, client, info.plan_id)
            yield

    async def _poll_queued(self, client: Client, plan_id: str) -> None:
        """Ask what no event says, such as a wait for a lock or a cost. A large plan asks less."""
        took = 0.0
        while True:
            await trio.sleep(max(_POLL_SECONDS, 50 * took))
            began = trio.current_time()
            with suppress(CompassError):  # If the server has gone, reading the events says so.
                steps = await client.plan_steps(plan_id)
                await self.queued([step for step in steps if step.waits_for or step.peers])
            took = trio.current_time() - began

    async def event(self, event: PlanEvent) -> None:
        """Show one of the plan's events."""

    async def queued(self, steps: list[StepInfo]) -> None:
        """Show the steps that have a `waits_for` or peers. This is called every few seconds."""

    async def turn(self, client: Client, step: str, session: str, turn: str) -> None:
        """Show one turn. Each call has its own task, and the plan's summary waits for it."""

    async def peer_turn(self, client: Client, step: str, session: str, turn: str) -> None:
        """Do as `turn`, for a turn of one of the step's peers."""

    def cancelling(self) -> None:
        """Say that the plan is being cancelled."""
        log.warning("cancelling the plan; a second Ctrl-C stops at once")


class EventLinesView(View):
    """Shows a line for each event, and for each step that a lock holds back."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._locked_out: set[str] = set()

    async def event(self, event: PlanEvent) -> None:
        if event.kind not in ("step.working", "peer.working", "step.set_up", "plan.ended"):
            await self._console.write(STDERR, describe(event, self._hints) + "\n")

    async def queued(self, steps: list[StepInfo]) -> None:
        for step in steps:
            if step.waits_for == "lock" and step.id not in self._locked_out:
                self._locked_out.add(step.id)
                await self._console.write(STDERR, f"[{step.id}] waiting: {step.wait_message}\n")


class StreamView(EventLinesView):
    """Also shows what each set-up, turn and check writes, in labelled lines, for a CI log."""

    def __init__(self, console: Console, *, stdout: int) -> None:
        super().__init__(console)
        self._stdout = stdout
        # These map a session and a turn to its label, and to the event of its output's end.
        self._turns: dict[tuple[str, str], tuple[str, trio.Event]] = {}
        self._unfinished: dict[str, trio.Event] = {}

    async def event(self, event: PlanEvent) -> None:
        step, turn = event.step or "", (event.session_id or "", event.turn_id or "")
        if event.peer:  # Peers work beside the step's own turn, so neither waits for the other.
            if event.turn_id:
                self._turns.setdefault(turn, (f"[{step} peer {event.peer}] ", trio.Event()))
            await super().event(event)
            return
        is_new_turn = event.kind in TURNS and turn not in self._turns
        is_mid_turn = event.kind in (*TURNS, "plan.notice", "step.set_up", "step.killing")
        if (is_new_turn or not is_mid_turn) and step in self._unfinished:
            with trio.move_on_after(_OUTPUT_PATIENCE):
                await self._unfinished.pop(step).wait()
        await super().event(event)
        if is_new_turn:
            label = f"[{step} check] " if event.kind == "step.checking" else f"[{step}] "
            self._unfinished[step] = trio.Event()
            self._turns[turn] = label, self._unfinished[step]
        elif event.kind == "step.set_up":
            lines = transcript.LabelledLines(f"[{step} set-up] ")
            await self._console.write(
                self._stdout, lines.feed(event.message or "") + lines.finish()
            )

    async def turn(self, client: Client, step: str, session: str, turn: str) -> None:
        label, shown = self._turns[session, turn]
        formatter, lines = transcript.TranscriptFormatter(), transcript.LabelledLines(label)
        try:
            async for entry in client.transcript(session, follow=True, turn=turn):
                if entry.data["type"] in _STREAMED:
                    await self._console.write(self._stdout, lines.feed(formatter.format(entry)))
        except CompassError as error:
            if error.code != Code.NOT_FOUND:
                raise
            await self._console.write(STDERR, f"{label}its output has been pruned\n")
        await self._console.write(self._stdout, lines.finish())
        shown.set()

    peer_turn = turn


class PromptOutputView(View):
    """Shows what prompts write: exactly for one prompt, and in labelled lines for several."""

    def __init__(self, console: Console, *, labelled: bool, stdout: int) -> None:
        self._console = console
        self._fds = {STDOUT: stdout, STDERR: STDERR}
        self._labelled = labelled

    async def event(self, event: PlanEvent) -> None:
        if event.kind in NOTICES:
            log.warning("%s", describe(event, self._hints))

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
