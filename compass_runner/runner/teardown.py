"""`no-leaks`: deletes containers, and retries each deletion that fails.

A deletion can fail for the same reason as the provision that it rolls back, such as a lack of file
descriptors. What is left is no longer a container, but it still has the name and the disk space. So
it is remembered here until a later try succeeds: by the next command for that name, or by `retry`.
"""

import logging
from contextlib import suppress

import trio
from attrs import Factory, define

from .._clock import backoff
from ..engines.interface import Container
from ..git.workspaces import Workspaces
from ..protocol.errors import Code, CompassError, as_refusal

logger = logging.getLogger(__name__)

DESTROY_TIMEOUT = 120
_LONGEST_PAUSE = 60
_LAST_TRY = 5


@define
class _Unfinished:
    """A container whose deletion has begun and has not yet succeeded."""

    container: Container
    is_rollback: bool
    # Of two tries at once, the slower could delete a new container of the same name.
    lock: trio.Lock = Factory(trio.Lock)


class Teardowns:
    """The deletions that have begun and not yet succeeded."""

    def __init__(self, workspaces: Workspaces) -> None:
        self._workspaces = workspaces
        self._unfinished: dict[str, _Unfinished] = {}
        self._failed = trio.Event()

    @property
    def removals(self) -> set[str]:
        """The names of the provisioned containers that are not deleted yet."""
        return {name for name, each in self._unfinished.items() if not each.is_rollback}

    async def destroy(self, container: Container, *, is_rollback: bool = False) -> None:
        """Delete the container, even if cancelled. If this raises, it is tried again later."""
        self._unfinished[container.name] = _Unfinished(container, is_rollback)
        try:
            await self.finish(container.name)
        except CompassError as error:
            logger.warning("%s; the runner will try again", error.message)
            self._failed.set()
            raise

    async def finish(self, name: str) -> None:
        """Delete what is left under this name, if anything is, even if cancelled.

        Raises `CompassError` if it is still there.
        """
        with trio.move_on_after(DESTROY_TIMEOUT, shield=True):
            await self._try(name)
            return
        raise CompassError(Code.INTERNAL, f"{name} is not yet deleted after {DESTROY_TIMEOUT} s")

    async def _try(self, name: str) -> None:
        if unfinished := self._unfinished.get(name):
            async with unfinished.lock:
                if self._unfinished.get(name) is unfinished:
                    try:
                        await unfinished.container.destroy()
                        await self._workspaces.forget(name)
                    except Exception as error:
                        raise as_refusal(error, f"deleting {name}") from None
                    del self._unfinished[name]

    async def retry(self) -> None:
        """Retry failed deletions until cancelled, and then once more."""
        try:
            while True:
                await self._failed.wait()
                self._failed, failures = trio.Event(), 1
                while self._unfinished:
                    await trio.sleep(backoff(failures, 1, _LONGEST_PAUSE))
                    await self._try_all()
                    failures += 1
        finally:
            with trio.move_on_after(_LAST_TRY, shield=True):
                await self._try_all()

    async def _try_all(self) -> None:
        for name in list(self._unfinished):
            # Its first failure was logged.
            with trio.move_on_after(DESTROY_TIMEOUT), suppress(CompassError):
                await self._try(name)
