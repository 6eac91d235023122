"""The entries of one lifetime that the server has not acknowledged. This module does no I/O.

    1 … acked            stored by the server
    acked + 1 … written  on disk, and waiting to be sent
    unwritten            only in memory, and not numbered yet

An entry gets its number when it is written. So a prompt that the disk refuses can be withdrawn
without leaving a hole.
"""

from typing import NamedTuple

import trio
from attrs import Factory, define

from ...protocol.errors import CompassError
from ...protocol.limits import KiB
from .segments import EntryRole, Record

_MAX_CACHED = 4 * KiB


@define
class Receipt:
    """Says when a prompt is on disk, or that it was withdrawn because the disk refused it."""

    settled: trio.Event = Factory(trio.Event)
    refusal: CompassError | None = None


class Unwritten(NamedTuple):
    """An entry that is not on disk yet."""

    record: Record
    # A `prompt` and a `turn_end` have the id of their turn, and a `prompt` has a receipt.
    turn_id: str = ""
    receipt: Receipt | None = None


@define
class Backlog:
    """Counts what is in each stage. `LifetimeLog` does the I/O, and then reports it here."""

    written: int = 0
    acked: int = 0
    # The bytes on disk that are not acknowledged.
    disk_size: int = 0
    # The turns whose `prompt` is on disk, and whose `turn_end` is not.
    open_turns: dict[str, None] = Factory(dict)
    # Whether `lifetime_end` has been added.
    ended: bool = False
    # Whether the lifetime is to end as soon as it has no turn left.
    one_turn: bool = False
    unwritten: list[Unwritten] = Factory(list)
    unwritten_size: int = 0
    # All that waits to be sent, if that is little, so that it need not be read back. Else nothing.
    cached: list[Record] = Factory(list)

    @property
    def can_linger(self) -> bool:
        """Whether there is little to send, and nothing that a reader would be waiting for."""
        if self.one_turn and self.cached and not self.acked:  # All of it may fit in one commit.
            return self.cached[-1].role != EntryRole.LIFETIME_END
        return bool(self.cached) and all(
            record.role == EntryRole.PROMPT or seq == 1  # The first is `lifetime_start`.
            for seq, record in enumerate(self.cached, self.acked + 1)
        )

    @property
    def end_is_due(self) -> bool:
        """Whether all that is unwritten is a `turn_end`, and `lifetime_end` is about to follow."""
        return (
            self.one_turn
            and len(self.open_turns) == len(self.unwritten) == 1
            and self.unwritten[0].record.role == EntryRole.TURN_END
        )

    def ends_after(self, count: int) -> bool:
        """Return whether nothing would be left, ever, if `count` more were acknowledged."""
        return self.ended and not self.unwritten and self.acked + count >= self.written

    def add(self, item: Unwritten) -> None:
        if self.ended:
            raise RuntimeError("nothing may follow lifetime_end")
        self.unwritten.append(item)
        self.unwritten_size += len(item.record.json)
        self.ended = item.record.role == EntryRole.LIFETIME_END

    def mark_written(self, count: int, size: int, *, in_one_file: bool) -> list[Receipt]:
        """Number the oldest `count` entries, which took `size` bytes. Returns their receipts."""
        group, self.unwritten = self.unwritten[:count], self.unwritten[count:]
        for record, turn_id, _ in group:
            self.unwritten_size -= len(record.json)
            if record.role == EntryRole.PROMPT:
                self.open_turns[turn_id] = None
            elif record.role == EntryRole.TURN_END:
                self.open_turns.pop(turn_id, None)
        self.disk_size += size
        whole = len(self.cached) == self.written - self.acked
        # One acknowledgement cannot cover two files.
        small = self.disk_size <= _MAX_CACHED and in_one_file
        self.cached = self.cached + [item.record for item in group] if whole and small else []
        self.written += count
        return [item.receipt for item in group if item.receipt is not None]

    def withdraw_prompts(self) -> list[Receipt]:
        """Drop every prompt that is not on disk, and return their receipts."""
        withdrawn = {item.turn_id: item.receipt for item in self.unwritten if item.receipt}
        # A turn that was cancelled early has its `turn_end` here too.
        self.unwritten = [item for item in self.unwritten if item.turn_id not in withdrawn]
        self.unwritten_size = sum(len(item.record.json) for item in self.unwritten)
        return list(withdrawn.values())

    def mark_acked(self, count: int, size: int) -> None:
        del self.cached[:count]
        self.acked += count
        self.disk_size -= size
