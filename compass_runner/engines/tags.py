"""Finds and ends a container's processes without saving a PID.

A process can leave its group and its session with one call, and a saved PID may belong to an
unrelated process by the time it is used. So each process carries a tag: its soft RLIMIT_LOCKS,
which Linux ignores and which survives fork, exec, setsid and `env -i`. The high bits name the
container and the low bits the spawn. A process that changes the limit is still found through its
parent or its session.

Where a hard limit leaves no room for a tag, the tag goes in the environment instead.
"""

import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress

import trio
from attrs import field, frozen

from .._clock import backoff
from ..protocol.errors import Code, CompassError, lacks_descriptors
from . import pidfd

with suppress(ImportError):  # Without it, `require_linux` refuses to make an engine.
    import resource

# The seconds between TERM and KILL for what an earlier runner left running.
ORPHAN_GRACE = 2

_RLIMIT_LOCKS = 10  # The resource module has no name for it.
_VARIABLE = "COMPASS_PROCESS_TAG"
_SPAWN_BITS = 20
_BASE = 1 << 62  # This is far above any real limit.
_KILL_SECONDS = 5
_MAX_LISTINGS = 20
_SHORTAGE_SECONDS = 30


def of_container(container: int) -> range:
    """Return the tags that a container's spawns may have."""
    first = _BASE | container << _SPAWN_BITS
    return range(first, first + (1 << _SPAWN_BITS))


def environment(tag: int) -> dict[str, str]:
    """Return the variables that a new process needs to carry `tag`. Usually there are none."""
    _, hard = resource.getrlimit(_RLIMIT_LOCKS)
    return {} if hard == resource.RLIM_INFINITY else {_VARIABLE: str(tag)}


def attach(pid: int, tag: int) -> None:
    """Tag a child that was started with `environment(tag)` and has not yet run anything."""
    if not environment(tag):
        resource.prlimit(pid, _RLIMIT_LOCKS, (tag, resource.RLIM_INFINITY))


@frozen(order=True)
class _Entry:
    """A row of the process table. The start time tells apart two holders of one PID."""

    started: int
    pid: int
    parent: int = field(eq=False)
    session: int = field(eq=False)
    dead: bool = field(eq=False)


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()


def _entry(pid: int) -> _Entry | None:
    """Read a row of the process table, or return None if the process has gone or is hidden."""
    try:
        # The name comes first, and may itself hold spaces and brackets.
        fields = _read(pid, "stat").rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    # A process whose main thread has exited looks like a zombie while its other threads run.
    dead = fields[0] in b"ZX" and int(fields[17]) <= 1
    return _Entry(int(fields[19]), pid, int(fields[1]), int(fields[3]), dead)


def _tag(pid: int) -> int | None:
    """Return a process's tag: 0 if it has none, and None if the process has gone."""
    try:
        try:
            soft, hard = resource.prlimit(pid, _RLIMIT_LOCKS)
        except PermissionError:
            # It is another user's process, which only root could signal.
            if os.geteuid() != 0:
                return 0
            limits = _read(pid, "limits").partition(b"Max file locks")[2].split()[:2]
            if not limits:
                return None
            soft, hard = (int(n) if n.isdigit() else resource.RLIM_INFINITY for n in limits)
        if hard == resource.RLIM_INFINITY or soft >= _BASE:
            return soft
        variables = b"\0" + _read(pid, "environ")
    except PermissionError:
        return 0
    except (FileNotFoundError, ProcessLookupError):
        return None
    value = variables.partition(f"\0{_VARIABLE}=".encode())[2].partition(b"\0")[0][:20]
    return int(value) if value.isdigit() else 0


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}


