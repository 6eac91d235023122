"""Sends the spool to the server, for as long as one link lasts.

Each log with something to send gets a task, which has one commit in flight at a time and retries
until it is acknowledged. An entry's idempotency key is the same each time, so the server stores it
once. The size of a commit follows the speed of the link.
"""

import json
import logging

import trio

from ..._clock import backoff
from ...link.errors import ConnectionLost
from ...link.link import Link
from ...protocol import codec
from ...protocol.calls import CommitTranscript, NewEntry
from ...protocol.errors import Code, CompassError
from ...protocol.limits import KiB
from ..uplink import CALL_TIMEOUT
from .log import LifetimeLog
from .segments import EntryRole, Record
from .spool import Spool

logger = logging.getLogger(__name__)

_MIN_COMMIT, _MAX_COMMIT = 4 * KiB, 128 * KiB
_QUICK = 0.25  # A commit that is answered within this many seconds may be followed by larger.
_SLOWEST_LINK = 4 * KiB  # Bytes per second.
_FINAL = (Code.PERMISSION_DENIED, Code.INVALID_ARGUMENT)


class Uploader:
    """Sends the spool's entries over one link, and retries the commits that fail."""

    def __init__(self, spool: Spool, link: Link, linger: float = 0) -> None:
        self._spool = spool
        self._link = link
        self._linger = linger
        self._busy: set[LifetimeLog] = set()
        # What is in the socket's buffer is ahead of the next result, whatever the writer prefers.
        # So few commits are in flight, and they shrink when the link is slow.
        self._window = trio.CapacityLimiter(16)
        self._commit_size = 16 * KiB
        self._in_flight = 0

    async def run(self) -> None:
        """Upload until cancelled."""
        async with trio.open_nursery() as nursery:
            offered = [logs[0] for logs in self._spool.logs.values()]
            while True:
                for log in offered:
                    if log not in self._busy:
                        self._busy.add(log)
                        nursery.start_soon(self._upload, log)
                offered = await self._spool.take_offered()

    async def _upload(self, log: LifetimeLog) -> None:
        # A short turn's start, prompt and end then cost the server one commit instead of three.
        with trio.move_on_after(self._linger):
            await log.worth_sending()
        failures = 0
        while log.acked < log.written and log.lost is None:
            try:
                async with self._window:
                    records, size = await log.read(self._commit_size)
                    await self._store(log, records)
                await log.acknowledge(len(records), size)
                failures = 0
            except (ValueError, FileNotFoundError) as damage:
                log.lose(f"its spool cannot be read: {damage}")
                # Its ends will never be sent. The server writes them when we enroll without it.
                await log.retired.wait()
                self._link.fail(ConnectionLost(f"a spool file is damaged: {damage}"))
            except (CompassError, OSError) as error:
                if isinstance(error, CompassError) and error.code in _FINAL:
                    log.lose(f"the server takes no more of its transcript ({error})")
                    break
                failures += 1
                if failures == 1:
                    logger.warning("retrying a commit of %s: %s", log.header.session_id, error)
                await trio.sleep(backoff(failures, 0.05, 5))
        self._busy.remove(log)

    async def _store(self, log: LifetimeLog, records: list[Record]) -> None:
        nonce = log.header.nonce
        entries = [
            NewEntry(seq, record.json, f"{nonce}-{seq}", record.checkpoint)
            for seq, record in enumerate(records, log.acked + 1)
        ]
        if await self._commit(log, entries) is None:
            return
        # The refusal does not say which entry can never be stored, so offer them one by one.
        for entry, record in zip(entries, records, strict=True):
            if refusal := await self._commit(log, [entry]):
                key = f"{entry.idempotency_key}-marker"
                marker = NewEntry(entry.entry_seq, _marker(record, refusal), key, False)
                if refusal := await self._commit(log, [marker]):
                    raise refusal

    async def _commit(self, log: LifetimeLog, entries: list[NewEntry]) -> CompassError | None:
        """Send one commit. Returns an `INVALID_ARGUMENT` error, and raises any other."""
        commit = CommitTranscript(log.header.session_id, tuple(entries))
        began, allowed = trio.current_time(), self._commit_size
        sent = sum(len(entry.entry_json) for entry in entries)
        self._in_flight += sent
        # It queues behind the other commits, and giving up on it would send it twice.
        with trio.move_on_after(CALL_TIMEOUT + self._in_flight / _SLOWEST_LINK):
            try:
                await self._link.call(commit, bulk=True)
            except CompassError as error:
                if error.code == Code.INVALID_ARGUMENT:
                    return error
                raise
            finally:
                self._in_flight -= sent
            took = trio.current_time() - began
            if took < _QUICK:  # A small commit is quick on any link.
                # It more than doubles, or a second entry as large as the first would never fit.
                self._commit_size = min(max(self._commit_size, 5 * sent // 2), _MAX_COMMIT)
            else:
                # Scale the limit that it was sent under, so that commits which were late together
                # shrink it only once.
                fitting = int(allowed * _QUICK / took)
                self._commit_size = max(min(self._commit_size, fitting), _MIN_COMMIT)
            return None
        self._commit_size = _MIN_COMMIT
        raise CompassError(Code.UNAVAILABLE, "the server did not answer")


def _marker(record: Record, refusal: CompassError) -> str:
    """Return what replaces a refused entry. An end stays an end, or its turn would never close."""
    entry = json.loads(record.json)
    marker = {"type": "unstorable", "was": entry["type"], "message": refusal.message[:500]}
    if record.role in (EntryRole.TURN_END, EntryRole.LIFETIME_END):
        kept = ("type", "turn_id", "stop_reason", "exit_code", "cause", "reason")
        marker |= {key: entry[key] for key in kept if key in entry}
    return codec.dumps(marker)
