"""Follows a plan to its end, and gives a view its events and its turns' output."""

import itertools
import logging
import os
from collections.abc import Awaitable, Callable

import trio

from .._nursery import open_service_nursery
from ..client import Client
from ..protocol.errors import CompassError, first_of
from ..protocol.plans import PlanInfo
from .output import STDERR, STDOUT, Console
from .signals import ShutdownSignals
from .views.progress import EventLinesView, PromptOutputView, StreamView, View

log = logging.getLogger(__name__)


def choose_view(console: Console, *, prompts: int, as_json: bool, stream: bool = False) -> View:
    """Choose how to show a run of so many prompts, or of a plan file if there are none.

    With `stream`, the steps' output is shown with the events, also on a terminal.
    """
    stdout = STDERR if as_json else STDOUT
    if stream:
        return StreamView(console, stdout=stdout)
    if prompts:
        return PromptOutputView(console, labelled=prompts > 1, stdout=stdout)
    # If stdout is a pipe, a pager may be drawing on the same terminal.
    if os.isatty(STDOUT) and os.isatty(STDERR) and os.environ.get("TERM", "dumb") != "dumb":
        from .views.live import LiveView  # It imports rich, which is slow to load.

        return LiveView()
    return EventLinesView(console)


async def follow_plan(
    client: Client,
    submit: Callable[[], Awaitable[PlanInfo]],
    view: View,
    signals: ShutdownSignals,
    on_submitted: Callable[[PlanInfo], None],
) -> str:
    """Submit a plan, show it in `view`, and return its id once it has stopped.

    The first signal cancels the plan, and this still waits for it to stop. So does a failure to
    write the output, as when a pipe's reader exits; that `OSError` is then raised.
    """
    submitted, shown = trio.Event(), trio.Event()
    plan_id = ""
    write_error: BaseException | None = None

    # This has its own task, because a signal must neither lose the id of a plan that is on its way
    # to the server, nor stop the view while the plan is stopping.
    async def show() -> None:
        nonlocal plan_id, write_error
        info = await submit()
        plan_id = info.plan_id
        submitted.set()
        on_submitted(info)
        try:
            await show_plan(client, info, view)
        except* OSError as errors:
            write_error = first_of(errors)
        shown.set()

    async with open_service_nursery() as nursery:
        nursery.start_soon(show)
        with signals.until_first():
            await shown.wait()
        if write_error or not shown.is_set():
            await submitted.wait()
            if (await client.list_plans(plan_id))[0].state == "running":
                await _cancel(client, plan_id)
                if signals.first is not None:
                    view.cancelling()
            await shown.wait()
    if write_error:
        async for _ in client.plan_events(plan_id, follow=True):
            pass
        raise write_error
    return plan_id


async def _cancel(client: Client, plan_id: str) -> None:
    """Cancel a plan, and keep trying if its database is full. Giving up could lose output."""
    for tries in itertools.count():
        try:
            await client.cancel_plan(plan_id)
            return
        except CompassError as error:
            if not error.code.transient:
                raise
            if not tries:
                log.warning("%s; trying again, and a second Ctrl-C stops at once", error.message)
        await trio.sleep(1)


async def show_plan(client: Client, info: PlanInfo, view: View) -> None:
    """Give the view each event of this run of the plan, and a task for each turn, until it stops.

    Cancelling this does nothing to the plan.
    """
    # A turn is announced again when another worker takes its step over.
    followed: set[tuple[str, str]] = set()
    async with view.showing(client, info), trio.open_nursery() as nursery:
        async for event in client.plan_events(
            info.plan_id, after=info.first_event - 1, follow=True
        ):
            await view.event(event)
            if event.step and event.session_id and event.turn_id:
                turn = (event.session_id, event.turn_id)
                if turn not in followed:
                    followed.add(turn)
                    show = view.peer_turn if event.peer else view.turn
                    nursery.start_soon(show, client, event.step, *turn)
