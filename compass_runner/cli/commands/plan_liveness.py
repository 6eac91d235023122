"""Tells whether a plan that is stored as running still has a process that runs it.

A `run` that is killed cannot store that its plan has stopped. But it holds the lock of its runner's
folder for as long as it lives, and the plan's scope names that folder.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import trio

from ...protocol.errors import Code, CompassError
from ...protocol.plans import PlanInfo
from ..target import Target
from ..this_process import importing
from ..views.summary import interrupted

if TYPE_CHECKING:
    from ...store.store import Store


async def missing_process(target: Target, plan_id: str) -> Literal["run", "serve"] | None:
    """Return the command that should be running this plan and is not, or else None.

    That is known only of plans in the state folder's database. For any other, this returns None.
    """
    if target.url or target.db:
        return None
    with importing():
        from ...hosting import ServerOptions
        from ...runner.folder import claim_folder
        from ...store import plans
        from ...store.store import open_store
        from ...store.tokens import DEFAULT

    database = ServerOptions(state_dir=target.state_dir).database
    if not await trio.Path(database).exists():
        return None
    try:
        async with open_store(database) as store:
            await store.read(plans.state_of, DEFAULT, plan_id)
            if (plan := await store.read(plans.get, plan_id)).state != "running":
                return None
            if not plan.scope:
                return None if await target.is_serving() else "serve"
            async with claim_folder(target.state_dir, plan.scope):
                # It may have ended, or been continued in another folder, since it was read.
                again = await store.read(plans.get, plan_id)
                return "run" if (again.state, again.scope) == ("running", plan.scope) else None
    except CompassError as error:
        if error.code not in (Code.NOT_FOUND, Code.ALREADY_RUNNING):
            raise
        return None


async def with_real_state(target: Target, info: PlanInfo) -> PlanInfo:
    """Return the plan, as interrupted if it is stored as running and its process has died."""
    gone = await missing_process(target, info.plan_id) if info.state == "running" else None
    return interrupted(info, gone) if gone else info


async def interrupt_orphans(store: "Store", state_dir: Path) -> None:
    """Store that the plans of killed `run` commands are interrupted, as the next `run` would."""
    from ...plans.transactions.stopping import interrupt_all
    from ...runner.folder import claim_folder
    from ...store import plans

    with suppress(CompassError):  # The database is away, and the page says so.
        for scope in await store.read(plans.local_scopes_in_use):
            with suppress(CompassError):  # Its `run` is alive, and has the lock.
                async with claim_folder(state_dir, scope):
                    await store.write(interrupt_all, scope)
