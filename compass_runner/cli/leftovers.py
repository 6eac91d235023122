"""Frees what earlier `run` processes left in their runner folders. `run` and `prune` call it.

Only a runner can keep a container's work, remove the container, or upload a spool. So for each
folder that has something to free and that no process holds, this starts the folder's own server and
runner again, with no new plan:

1. Starting ends a killed run's processes, and marks its plans as interrupted.
2. A plan that cannot be continued is abandoned. Its supervisor then keeps the work of its steps and
   removes their containers, as it does for a cancelled plan.
3. The removals that are owed are done. Any other container of a step that no claim names has its
   work kept, and is removed.
4. Closing stores what is in the spool, and waits until the peers of dead steps are removed.

Any of this may be cut short, and the next call does the rest.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import trio
from attrs import evolve, frozen
from sqlalchemy import Connection

from ..engines.deletion import delete
from ..engines.interface import Engine
from ..engines.process import ProcessEngine
from ..git.workspaces import Workspaces
from ..hosting import ServerOptions
from ..link.errors import LinkError
from ..local import Local, open_local_in
from ..plans.remover import Remover
from ..plans.transactions import stopping
from ..protocol.errors import Code, CompassError, first_of
from ..protocol.workspaces import Keep
from ..runner.folder import claim_folder
from ..store import leftovers, peers, plans, removals
from ..store.store import open_store

log = logging.getLogger(__name__)

# This file in a runner's folder says that Podman may hold containers of that runner.
USED_PODMAN = "used-podman"
# This file in a container's folder says that no branch could take its work, and the user knows.
_STAYS = "stays"
# How many seconds the steps of one abandoned plan get for keeping their work.
_ABANDON_TIMEOUT = 600


@frozen
class _Contents:
    """What a runner's folder holds."""

    folder: Path
    # The containers of steps, including those of which only a clone's record is left.
    containers: set[str]
    has_spool: bool

    @classmethod
    def read(cls, folder: Path, *, retry: bool) -> "_Contents":
        """List the folder. Without `retry`, containers that stay are left out. This blocks."""
        paths = (*folder.glob("containers/step-*"), *folder.glob("git/clones/step-*"))
        names = {path.name for path in paths}
        if not retry:
            names = {name for name in names if not (folder / "containers" / name / _STAYS).exists()}
        return cls(folder, names, any(folder.glob("spool/*.spool")))


async def free_leftovers(
    state_dir: Path, *, pruning: bool = False, give_up_after: float | None = None
) -> None:
    """Free what no plan can continue, store unsent entries, and log what was done or has failed.

    When `pruning`, containers that stay are tried again, and a database that cannot be opened is an
    error. Plans that have been interrupted for `give_up_after` seconds are abandoned too.
    """
    settings = ServerOptions(state_dir=state_dir, advertised=False)

    def list_folders() -> list[_Contents]:
        if not Path(settings.database).exists():  # Then no `run` has worked here.
            return []
        locks = sorted(state_dir.glob("runners/*/lock" if pruning else "runners/run-*/lock"))
        return [_Contents.read(lock.parent, retry=pruning) for lock in locks]

    surveyed = []
    if folders := await trio.to_thread.run_sync(list_folders):
        with nullcontext() if pruning else _unless_held(state_dir):
            async with open_store(settings.database) as store:
                for each in folders:
                    surveyed.append((each, *await store.read(_survey, each, give_up_after)))
    for contents, of_run, needed in surveyed:
        with _unless_held(contents.folder):
            if needed:
                await _free_folder(settings, contents.folder, give_up_after, retry=pruning)
            await _free_mirrors(state_dir, contents.folder)
            if pruning and contents.has_spool and not of_run:
                async with claim_folder(state_dir, contents.folder.name) as folder:
                    log.warning(
                        "%s has transcript entries that are not stored yet;"
                        " start that runner again to send them",
                        folder,
                    )


@contextmanager
def _unless_held(folder: Path) -> Iterator[None]:
    """Skip a folder that a live process holds, and let one folder's failure spare the others."""
    try:
        yield
    except* (CompassError, LinkError, OSError) as errors:
        error = first_of(errors)
        if not (isinstance(error, CompassError) and error.code == Code.ALREADY_RUNNING):
            why = error.message if isinstance(error, CompassError) else error
            log.warning("could not clean up %s: %s; `prune` tries again", folder, why)


