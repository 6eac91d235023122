"""Draw docs/timeline.svg: the same commands, served one at a time and by the real dispatcher.

    python examples/timeline.py                      # in the terminal
    python examples/timeline.py docs/timeline.svg

Both runs use the real host, on a fake engine and a virtual clock, so the picture never varies.
"""

import sys
from pathlib import Path

import trio
import trio.testing

from compass_runner import timeline, tracing
from compass_runner.testing import open_rig

# One arrives every half second.
COMMANDS = [
    ("provision", {"container_name": "api"}),
    ("provision", {"container_name": "db"}),
    ("provision", {"container_name": "docs"}),
    ("start", {"container_name": "api", "session_id": "s2"}),
    ("status", {}),
    ("stop", {"session_id": "s1"}),
]


async def prepare(rig):
    """One session is live. A container takes 4 s to make, and its processes 0.5 s to end."""
    await rig.session("web", "s1")
    rig.gate("create").open(delay=4)
    rig.gate("end_processes", "web").open(delay=0.5)


async def arrivals():
    began = trio.current_time()
    for number, (kind, body) in enumerate(COMMANDS):
        await trio.sleep_until(arrived := began + number / 2)
        yield arrived, kind, body


async def serial():
    """The tempting receive loop: it finishes each command before it reads the next."""
    async with open_rig(max_provisions=2) as rig:
        await prepare(rig)
        # The runner's tasks began before this block, so only the loop below is traced.
        with tracing.record() as trace:
            async for arrived, kind, body in arrivals():
                with tracing.command(" ".join([kind, *body.values()][:2]), arrived):
                    await rig.send(kind, **body)
    return trace.spans


async def concurrent():
    with tracing.record() as trace:
        async with open_rig(max_provisions=2) as rig:
            await prepare(rig)
            trace.spans.clear()
            for reply in [rig.send(kind, **body) async for _, kind, body in arrivals()]:
                await reply
    return trace.spans


def main(out=None):
    runs = {"Serial: one command at a time": serial, "Concurrent: compass-runner": concurrent}
    panels = {
        title: trio.run(run, clock=trio.testing.MockClock(autojump_threshold=0))
        for title, run in runs.items()
    }
    if out is not None:
        Path(out).write_text(timeline.draw_svg(panels), encoding="utf-8")
    for title, spans in panels.items():
        print(title, timeline.draw(spans), sep="\n", end="\n\n")


if __name__ == "__main__":
    main(*sys.argv[1:2])
