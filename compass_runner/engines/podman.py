"""The Podman engine: a container is a folder, mounted into a confined Podman container.

All persistent state is in the folder. The Podman container has a read-only root and is disposable:
to end every process we remove it, and the next spawn makes another. So a reboot, a `podman prune`
and a change of options need no code of their own.

Podman cannot add a mount to a running container, and `share` is called after `create`. So the first
Podman container starts at the first spawn, or else at `commit`. Either way, a provision learns
whether it can start.

With `allow_hosts` a Podman container has no network, and a `host_proxy` listens on its loopback.
That loopback goes with the Podman container, so a spawn gives the proxy a listener if it has none.
"""

import hashlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import trio

from ..protocol.errors import Code, CompassError
from . import netns, tags
from .folder import Folder
from .folder_container import FolderContainer, Folders
from .interface import Container, Paths, Process
from .linux import require_linux
from .podman_cli import TIMEOUT, PodmanOptions, confinement, mount, podman, remove, require_image
from .podman_exec import Exec, command_line

if TYPE_CHECKING:
    from .host_proxy import HostProxy

with suppress(ImportError):  # Without it, `require_linux` refuses to make an engine.
    import fcntl

__all__ = ["PodmanEngine", "PodmanOptions"]

logger = logging.getLogger(__name__)

_PATHS = Paths(*map(PurePosixPath, ("/workspace", "/home/agent", "/compass")))
_SHARED = PurePosixPath("/compass-shared")
# A shell that waits reaps every orphan, and `--init` would need catatonit on the machine.
_INIT = "while :; do sleep 86400 & wait; done"


class PodmanEngine:
    """An engine whose containers are confined Podman containers. It needs Linux and Podman 4.3.

    `root` is the folder that holds each container's workspace and home. It is made when first
    needed, and only one runner may use it at a time. Its path also labels this engine's containers
    in Podman, so that `recover` removes no others. `options` names the image and the limits; an
    image's name alone means `PodmanOptions(image)`. Images are never pulled.

    A runner calls its `engine` argument with the folder, so bind the options first::

        engine=lambda root: PodmanEngine(root, PodmanOptions("my-image", network="none"))

    Making one does not call Podman; `check` tries a container. Raises
    `CompassError` on a system other than Linux.
    """

    def __init__(self, root: str | os.PathLike[str], options: PodmanOptions | str) -> None:
        require_linux("Podman")
        self._folders = Folders(Path(root).absolute())
        self._options = PodmanOptions(options) if isinstance(options, str) else options
        self._id = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:16]

    async def check(self) -> None:
        """Run a trial container. Raises `FAILED_PRECONDITION`, with the fix, if that fails."""
        if self._options.allow_hosts:
            from .host_proxy import check_hosts

            check_hosts(self._options.allow_hosts)
        await require_image(self._options.image)
        flags = confinement(self._options, (0, 0) if os.geteuid() == 0 else None)
        trial = ("--", self._options.image, "-c", "sleep 0")
        done = await podman("run a container", "run", "--rm", _label(self._id), *flags, *trial)
        # Podman may warn, for example, that it cannot apply the limits.
        if warning := done.stderr.decode(errors="replace").strip():
            logger.warning("Podman says: %s", warning)

    async def create(self, name: str, borrowed: Path | None = None) -> Container:
        """Make a container. If this fails or is cancelled, nothing is left."""
        await require_image(self._options.image)
        folder = await self._folders.create(name, borrowed)
        container = _PodmanContainer(folder, self._options, self._id)
        try:
            await container.prepare()
            await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            with trio.move_on_after(TIMEOUT, shield=True):
                await self._folders.discard(folder)
            raise
        return container

    async def recover(self) -> Sequence[Container]:
        """Remove an earlier runner's Podman containers, and return its committed containers.

        Each gets a new Podman container at its next spawn. What cannot be cleaned up is logged.
        """

        async def end_orphans(folder: Folder) -> None:
            try:
                async with _start_lock(folder):
                    await tags.end(tags.of_container(folder.tag), tags.ORPHAN_GRACE)
            except (OSError, CompassError) as error:
                logger.error("could not end the processes of %s: %s", folder.path, error)

        folders = await Folder.find_all(self._folders.root)
        async with trio.open_nursery() as nursery:
            for folder in folders:
                nursery.start_soon(end_orphans, folder)
        try:
            ours = f"--filter=label=compass-runner.owner={self._id}"
            listed = await podman("list containers", "ps", "--all", "--quiet", ours)
            if found := listed.stdout.decode().split():
                await remove(*found)
        except CompassError as error:
            logger.error("could not reclaim an earlier runner's containers: %s", error)
        for folder in folders:
            if not folder.committed:
                await self._folders.discard(folder)
        return [
            _PodmanContainer(each, self._options, self._id) for each in folders if each.committed
        ]


