"""The live view of a plan on a terminal.

Tasks update a row for each step as events and output arrive. Five times a second, one task picks
the rows that fit on the screen and has a thread draw them, so a stalled terminal never blocks the
event loop. Rows are immutable, which is what lets that thread read them.
"""

import io
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress

import rich.console
import trio
from attrs import evolve, frozen
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ..._nursery import open_service_nursery
from ...client import Client
from ...display.events import in_words
from ...display.facts import peer_cost
from ...display.text import duration, strip_colours
from ...protocol.errors import CompassError
from ...protocol.peers import PeerInfo
from ...protocol.plans import FOR_A_PERSON, PlanEvent, PlanInfo, StepInfo
from ..log import redirect_logs
from ..output import STDERR, escape_controls, write_raw
from . import transcript
from .events import NOTICES, describe, how_to_decide
from .progress import View

log = logging.getLogger(__name__)

_FRAME_SECONDS = 0.2
_LAST_DRAW_TIMEOUT = 2
_TAIL_CHARACTERS = 1000
_MAX_QUESTIONS, _MAX_PEERS = 2, 8
_STYLES = {
    "approval": "bold magenta",
    "answer": "bold magenta",
    "running": "cyan",
    "checking": "cyan",
    "retrying": "yellow",
    "delayed": "yellow",
    "paused": "yellow",
    "failed": "red",
    "done": "green",
    "cancelled": "yellow",
    "skipped": "yellow",
    "waiting": "dim",
}
# The events after which a step waits, and how its row then reads.
_WAITS = {
    "needs_approval": "approval",
    "needs_answer": "answer",
    "waiting": "delayed",
    **dict.fromkeys(("approved", "rejected", "answered", "revised", "redone"), "waiting"),
}
_ENDS = ("done", "failed", "skipped", "cancelled")


@frozen
class StepRow:
    """What is shown for one step. `text` is its title, its latest output or its last message."""

    step: str
    state: str
    # This is on our monotonic clock, since the server's may differ.
    began: float | None = None
    took: float | None = None
    text: str = ""
    peers: tuple[PeerInfo, ...] = ()


class StepBoard:
    """Every step's row, indexed by state so that a frame costs the same for any size of plan."""

    def __init__(self, rows: Iterable[StepRow] = ()) -> None:
        self.rows: dict[str, StepRow] = {}
        self._by_state: dict[str, dict[str, None]] = {state: {} for state in _STYLES}
        for row in rows:
            self.put(row)

    def put(self, row: StepRow) -> None:
        old = self.rows.get(row.step)
        if old is not None and old.state != row.state:
            del self._by_state[old.state][row.step]
        self._by_state[row.state][row.step] = None
        self.rows[row.step] = row

    def counts(self) -> Counter[str]:
        return +Counter({state: len(steps) for state, steps in self._by_state.items()})

    def awaiting_a_person(self, most: int) -> list[StepRow]:
        waiting = (step for state in FOR_A_PERSON for step in self._by_state[state])
        return [self.rows[step] for step in itertools.islice(waiting, most)]

    def peer_lines(self) -> int:
        return sum(len(self.rows[step].peers) for step in self._by_state["running"])

    def pick(self, room: int) -> list[StepRow]:
        """Return at most `room` rows.

        If all fit, they are in the plan's order. Otherwise the steps that need a person come first,
        then the busy ones, the failed ones, and those that ended last.
        """
        if len(self.rows) <= room:
            return list(self.rows.values())
        ranked = (
            self.rows[step]
            for state, steps in self._by_state.items()
            for step in (reversed(steps) if state in _ENDS else steps)
        )
        return list(itertools.islice(ranked, room))


