"""Every log that the server has not wholly acknowledged."""

import logging
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio

from ...protocol.errors import Code, CompassError
from . import segments
from .backlog import Backlog
from .disk import Disk
from .log import LifetimeLog
from .segments import Header, Recovered, Segments

logger = logging.getLogger(__name__)


class Spool:
    """Keeps the logs' files in `folder`, and their writer tasks in `nursery`."""

    def __init__(self, folder: Path, disk: Disk, limit: int, nursery: trio.Nursery) -> None:
        self._folder = folder
        self._ordinal = 0
        self._offered: dict[LifetimeLog, None] = {}
        self._uploader = trio.lowlevel.ParkingLot()
        self.disk = disk
        self.limit = limit
        self.nursery = nursery
        # Each session's logs, oldest first. Only the oldest may be uploaded.
        self.logs: dict[str, list[LifetimeLog]] = {}
        # The logs whose last write the disk refused.
        self.write_errors: dict[LifetimeLog, CompassError] = {}

    @property
    def unsent(self) -> int:
        """How many entries are on disk and not acknowledged."""
        return sum(log.written - log.acked for logs in self.logs.values() for log in logs)

    async def recover(self) -> list[Header]:
        """Take over an earlier runner's files. Returns the lifetimes that died with it."""
        died = []
        for found in await self.disk.run(partial(segments.recover, self.disk, self._folder)):
            self._ordinal = found.segments.ordinal
            if found.usable:
                self._continue(found)
            if not found.ended:
                died.append(found.segments.header)
        return died

    def _continue(self, found: Recovered) -> None:
        files = found.segments
        backlog = Backlog(files.written, files.acked, found.backlog, found.open_turns, found.ended)
        log = LifetimeLog(self, files, backlog)
        if not found.ended:
            for turn_id in found.open_turns:
                message = "the runner died during this turn"
                log.close_turn(turn_id, "error", None, message, {"cause": "runner"})
            log.end("error", "the runner died")
        log.begin()

    def new_log(
        self,
        session_id: str,
        container_name: str,
        agent: str,
        on_lost: Callable[[str], None] | None = None,
    ) -> LifetimeLog:
        """Return an empty log, which the spool knows nothing of until its `begin` is called."""
        self._ordinal += 1
        header = Header(segments.VERSION, session_id, container_name, agent, secrets.token_hex(8))
        files = Segments(self.disk, self._folder, self._ordinal, header)
        return LifetimeLog(self, files, Backlog(), on_lost)

    def check_writable(self) -> None:
        """Raise the disk's error for as long as it refuses writes."""
        for refusal in self.write_errors.values():
            raise refusal.copy()

    def register(self, log: LifetimeLog) -> None:
        """Queue a log behind its session's earlier ones."""
        self.logs.setdefault(log.header.session_id, []).append(log)

    def forget(self, log: LifetimeLog) -> None:
        """Drop a log that has been retired, and offer its session's next one."""
        self._offered.pop(log, None)
        logs = self.logs[log.header.session_id]
        logs.remove(log)
        if logs:
            self.offer(logs[0])
        else:
            del self.logs[log.header.session_id]

    def offer(self, log: LifetimeLog) -> None:
        """Tell the uploader that this log may have something to send."""
        if self.logs[log.header.session_id][0] is log:
            self._offered[log] = None
            self._uploader.unpark_all()

    async def take_offered(self) -> list[LifetimeLog]:
        """Wait until some logs have been offered since the last call, and return them."""
        while not self._offered:
            await self._uploader.park()
        offered, self._offered = self._offered, {}
        return list(offered)

    async def drained(self, session_id: str) -> None:
        """Wait until nothing of the session's earlier lifetimes is left to send."""
        while logs := self.logs.get(session_id):
            await logs[-1].retired.wait()

    async def wait_until_written(self) -> None:
        """Wait for as long as the disk has no space for entries, which an exit would lose."""
        if full := self._short_of_space():
            logger.error(
                "%d transcript entries cannot be written; waiting until there is space for them."
                " A second signal stops at once, and loses them",
                sum(log.unwritten for log in full),
            )
        while full := self._short_of_space():
            await full[0].changed()

    def _short_of_space(self) -> list[LifetimeLog]:
        errors = self.write_errors.items()
        return [log for log, error in errors if error.code == Code.RESOURCE_EXHAUSTED]

    async def write_last(self) -> None:
        """Write what cancelled writers left in memory. Call it after the nursery has closed."""
        for logs in self.logs.values():
            for log in logs:
                await log.write()
        for log, refusal in self.write_errors.items():
            lost = f"the last {log.unwritten} transcript entries of {log.header.session_id}"
            logger.error("%s are lost: %s", lost, refusal.message)