def _label(engine_id: str) -> str:
    return f"--label=compass-runner.owner={engine_id}"


def shared_path(folder: Path) -> PurePosixPath:
    """Return where a container sees a shared folder: at the same path, unless that is in the way.

    Workspaces store the result, so it must stay the same in later versions.
    """
    path, own = PurePosixPath(folder), (_PATHS.workspace, _PATHS.home, _PATHS.files, _SHARED)
    is_inside = any(path.is_relative_to(each) for each in own)
    hides = any(each.is_relative_to(path) for each in (*own, PurePosixPath("/tmp")))
    if is_inside or hides:
        return _SHARED / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    return path


def _resolve_readable(folder: Path, user: int, group: int) -> Path:
    """Return the real path of a folder. Raises unless its mode lets this user or group read it.

    The runner may read more than its containers, which have no capabilities and only one group.
    """
    found = folder.stat()
    needed = 0o500 if found.st_uid == user else 0o050 if found.st_gid == group else 0o005
    if found.st_mode & needed != needed:
        raise CompassError(
            Code.FAILED_PRECONDITION,
            f"a container could not read {folder}; run the runner as its owner, "
            "or let others read it with `chmod -R o+rX`",
        )
    return folder.resolve()


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@asynccontextmanager
async def _start_lock(folder: Folder) -> AsyncIterator[int]:
    """Lock the folder, and give the descriptor that holds the lock.

    `podman run` gets that descriptor as its stdin, and so holds the lock too. It outlives a killed
    runner. Without the lock, the next runner could list containers before it had finished, and miss
    one.
    """
    fd = await trio.to_thread.run_sync(os.open, folder.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _try_lock(fd):
            logger.info("waiting for Podman to finish starting %s", folder.path.name)
            with trio.move_on_after(TIMEOUT):
                while not _try_lock(fd):  # noqa: ASYNC110 - a lock gives no event
                    await trio.sleep(0.05)
        yield fd
        fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)