def draw(
    title: str, counts: Counter[str], rows: list[StepRow], width: int, questions: Sequence[str] = ()
) -> rich.console.Group:
    """Lay out one frame. Users' text goes in only as `Text`, in which rich looks for no markup."""
    names = [row.step for row in rows] + [f"  {each.name}" for row in rows for each in row.peers]
    widest = max((_plain(name).cell_len for name in names), default=1)
    table = Table(
        Column(width=min(widest, width // 3), no_wrap=True),
        Column(width=max(map(len, _STYLES)), no_wrap=True),
        Column(width=6, justify="right", no_wrap=True),
        Column(ratio=1, style="dim", no_wrap=True),
        box=None,
        show_header=False,
        expand=True,
    )
    now = time.monotonic()
    for row in rows:
        took = row.took if row.began is None else now - row.began
        shown = "" if took is None else duration(took)
        state = Text(row.state, _STYLES[row.state])
        table.add_row(_plain(row.step), state, Text(shown), _plain(row.text))
        for peer in row.peers:
            about = ", ".join(filter(None, [f"{peer.agent} on {peer.runner_id}", peer_cost(peer)]))
            table.add_row(_plain(f"  {peer.name}"), _plain(peer.state), "", _plain(about))
    tally = ", ".join(f"{count} {state}" for state, count in counts.items())
    hidden = counts.total() - len(rows)
    # The last line is there even if it is empty. After a full row, the terminal's echo of ^C would
    # wrap and shift the frame.
    foot = Text(f" and {hidden} more" if hidden else "", "dim")
    asked = (Text(escape_controls(each), _STYLES["approval"]) for each in questions)
    return rich.console.Group(_plain(f"{title}  {tally}", "bold"), table, *asked, foot)


def _with_peers(rows: Iterable[StepRow], room: int) -> list[StepRow]:
    """Return the rows with no more than `room` peers in all, and none unless the step runs."""
    fitted = []
    for row in rows:
        peers = row.peers[:room] if row.state == "running" else ()
        fitted.append(evolve(row, peers=peers))
        room -= len(peers)
    return fitted


def _plain(text: str, style: str = "") -> Text:
    """Return the last line of `text`, made safe for the terminal."""
    last = "".join(strip_colours(text).rstrip().splitlines()[-1:])
    return Text(escape_controls(last).replace("\t", " "), style, no_wrap=True, overflow="ellipsis")


class _Terminal(io.TextIOBase):
    def write(self, text: str) -> int:
        write_raw(STDERR, text)
        return len(text)

    def isatty(self) -> bool:
        return True


class LiveView(View):
    """Shows a table of the steps that is redrawn in place, with log lines above it."""

    def __init__(self) -> None:
        self._board = StepBoard()
        self._titles: dict[str, str] = {}
        self._ended = False
        # These are on the server's clock. Events come in batches, so ours would shorten steps.
        self._started_at: dict[str, float] = {}
        self._following: dict[str, trio.CancelScope] = {}

    @asynccontextmanager
    async def showing(self, client: Client, info: PlanInfo) -> AsyncIterator[None]:
        for step in await client.plan_steps(info.plan_id):
            # Events bring every other state, from the start of this run.
            state = "done" if step.state == "done" else "waiting"
            self._board.put(StepRow(step.id, state, text=step.title))
            self._titles[step.id] = step.title
        console = rich.console.Console(file=_Terminal())  # type: ignore[arg-type]
        live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

        # A log line redraws the frame below it, from the logging thread.
        drawing = threading.Lock()

        def frame(title: str, counts: Counter[str], rows: list[StepRow], asked: list[str]) -> None:
            with drawing:
                live.update(draw(title, counts, rows, console.width, asked), refresh=True)

        def print_above(line: str) -> None:
            with drawing:
                console.print(Text(escape_controls(line.removesuffix("\n"))))

        def stop() -> None:
            with drawing:
                live.stop()

        async def animate() -> None:
            began = time.monotonic()
            while True:
                title = f"{info.name}  {duration(time.monotonic() - began)}"
                asked = [
                    f"{row.step}: {how_to_decide(row.step, row.state, row.text, self._hints)}"
                    for row in self._board.awaiting_a_person(_MAX_QUESTIONS)
                ]
                wrapped = sum(len(each) // console.width + 2 for each in asked)
                room = max(1, console.height - 3 - wrapped)
                for_peers = min(self._board.peer_lines(), room // 2)
                rows = _with_peers(self._board.pick(room - for_peers), for_peers)
                await trio.to_thread.run_sync(
                    frame, title, self._board.counts(), rows, asked, abandon_on_cancel=True
                )
                await trio.sleep(_FRAME_SECONDS)

        try:
            await trio.to_thread.run_sync(live.start, abandon_on_cancel=True)
            with redirect_logs(print_above):
                async with super().showing(client, info), open_service_nursery() as nursery:
                    nursery.start_soon(animate)
                    yield
        finally:
            # This gives the terminal its cursor back, unless the terminal has gone.
            with trio.move_on_after(_LAST_DRAW_TIMEOUT, shield=True), suppress(OSError):
                await trio.to_thread.run_sync(stop, abandon_on_cancel=True)

    async def event(self, event: PlanEvent) -> None:
        if event.kind in NOTICES and event.kind not in ("step.waiting", "step.needs_approval"):
            log.warning("%s", describe(event, self._hints))
        if event.kind == "plan.ended":
            self._ended = True
            for step in list(self._following):
                self._stop_following(step)
        if (row := self._board.rows.get(event.step or "")) is None:
            return
        what, now = event.kind.removeprefix("step."), time.monotonic()
        if what in ("started", "resumed", "working", "checking"):
            state = "checking" if what == "checking" else "running"
            text = row.text if row.state in ("running", "checking") else self._titles[row.step]
            row = evolve(row, state=state, began=row.began or now, text=text)
            self._started_at.setdefault(row.step, event.time)
        elif what == "waiting" and event.waits_for is None:  # Its worker is still trying.
            row = evolve(row, text=event.message or "")
        elif what in _WAITS:
            text = (event.message or "") if what == "waiting" else in_words(event)
            row = StepRow(row.step, _WAITS[what], text=text)
            self._stop_following(row.step)
        elif what in (*_ENDS, "retrying", "paused"):
            started_at = self._started_at.pop(row.step, None)
            took = None if started_at is None else event.time - started_at
            text = " ".join((event.message or "").split()) or row.text
            row = StepRow(row.step, what, took=took, text=text)
            self._stop_following(row.step)
        self._board.put(row)

    async def queued(self, steps: list[StepInfo]) -> None:
        for step in steps:
            row = self._board.rows.get(step.id)
            if row and row.state in ("waiting", "delayed") and step.wait_message:
                self._board.put(evolve(row, text=step.wait_message))
            elif row and row.state == "running":
                live_first = sorted(step.peers, key=lambda peer: peer.state == "ended")
                self._board.put(evolve(row, peers=tuple(live_first[:_MAX_PEERS])))

    async def turn(self, client: Client, step: str, session: str, turn: str) -> None:
        if self._ended or self._board.rows[step].began is None:
            return  # The step ended before this task began.
        self._stop_following(step)
        tail = ""
        # The last line is optional, so an error here must not end the view of the plan.
        with trio.CancelScope() as self._following[step], suppress(CompassError):
            async for entry in client.transcript(session, follow=True, turn=turn):
                tail = (tail + transcript.output_of(entry)[1])[-_TAIL_CHARACTERS:]
                if tail.strip():
                    self._board.put(evolve(self._board.rows[step], text=tail))

    def _stop_following(self, step: str) -> None:
        if scope := self._following.pop(step, None):
            scope.cancel()
