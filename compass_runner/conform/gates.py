"""Files through which a rule holds up, and watches, the scripts that the runner starts."""

from shlex import quote

import trio


class FileGates:
    """A script that passes the gate NAME leaves a mark, then waits while NAME is held.

    Deleting the folder opens every gate, so no script outlives the check.
    """

    def __init__(self, folder: trio.Path) -> None:
        self._folder = folder

    def script(self, name: str) -> str:
        """Shell text that passes a gate. `name` is ours, and may be a shell variable."""
        gate = f'{quote(str(self._folder))}/"{name}"'
        return f"echo >> {gate}.visits; while [ -e {gate}.held ]; do sleep 0.02; done"

    @property
    def setup(self) -> str:
        """The set-up script: each container has a gate of its own name."""
        failing = f'{quote(str(self._folder))}/"$COMPASS_CONTAINER".fail'
        return f"{self.script('$COMPASS_CONTAINER')}; [ ! -e {failing} ]"

    async def hold(self, *names: str) -> None:
        for name in names:
            await (self._folder / f"{name}.held").touch()

    async def release(self, *names: str) -> None:
        for name in names:
            await (self._folder / f"{name}.held").unlink()

    async def fail_setup(self, container: str) -> None:
        """Make its set-up script fail."""
        await (self._folder / f"{container}.fail").touch()

    async def visits(self, *names: str) -> int:
        """How many times scripts have come to these gates."""
        paths = [self._folder / f"{name}.visits" for name in names]
        return sum([(await path.stat()).st_size for path in paths if await path.exists()])