def _find(tags: range, children: Collection[int], known: set[_Entry]) -> set[_Entry]:
    """Return the tagged processes, `children`, those still `known`, and all their relatives.

    A relative is a descendant, or a process in the same session.
    """
    pids: set[int] = set()
    found: set[_Entry] = set()
    for _ in range(_MAX_LISTINGS):
        # A process that died since the listing may have forked first, so then we list again.
        complete = True
        for pid in _pids() - pids:
            pids.add(pid)
            tag = _tag(pid)
            if tag is None:
                complete = False
            elif tag in tags or pid in children:
                entry = _entry(pid)
                complete = complete and entry is not None and not entry.dead
                if entry is not None:
                    found.add(entry)
        if complete:
            break
    if not found and not known:
        return found

    table = {entry for pid in pids if (entry := _entry(pid))}
    found |= {entry for entry in table if entry in known}
    new = found
    while new:
        parents = {entry.pid for entry in new}
        # Each spawn begins a session, so all who share one with a member came from that spawn.
        sessions = {entry.session for entry in new} - {0, os.getsid(0)}
        new = {e for e in table - found if e.parent in parents or e.session in sessions}
        found |= new
    return found


def _signal(entries: Iterable[_Entry], *signals: signal.Signals) -> None:
    # The oldest goes first, since a shell that saw its child die would run its next command.
    for entry in sorted(entries):
        with suppress(ProcessLookupError, PermissionError), pidfd.signaller(entry.pid) as send:
            # A pidfd stays with one process, so this check cannot go stale.
            if _entry(entry.pid) == entry:
                for number in signals:
                    send(number)


def _sweep(tags: range, children: Collection[int], known: set[_Entry], kill: bool) -> set[_Entry]:
    """Find the processes, send them KILL or else TERM, and return them. This blocks."""
    found = _find(tags, children, known)
    alive = {entry for entry in found if not entry.dead}
    if kill:
        _signal(alive, signal.SIGKILL)
    else:
        # What a process starts after its TERM is probably its clean-up, and is left to run.
        terminated = {entry.pid for entry in alive & known}
        spared = set(terminated)
        for entry in sorted(alive):
            if entry.parent in spared:
                spared.add(entry.pid)
        _signal((e for e in alive if e.pid not in spared), signal.SIGTERM, signal.SIGCONT)
    return found


async def end(tags: range, grace: float, children: Collection[trio.Process] = ()) -> None:
    """End the processes with these tags: TERM, then KILL after `grace` seconds.

    `children` are those among them that we spawned. Raises `FAILED_PRECONDITION` if any survives
    KILL. If this is cancelled, those that have not ended yet are left running.
    """
    kill_at = trio.current_time() + grace
    give_up_at = None
    known: set[_Entry] = set()
    sweeps = 0
    while True:
        now = trio.current_time()
        kill = now >= kill_at
        running = {child.pid for child in children if child.poll() is None}
        try:
            found = await trio.to_thread.run_sync(_sweep, tags, running, known, kill)
        except OSError as error:
            # Reading /proc takes a descriptor or two. Giving up would leave processes running.
            if not lacks_descriptors(error) or now >= kill_at + _SHORTAGE_SECONDS:
                raise
            await trio.sleep(0.05)
            continue
        _reap(found, children)
        alive = sorted(entry.pid for entry in found if not entry.dead)
        if not alive:
            return
        if give_up_at is not None and now >= give_up_at:
            raise CompassError(
                Code.FAILED_PRECONDITION,
                f"processes {alive[:10]} outlived KILL; they are stuck in the kernel or belong "
                "to another user, so end them by hand",
            )
        if kill and give_up_at is None:
            give_up_at, sweeps = trio.current_time() + _KILL_SECONDS, 0
        known, sweeps = found, sweeps + 1
        pause = backoff(sweeps, 0.001, 0.2)
        await trio.sleep(pause if kill else max(0, min(pause, kill_at - trio.current_time())))


def _reap(found: set[_Entry], children: Collection[trio.Process]) -> None:
    """Reap dead orphans, which become ours when the runner is PID 1, as in a container."""
    running = {child.pid for child in children if child.poll() is None}
    for entry in found:
        if entry.dead and entry.parent == os.getpid() and entry.pid not in running:
            with suppress(ChildProcessError):
                os.waitpid(entry.pid, os.WNOHANG)
