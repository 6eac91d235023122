"""Hypothesis strategies for commands and schedules, and a way to play a schedule on a rig."""

from collections.abc import Sequence
from typing import Any

import trio
from attrs import frozen

from .gates import hang_timeout
from .rig import Reply, Rig

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs Hypothesis: pip install 'compass-runner[testing]'", name=error.name
    ) from None

__all__ = ["Command", "Schedule", "Step", "commands", "play", "schedules"]

_SECONDS = st.sampled_from([0, 0, 0.5, 1, 3])
_SLOW = ("create", "commit", "put", "spawn", "end_processes", "destroy", "fetch_secrets")


@frozen
class Command:
    """A command to send with `rig.send(command.kind, **command.body)`."""

    kind: str
    body: dict[str, Any]


@frozen
class Step:
    """One thing that the server's side does, and then how long it waits.

    The `action` "send" sends `commands` in one message, and "repeat" sends the `pick`-th earlier
    command again with its id. The others are "cut" and "break_send". The wait is `pause` seconds
    and then `ticks` turns of the scheduler.
    """

    action: str
    commands: tuple[Command, ...] = ()
    pick: int = 0
    pause: float = 0
    ticks: int = 0


@frozen
class Schedule:
    """The steps and delays that `play` runs. Pass its `seed` to `run_seeded`."""

    steps: tuple[Step, ...]
    # The seconds that each operation takes. These reach orders that a shuffled scheduler misses.
    delays: dict[str, float]
    seed: int


@st.composite
def commands(draw: st.DrawFn, containers: Sequence[str] = ("a", "b")) -> Command:
    """Draw any command. Container `a` has the sessions `a1` and `a2`, and so on."""
    name = draw(st.sampled_from(containers))
    container = {"container_name": name}
    session = {"session_id": name + draw(st.sampled_from("112"))}
    choices = [
        Command("provision", container),
        Command("start", container | {"resume_session_id": session["session_id"]}),
        Command("prompt", session | {"text": "echo one; sleep 1; echo two"}),
        *(Command(kind, session) for kind in ("stop", "reload", "cancel", "status")),
        Command("remove", container),
    ]
    return draw(st.sampled_from([*choices[:3], *choices]))


def schedules(of: st.SearchStrategy[Command] | None = None) -> st.SearchStrategy[Schedule]:
    """Draw commands alone and in batches, with repeats, delays and a link that fails anywhere."""
    step = st.builds(
        Step,
        st.sampled_from(["send"] * 5 + ["repeat", "cut", "break_send"]),
        st.lists(commands() if of is None else of, min_size=1, max_size=5).map(tuple),
        st.integers(0, 20),
        _SECONDS,
        st.integers(0, 30),
    )
    delays = st.fixed_dictionaries(dict.fromkeys(_SLOW, _SECONDS))
    steps = st.lists(step, min_size=1, max_size=12).map(tuple)
    return st.builds(Schedule, steps, delays, st.integers(0, 2**16))


async def play(rig: Rig, schedule: Schedule) -> list[tuple[Command, Reply]]:
    """Play a schedule, and reconnect until every command is answered.

    Returns each command that was sent, repeats included, with its reply.
    """
    for operation, seconds in schedule.delays.items():
        rig.gate(operation).open(delay=seconds)
    sent: list[tuple[Command, Reply]] = []
    for step in schedule.steps:
        if not rig.linked or step.action == "cut":
            await rig.reconnect()
        if step.action == "send":
            with rig.batch():
                sent += [(each, rig.send(each.kind, **each.body)) for each in step.commands]
        elif step.action == "repeat" and sent:
            command, first = sent[step.pick % len(sent)]
            again = rig.send(command.kind, request_id=first.request_id, **command.body)
            sent.append((command, again))
        elif step.action == "break_send":
            rig.break_send()
        if step.pause:
            await trio.sleep(step.pause)
        for _ in range(step.ticks):
            await trio.lowlevel.checkpoint()
    with trio.fail_after(hang_timeout()):
        while not (rig.linked and all(reply.done for _, reply in sent)):
            if not rig.linked:
                await rig.reconnect()
            await trio.sleep(1)
    return sent