def _survey(db: Connection, contents: _Contents, give_up_after: float | None) -> tuple[bool, bool]:
    """Return whether the folder is a `run`'s, and whether there is work to do in it.

    Locking a folder for less could keep a `run` from it. An empty one may have work too, since a
    run can be killed between claiming a step and making its container.
    """
    scope = contents.folder.name
    of_run = leftovers.belongs_to_run(db, scope)
    return of_run, of_run and bool(
        contents.has_spool
        or plans.running_in(db, scope)
        or removals.due(db, scope)
        or peers.unfinished(db, scope)
        or stopping.to_abandon(db, scope, give_up_after)
        or contents.containers - leftovers.claimed_containers(db, scope)
    )


async def _free_folder(
    settings: ServerOptions, folder: Path, give_up_after: float | None, *, retry: bool
) -> None:
    async with claim_folder(settings.state_dir, folder.name):
        engine = _podman if await trio.Path(folder, USED_PODMAN).exists() else ProcessEngine
        # Cleaning up must not wait for space on the disk that it is meant to free.
        async with open_local_in(
            folder, settings, None, engine, None, wait_for_space=False
        ) as local:
            store, scope = local.hosted.store, local.runner_id
            abandoned = await store.read(stopping.to_abandon, scope, give_up_after)
            for plan_id, why in abandoned.items():
                await _abandon(local, plan_id, why)
            # The supervisor does these too, but nothing here could wait for it.
            remover = Remover(store, local.hosted.server.runners)
            for removal in await store.read(removals.due, scope):
                await remover.remove(removal)
            read = partial(_Contents.read, folder, retry=retry)
            containers = (await trio.to_thread.run_sync(read)).containers
            for name in sorted(containers - await store.read(leftovers.claimed_containers, scope)):
                await _free_container(local, folder, name)


def _podman(root: Path) -> Engine:
    """Make an engine that starts nothing, and so needs no image. It frees plain folders too."""
    from ..engines.podman import PodmanEngine

    return PodmanEngine(root, "unused")


async def _abandon(local: Local, plan_id: str, why: str) -> None:
    """Abandon a plan, wait for its steps to be cleaned up, and say where their work is."""
    client = local.client
    [info] = await client.list_plans(plan_id)
    log.warning("freeing the containers of %s (%s), since %s", info.name, plan_id, why)
    last_event = await local.hosted.store.write(stopping.abandon, plan_id, why)
    ended = set()
    with trio.move_on_after(_ABANDON_TIMEOUT) as waiting:
        async for event in client.plan_events(plan_id, after=last_event, follow=True):
            if event.kind == "worker.dispatch_error":  # Its worker would try again for ever.
                raise CompassError(Code.INTERNAL, f"step {event.step}: {event.message}")
            if event.kind == "plan.notice":
                log.warning("step %s: %s", event.step, event.message)
            elif event.kind in ("step.cancelled", "step.failed"):
                ended.add(event.step)
    for step in await client.plan_steps(plan_id):
        if step.id in ended and step.result and (branch := step.result.kept_branch):
            log.warning("step %s: its work is kept on %s in %s", step.id, branch, info.repository)
    if waiting.cancelled_caught:
        raise CompassError(Code.ABORTED, f"{plan_id} was not freed in {_ABANDON_TIMEOUT} s")


async def _free_container(local: Local, folder: Path, name: str) -> None:
    """Keep the work of a container that no step has, and remove it. Without a branch, it stays."""
    path = trio.Path(folder, "containers", name)
    workspace, where = Path(path, "workspace"), ""
    call = partial(local.hosted.server.runners.call, local.runner_id)
    if await trio.Path(workspace).exists():  # A step that works in place has none of its own.
        try:
            record = await Workspaces(folder / "git").record(name, workspace)
            keep = Keep(name, record.key or name, "Unfinished work", f"compass-kept/{name}")
            kept = await call(keep)
            if kept.landed not in (None, record.merged):  # What landed is a later attempt's work.
                kept = await call(evolve(keep, key=name))
        except CompassError as error:
            if error.code.transient:
                raise
            log.warning(
                "%s stays, since no branch can take its work (%s); `prune` tries again,"
                " or delete that folder when you no longer need it",
                path,
                error.message.partition("\n")[0],
            )
            await (path / _STAYS).touch()
            return
        if kept.branch:
            where = f"; its work is kept on {kept.branch} in {record.repository}"
    await local.client.remove(name)
    log.warning("removed the container %s, which no plan can continue%s", name, where)


async def _free_mirrors(state_dir: Path, folder: Path) -> None:
    def unused() -> list[Path]:
        clones = [path.name for path in folder.glob("git/clones/*")]
        return Workspaces(folder / "git").unused_mirrors(clones)

    if await trio.to_thread.run_sync(unused):
        async with claim_folder(state_dir, folder.name):
            for path in await trio.to_thread.run_sync(unused):  # One may have been used since.
                await trio.to_thread.run_sync(delete, path)