class _PodmanContainer(FolderContainer):
    """A Podman container, and the runner's folder that holds its files."""

    def __init__(self, folder: Folder, options: PodmanOptions, engine_id: str) -> None:
        super().__init__(folder)
        self.paths = _PATHS
        self._options = options
        self._engine_id = engine_id
        self._podman_name = f"compass-{self.name}-{engine_id[:8]}-{folder.tag:x}"
        self._env = {"HOME": str(_PATHS.home), "COMPASS_CONTAINER": self.name}
        self._owner: tuple[int, int] | None = None
        self._processes: set[Exec] = set()
        # This is held to start a process or to end them all, so that no new process is missed.
        self._lock = trio.Lock()
        self._may_exist = False
        self._proxy: HostProxy | None = None

    async def prepare(self) -> None:
        """Check the workspace. If we are root, its owner becomes the container's user."""
        folder = self._folder
        if not await trio.Path(folder.workspace).is_dir():
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"{folder.workspace} is gone; remove the container and provision it again",
            )
        if os.geteuid() == 0:
            self._owner = await folder.give_to_workspace_owner()

    async def share(self, folders: Sequence[Path]) -> Sequence[PurePosixPath]:
        ids = self._owner or (os.geteuid(), os.getegid())
        real = await trio.to_thread.run_sync(
            lambda: [_resolve_readable(each, *ids) for each in folders]
        )
        async with self._lock:
            if not set(real).issubset(self._folder.shared):
                if self._may_exist:
                    raise CompassError(
                        Code.FAILED_PRECONDITION,
                        f"folders can be shared with {self.name} only before its first process",
                    )
                await self._folder.record_shared(real)
        return [shared_path(each) for each in real]

    async def commit(self) -> None:
        async with self._lock:
            if not (self._may_exist or self._folder.committed):
                await self._start()
        await super().commit()

    async def _shared_mounts(self) -> list[str]:
        mounts = []
        for path in self._folder.shared:
            if await trio.to_thread.run_sync(os.path.isdir, path):
                # A mount below the folder would stay writable, so none is passed on.
                mounts.append(mount(path, shared_path(path), "ro=true", "bind-nonrecursive"))
            else:
                logger.warning("%s is gone, so %s starts without it", path, self.name)
        return mounts

    async def _start(self) -> None:
        """Start the Podman container, replacing any that has its name."""
        folder = self._folder
        await self.prepare()
        shared = await self._shared_mounts()
        if self._proxy:
            self._proxy.stop()  # Its listener is in the old container's network.
        async with _start_lock(folder) as lock:
            self._may_exist = True
            await podman(
                "start a container",
                *("run", "--detach", "--replace", f"--name={self._podman_name}"),
                _label(self._engine_id),
                f"--label=compass-runner.container={self.name}",
                *confinement(self._options, self._owner),
                mount(folder.workspace.absolute(), _PATHS.workspace),
                mount(folder.home, _PATHS.home),
                mount(folder.files, _PATHS.files, "ro=true"),
                *shared,
                f"--workdir={_PATHS.workspace}",
                *("--", self._options.image, "-c", _INIT),
                stdin=lock,
            )

    def _require_present(self) -> None:
        if self._destroyed:
            raise CompassError(Code.NOT_FOUND, f"the container {self.name} was removed")

    async def _pid(self) -> int:
        """Return the runner's id for the container's process 1, or 0 if it is not running."""
        ours = f"--filter=name={self._podman_name}"
        return int((await podman("list containers", "ps", ours, "--format={{.Pid}}")).stdout or 0)

    async def listen(self) -> trio.SocketListener:
        async with self._lock:
            self._require_present()
            if not (self._may_exist and (pid := await self._pid())):
                await self._start()
                pid = await self._pid()
            return await netns.listen(pid)

    @asynccontextmanager
    async def open_proxy(self, on_refusal: Callable[[str], None]) -> AsyncIterator[None]:
        if self._options.allow_hosts is None:
            yield
            return
        from .host_proxy import open_proxy

        try:
            async with open_proxy(self._options.allow_hosts, on_refusal) as self._proxy:
                yield
        finally:
            self._proxy = None

    async def _start_proxy(self, proxy: "HostProxy") -> None:
        pid, listeners = await self._pid(), {}
        async with AsyncExitStack() as unless_all_listen:
            for port in {proxy.port, *proxy.forwarded_ports}:
                listener = await netns.listen(pid, port)
                listeners[port] = await unless_all_listen.enter_async_context(listener)
            unless_all_listen.pop_all()
        proxy.start(listeners.pop(proxy.port), listeners)

    def allow_providers(self, urls: Sequence[str]) -> None:
        if self._proxy:
            self._proxy.allow_providers(urls)

    async def spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> Process:
        proxy = self._proxy
        line = command_line(argv, {**self._env, **(proxy.variables if proxy else {}), **env})
        async with self._lock:
            self._require_present()
            process = await self._open()
            self._processes = {old for old in self._processes if not old.exited} | {process}
            try:
                if proxy and not proxy.is_serving:
                    await self._start_proxy(proxy)
                await process.stdin.send_all(line)
            except BaseException as error:
                process.close()
                with trio.move_on_after(10, shield=True):
                    await process.end(0)
                if isinstance(error, trio.BrokenResourceError):
                    raise CompassError(Code.ABORTED, "the process died as it started") from None
                raise
        return process

    async def _open(self) -> Exec:
        """Open a process, after starting the Podman container if it is not running."""
        tag = self._take_tag()
        if self._may_exist:
            try:
                return await Exec.open(self._podman_name, tag, self._owner)
            except CompassError:
                if await self._pid():
                    raise
        await self._start()
        return await Exec.open(self._podman_name, tag, self._owner)

    async def end_processes(self, grace: float) -> None:
        if self._may_exist and grace:
            # This waits outside the lock, so that a caller with a shorter grace is not delayed.
            await tags.end(self._tags, grace)
        async with self._lock:
            if self._may_exist:
                await tags.end(self._tags, 0)
                while self._processes:
                    await self._processes.pop().wait_for_client()
                # This also ends a process that has removed its tag.
                await remove(self._podman_name)
                self._may_exist = False
