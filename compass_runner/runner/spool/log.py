"""One lifetime's entries, on their way from the agent to the server's acknowledgement.

Adding an entry only puts it in the `Backlog`, and starts a writer task unless one is running. That
task writes all that has gathered with one sync, and offers the log to the uploader, which calls
`read` and `acknowledge`. Once `lifetime_end` is acknowledged, a last writer task deletes the files.
Writers run in the spool's nursery, so a lost link cancels none of them.
"""

import enum
import logging
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

import trio

from ...protocol import codec
from ...protocol.errors import CompassError, as_refusal
from ...protocol.limits import MiB
from ...protocol.text import replace_surrogates
from .backlog import Backlog, Receipt, Unwritten
from .segments import EntryRole, Record, Segments

if TYPE_CHECKING:
    from .spool import Spool

logger = logging.getLogger(__name__)

_MAX_UNWRITTEN = 1 * MiB
_RETRY_AFTER = 0.5
# How many seconds the last `turn_end` may wait to share a sync with `lifetime_end`.
_WAIT_FOR_END = 0.1


class _WriterState(enum.Enum):
    """Whether a log has a writer task. Only a log that is `IDLE` starts one."""

    HELD = enum.auto()  # `begin` has not been called. Then it is `IDLE`.
    IDLE = enum.auto()
    BUSY = enum.auto()  # Then it is `IDLE` again, unless the writer has retired the log.


