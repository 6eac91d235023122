"""`gapless`: entries are synced to disk before they are sent, and kept until acknowledged."""

import logging
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import trio
from attrs import Factory, define

from ...protocol import codec
from ...protocol.errors import CompassError, as_refusal
from ...protocol.limits import KiB, MiB
from . import segments
from .disk import Disk
from .segments import EntryRole, Header, Record, Segments

logger = logging.getLogger(__name__)

_MAX_UNWRITTEN = 1 * MiB
_MAX_IN_HAND = 4 * KiB
_RETRY_AFTER = 0.5


@define
class Receipt:
    """Says when an entry is on disk, or that it was withdrawn because the disk refused it."""

    settled: trio.Event = Factory(trio.Event)
    refusal: CompassError | None = None


class _Unwritten(NamedTuple):
    record: Record
    turn_id: str = ""
    receipt: Receipt | None = None


class LifetimeLog:
    """One lifetime's entries, from the agent to the server's acknowledgement.

    Adding an entry never waits or fails, so there is always room for the entries that end a turn
    or a lifetime. Whoever reads from the agent waits for `room()` first.
    """

    def __init__(self, spool: "Spool", files: Segments) -> None:
        self._spool = spool
        self._files = files
        self._unwritten: list[_Unwritten] = []
        self._unwritten_size = 0
        self._backlog = 0
        # The whole backlog while it is small, so that it need not be read back; otherwise empty.
        self._in_hand: list[Record] = []
        self._open_turns: dict[str, None] = {}
        self._progress = trio.lowlevel.ParkingLot()
        self._begun = self._writing = self._ended = False
        self.header = files.header
        self.written, self.acked = files.written, files.acked
        # Why the server will take no more of it, once that is so.
        self.lost: str | None = None
        self.on_lost: Callable[[str], None] = lambda why: None
        self.gone = trio.Event()

    @property
    def full(self) -> bool:
        return self._backlog + self._unwritten_size >= self._spool.limit

    async def room(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while self.full or self._unwritten_size >= _MAX_UNWRITTEN:
            await self._progress.park()

    def begin(self) -> None:
        """Start writing. Until now the log could be forgotten, as a cancelled start's is."""
        self._begun = True
        self._spool.logs.setdefault(self.header.session_id, []).append(self)
        self._write_soon()

    def add(self, entry: dict[str, object], *, checkpoint: bool = False) -> None:
        self._add(_Unwritten(_record(entry, EntryRole.PLAIN, checkpoint)))

    def open_turn(self, turn_id: str, text: str, *, checkpoint: bool) -> Receipt:
        entry: dict[str, object] = {"type": "prompt", "turn_id": turn_id, "text": text}
        receipt = Receipt()
        self._add(_Unwritten(_record(entry, EntryRole.PROMPT, checkpoint), turn_id, receipt))
        return receipt

    def close_turn(
        self,
        turn_id: str,
        stop_reason: str,
        exit_code: int | None,
        message: str | None,
        extra: Mapping[str, object] = MappingProxyType({}),
    ) -> None:
        entry: dict[str, object] = {"type": "turn_end", "turn_id": turn_id}
        entry |= {"stop_reason": stop_reason, "exit_code": exit_code}
        entry |= {"message": message} if message else {}
        entry |= {name: value for name, value in extra.items() if name not in entry}
        self._add(_Unwritten(_record(entry, EntryRole.TURN_END), turn_id))

    def end(self, reason: str, message: str | None = None) -> None:
        entry: dict[str, object] = {"type": "lifetime_end", "reason": reason}
        entry |= {"message": message} if message else {}
        self._add(_Unwritten(_record(entry, EntryRole.LIFETIME_END)))
        self._ended = True

    def _add(self, item: _Unwritten) -> None:
        if self._ended:
            raise RuntimeError("nothing may follow lifetime_end")
        self._unwritten.append(item)
        self._unwritten_size += len(item.record.json)
        self._write_soon()

    def _write_soon(self) -> None:
        if self._begun and not self._writing:
            self._writing = True
            self._spool.nursery.start_soon(self._write_all)

    async def _write_all(self) -> None:
        while self._unwritten:
            if not await self.write():
                await trio.sleep(_RETRY_AFTER)
        self._writing = False
        await self._retire_if_done()

    async def write(self) -> bool:
        """Group commit: one sync for all that has gathered. False if the disk refused."""
        group = self._unwritten[:]
        open_turns = dict(self._open_turns)
        records = [item.record for item in group]
        for record, turn_id, _ in group:
            if record.role == EntryRole.PROMPT:
                open_turns[turn_id] = None
            elif record.role == EntryRole.TURN_END:
                open_turns.pop(turn_id, None)
        try:
            if records:
                append = partial(self._files.append, records, tuple(self._open_turns))
                size = await self._spool.disk.run(append)
                self._backlog += size
        except OSError as error:
            self._withdraw_prompts(as_refusal(error, "writing the runner's spool"))
            return False
        self._spool.trouble.pop(self, None)
        del self._unwritten[: len(group)]
        self._unwritten_size -= sum(len(item.record.json) for item in group)
        self._open_turns = open_turns
        whole = len(self._in_hand) == self.written - self.acked
        small = self._backlog <= _MAX_IN_HAND and self._files.in_one_file
        self._in_hand = self._in_hand + records if whole and small else []
        self.written += len(records)
        for item in group:
            if item.receipt is not None:
                item.receipt.settled.set()
        self._progress.unpark_all()
        self._spool.offer(self)
        return True

    def _withdraw_prompts(self, refusal: CompassError) -> None:
        # Entries are numbered only as they are written, so taking these out leaves no hole.
        if not self._spool.trouble:
            logger.error("%s; agents are paused until it can be written", refusal.message)
        self._spool.trouble[self] = refusal
        withdrawn = set()
        for _, turn_id, receipt in self._unwritten:
            if receipt is not None:
                withdrawn.add(turn_id)
                receipt.refusal = refusal
                receipt.settled.set()
        # A turn that was cancelled early has its `turn_end` here too.
        self._unwritten = [item for item in self._unwritten if item.turn_id not in withdrawn]
        self._unwritten_size = sum(len(item.record.json) for item in self._unwritten)
        if not self._unwritten:  # Something to keep trying with, or we would never see it recover.
            self.add({"type": "notice", "message": f"prompts were refused: {refusal.message}"})
        self._progress.unpark_all()

    async def synced(self) -> None:
        """Wait until all that was added is on disk, or the disk has refused it."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._unwritten and self not in self._spool.trouble:
            await self._progress.park()

    async def pressing(self) -> None:
        """Wait while there is little to send, and nothing that a reader would be waiting for."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._in_hand and all(
            record.role == EntryRole.PROMPT or seq == 1  # The first is `lifetime_start`.
            for seq, record in enumerate(self._in_hand, self.acked + 1)
        ):
            await self._progress.park()

    async def read(self, max_bytes: int) -> tuple[list[Record], int]:
        """The records after `acked`, and a size to pass to `acknowledge`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._in_hand and self._backlog <= max_bytes:
            return self._in_hand[:], self._backlog
        return await self._spool.disk.run(partial(self._files.read, max_bytes))

    async def acknowledge(self, count: int, size: int) -> None:
        last = self._ended and not self._unwritten and self.acked + count == self.written
        if not last:  # Files that are about to be deleted need no mark.
            await self._spool.disk.run(partial(self._files.acknowledge, count, size))
        del self._in_hand[:count]
        self.acked += count
        self._backlog -= size
        self._progress.unpark_all()
        if self._ended and self.acked >= self.written:
            self._write_soon()  # It retires in the spool's nursery, where no lost link cancels it.

    def lose(self, why: str) -> None:
        """The server will take no more: stop the agent, and keep what is unsent aside."""
        if self.lost is None:
            self.lost = why
            self.on_lost(why)
            self._write_soon()

    async def _retire_if_done(self) -> None:
        if not self._ended or (self.lost is None and self.acked < self.written):
            return
        self._writing = True  # For good: nothing follows `lifetime_end`.
        try:
            if self.acked < self.written:
                why = f"session {self.header.session_id}: {self.lost}"
                await self._spool.disk.run(partial(self._files.set_aside, why))
            else:
                await self._spool.disk.run(self._files.delete)
        except OSError as error:
            logger.warning("could not tidy the spool of %s: %s", self.header.session_id, error)
        self._spool.forget(self)

    def _pick_up(self, found: segments.Recovered) -> None:
        self._backlog, self._open_turns, self._ended = found.backlog, found.open_turns, found.ended
        if not found.ended:
            for turn_id in found.open_turns:
                message = "the runner died during this turn"
                self.close_turn(turn_id, "error", None, message, {"cause": "runner"})
            self.end("error", "the runner died")
        self.begin()
        self._spool.offer(self)


def _record(entry: dict[str, object], role: EntryRole, checkpoint: bool = False) -> Record:
    text = codec.dumps(entry)
    if not text.isascii():
        text = text.encode(errors="replace").decode()  # A lone surrogate could never be sent.
    return Record(text, role, checkpoint)


class Spool:
    """Every log that the server has not wholly acknowledged."""

    def __init__(self, folder: Path, disk: Disk, limit: int, nursery: trio.Nursery) -> None:
        self._folder = folder
        self._ordinal = 0
        self.disk = disk
        self.limit = limit
        self.nursery = nursery
        # By session, oldest first. Only the oldest may be uploaded.
        self.logs: dict[str, list[LifetimeLog]] = {}
        self.trouble: dict[LifetimeLog, CompassError] = {}
        self.on_sendable: Callable[[LifetimeLog], None] | None = None

    async def recover(self) -> list[Header]:
        """Take over an earlier runner's files. Returns the lifetimes that died with it."""
        died = []
        for found in await self.disk.run(partial(segments.recover, self.disk, self._folder)):
            self._ordinal = found.segments.ordinal
            if found.usable:
                LifetimeLog(self, found.segments)._pick_up(found)
            if not found.ended:
                died.append(found.segments.header)
        return died

    def new_log(self, session_id: str, container_name: str, agent: str) -> LifetimeLog:
        self._ordinal += 1
        header = Header(segments.VERSION, session_id, container_name, agent, secrets.token_hex(8))
        return LifetimeLog(self, Segments(self.disk, self._folder, self._ordinal, header))

    def check_writable(self) -> None:
        """Refuse new work while the disk does."""
        for refusal in self.trouble.values():
            raise CompassError(refusal.code, refusal.message)

    def offer(self, log: LifetimeLog) -> None:
        """Tell the uploader, if there is one, that this log may have something to send."""
        if self.on_sendable is not None and self.logs[log.header.session_id][0] is log:
            self.on_sendable(log)

    def forget(self, log: LifetimeLog) -> None:
        line = self.logs[log.header.session_id]
        line.remove(log)
        if line:
            self.offer(line[0])
        else:
            del self.logs[log.header.session_id]
        log.gone.set()

    async def drained(self, session_id: str) -> None:
        """Wait until nothing of the session's earlier lifetimes is left to send."""
        while line := self.logs.get(session_id):
            await line[-1].gone.wait()

    async def write_last(self) -> None:
        """Write what cancelled writers left in memory. For after the nursery has closed."""
        for line in self.logs.values():
            for log in line:
                await log.write()
