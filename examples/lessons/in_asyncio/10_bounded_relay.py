"""Lesson 10 in asyncio: a peer from `create_task`, and a peer in its parent's task group."""

import asyncio


async def stop_a_parent(*, in_group):
    live, answered = set(), asyncio.Event()

    async def run_peer(name):
        live.add(name)
        try:
            await asyncio.Event().wait()  # Its provision hangs.
        finally:
            live.remove(name)

    async def parent():
        async with asyncio.TaskGroup() as group:
            peer = (group if in_group else asyncio).create_task(run_peer("a"))
            try:
                async with asyncio.timeout(0):
                    await asyncio.shield(peer)  # Without the shield, the timeout would cancel it.
            except TimeoutError:
                answered.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(parent())
    await answered.wait()
    task.cancel()
    await asyncio.wait([task])
    return ", ".join(live) or "nothing"


async def main():
    print("with create_task, left behind:", await stop_a_parent(in_group=False))
    print("with a task group, left behind:", await stop_a_parent(in_group=True))


asyncio.run(main())