class LifetimeLog:
    """Adding an entry never waits, so there is always room to end a turn or a lifetime.

    Whoever reads from the agent waits for `room` first. `on_lost` is called with the reason if the
    server will take no more entries.
    """

    def __init__(
        self,
        spool: "Spool",
        files: Segments,
        backlog: Backlog,
        on_lost: Callable[[str], None] | None = None,
    ) -> None:
        self._spool = spool
        self._files = files
        self._backlog = backlog
        self._on_lost = on_lost
        self._writer = _WriterState.HELD
        self._progress = trio.lowlevel.ParkingLot()
        self.header = files.header
        # Why the server will take no more of it, once that is so.
        self.lost: str | None = None
        # It is set when the files have been deleted or set aside.
        self.retired = trio.Event()

    @property
    def written(self) -> int:
        """The number of the last entry that is on disk."""
        return self._backlog.written

    @property
    def acked(self) -> int:
        """The number of the last entry that the server has stored."""
        return self._backlog.acked

    @property
    def unwritten(self) -> int:
        """How many entries are only in memory."""
        return len(self._backlog.unwritten)

    @property
    def full(self) -> bool:
        return self._backlog.disk_size + self._backlog.unwritten_size >= self._spool.limit

    async def room(self) -> None:
        """Wait while the log is full, or the disk is far behind."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while self.full or self._backlog.unwritten_size >= _MAX_UNWRITTEN:
            await self._progress.park()

    def begin(self) -> None:
        """Start writing. Until then the log can be dropped, as that of a cancelled start is."""
        self._writer = _WriterState.IDLE
        self._spool.register(self)
        self._write_soon()

    def expect_one_turn(self) -> None:
        """Let the entries share syncs and commits, since the lifetime is to end with its turn."""
        self._backlog.one_turn = True

    def add(self, entry: dict[str, object], *, checkpoint: bool = False) -> None:
        """Add an entry. Raises `TypeError` or `ValueError` if it is not JSON."""
        self._add(Unwritten(_record(entry, EntryRole.PLAIN, checkpoint)))

    def open_turn(self, turn_id: str, text: str, *, checkpoint: bool) -> Receipt:
        """Add a `prompt`. Its receipt says whether it reached the disk."""
        entry: dict[str, object] = {"type": "prompt", "turn_id": turn_id, "text": text}
        receipt = Receipt()
        self._add(Unwritten(_record(entry, EntryRole.PROMPT, checkpoint), turn_id, receipt))
        return receipt

    def close_turn(
        self,
        turn_id: str,
        stop_reason: str,
        exit_code: int | None,
        message: str | None,
        extra: Mapping[str, object] = MappingProxyType({}),
    ) -> None:
        """Add a `turn_end`. The fields in `extra` cannot replace the others."""
        entry: dict[str, object] = {"type": "turn_end", "turn_id": turn_id}
        entry |= {"stop_reason": stop_reason, "exit_code": exit_code}
        entry |= {"message": message} if message else {}
        entry |= {name: value for name, value in extra.items() if name not in entry}
        self._add(Unwritten(_record(entry, EntryRole.TURN_END), turn_id))

    def end(self, reason: str, message: str | None = None) -> None:
        """Add `lifetime_end`, after which nothing may be added."""
        entry: dict[str, object] = {"type": "lifetime_end", "reason": reason}
        entry |= {"message": message} if message else {}
        self._add(Unwritten(_record(entry, EntryRole.LIFETIME_END)))

    def _add(self, item: Unwritten) -> None:
        if self._backlog.end_is_due:
            self._progress.unpark_all()
        self._backlog.add(item)
        self._write_soon()

    def _write_soon(self) -> None:
        if self._writer is _WriterState.IDLE:
            self._writer = _WriterState.BUSY
            self._spool.nursery.start_soon(self._write_all)

    async def _write_all(self) -> None:
        while self._backlog.unwritten:
            if self._backlog.end_is_due:
                with trio.move_on_after(_WAIT_FOR_END):
                    await self._progress.park()
            if not await self.write():
                await trio.sleep(_RETRY_AFTER)
        if self._backlog.ended and (self.lost is not None or self.acked >= self.written):
            await self._retire()
        else:
            self._writer = _WriterState.IDLE

    async def write(self) -> bool:
        """Write all that has gathered, with one sync. Returns false if the disk refused."""
        backlog, size = self._backlog, 0
        try:
            if records := [item.record for item in backlog.unwritten]:
                append = partial(self._files.append, records, tuple(backlog.open_turns))
                size = await self._spool.disk.run(append)
        except OSError as error:
            self._refuse_prompts(as_refusal(error, "writing the runner's spool"))
            return False
        self._spool.write_errors.pop(self, None)
        receipts = backlog.mark_written(len(records), size, in_one_file=self._files.in_one_file)
        for receipt in receipts:
            receipt.settled.set()
        self._progress.unpark_all()
        self._spool.offer(self)
        return True

    def _refuse_prompts(self, refusal: CompassError) -> None:
        if not self._spool.write_errors:
            logger.error("%s; agents are paused until it can be written", refusal.message)
        self._spool.write_errors[self] = refusal
        for receipt in self._backlog.withdraw_prompts():
            receipt.refusal = refusal
            receipt.settled.set()
        # The writer needs something to retry with, or it would never see the disk recover.
        if not self._backlog.unwritten:
            self.add({"type": "notice", "message": f"prompts were refused: {refusal.message}"})
        self._progress.unpark_all()

    async def synced(self) -> None:
        """Wait until all that was added is on disk, or the disk has refused it."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._backlog.unwritten and self not in self._spool.write_errors:
            await self._progress.park()

    async def changed(self) -> None:
        """Wait until a write has ended, in success or failure, or entries are acknowledged."""
        await self._progress.park()

    async def worth_sending(self) -> None:
        """Wait while there is little to send, and nothing that a reader would be waiting for."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._backlog.can_linger:
            await self._progress.park()

    async def read(self, max_bytes: int) -> tuple[list[Record], int]:
        """Return the next records after `acked`, and a size to pass to `acknowledge`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._backlog.cached and self._backlog.disk_size <= max_bytes:
            return self._backlog.cached[:], self._backlog.disk_size
        return await self._spool.disk.run(partial(self._files.read, max_bytes))

    async def acknowledge(self, count: int, size: int) -> None:
        """Drop what the last `read` returned. If this is cancelled, those are sent again."""
        if not self._backlog.ends_after(count):  # Files that are about to be deleted need no mark.
            await self._spool.disk.run(partial(self._files.acknowledge, count, size))
        self._backlog.mark_acked(count, size)
        self._progress.unpark_all()
        if self._backlog.ends_after(0):
            self._write_soon()  # The writer retires the log.

    def lose(self, why: str) -> None:
        """Stop the agent and set the unsent entries aside, since the server will take no more."""
        if self.lost is None:
            self.lost = why
            if self._on_lost is not None:
                self._on_lost(why)
            self._write_soon()

    async def _retire(self) -> None:
        try:
            if self.acked < self.written:
                why = f"session {self.header.session_id}: {self.lost}"
                await self._spool.disk.run(partial(self._files.set_aside, why))
            else:
                await self._spool.disk.run(self._files.delete)
        except OSError as error:
            logger.warning("could not clean up the spool of %s: %s", self.header.session_id, error)
        self._spool.forget(self)
        self.retired.set()


def _record(entry: dict[str, object], role: EntryRole, checkpoint: bool = False) -> Record:
    return Record(replace_surrogates(codec.dumps(entry)), role, checkpoint)
