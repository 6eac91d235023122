"""An engine whose containers are dictionaries, and whose processes are Trio tasks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import trio

from ..engines.interface import Paths
from ..protocol.bundle import File
from ..protocol.errors import Code, CompassError
from ..protocol.fields import NAME
from .fake_shell import FakeProcess


class FakeContainer:
    """Most of its methods have no checkpoint. In the rig, the gate before each supplies one."""

    def __init__(self, engine: "FakeEngine", name: str, borrowed: Path | None) -> None:
        self._engine = engine
        self._processes: list[FakeProcess] = []
        self.name = name
        self.paths = Paths(*map(PurePosixPath, ("/workspace", "/home", "/files")))
        # Nothing can be made under the default, so a clone fails and touches no real folder.
        self.workspace = borrowed or Path(os.devnull, "workspace")
        #: The contents of each file, by its absolute path.
        self.files: dict[str, bytes] = {}
        self.committed = False

    @property
    def processes(self) -> list[FakeProcess]:
        """The processes that have not exited."""
        self._processes = [each for each in self._processes if not each.exited.is_set()]
        return self._processes

    async def spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> FakeProcess:
        basics = {"HOME": str(self.paths.home), "COMPASS_CONTAINER": self.name}
        process = FakeProcess(basics | dict(env), self.files, str(self.paths.workspace))
        self.processes.append(process)
        self._engine.nursery.start_soon(process.run, argv)
        return process

    async def put(self, name: str, data: bytes) -> None:
        self.files[str(self.paths.files / name)] = data

    async def append(self, name: str, data: bytes) -> None:
        self.files[str(self.paths.files / name)] += data

    async def put_tree(self, name: str, files: Mapping[str, File]) -> None:
        for path in files:
            if {"", ".", ".."}.intersection(path.split("/")):
                raise CompassError(Code.INVALID_ARGUMENT, f"{path!r} is not a plain relative path")
        root = f"{self.paths.files / name}/"
        for path in [each for each in self.files if each.startswith(root)]:
            del self.files[path]
        self.files.update({root + path: file.data for path, file in files.items()})

    async def commit(self) -> None:
        self.committed = True

    async def end_processes(self, grace: float) -> None:
        async with trio.open_nursery() as nursery:
            for process in self.processes:
                nursery.start_soon(process.end, grace)

    async def destroy(self) -> None:
        await self.end_processes(0)
        self._engine.containers.pop(self.name, None)


class FakeEngine:
    """Runs its processes as tasks in `nursery`."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.containers: dict[str, FakeContainer] = {}

    async def create(self, name: str, borrowed: Path | None = None) -> FakeContainer:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not NAME.allows(name):
            raise CompassError(Code.INVALID_ARGUMENT, f"a name is {NAME.expected}")
        assert name not in self.containers, f"container {name} was created twice"
        self.containers[name] = FakeContainer(self, name, borrowed)
        return self.containers[name]

    async def recover(self) -> list[FakeContainer]:
        for container in list(self.containers.values()):
            await container.end_processes(0)
            if not container.committed:
                del self.containers[container.name]
        return list(self.containers.values())
