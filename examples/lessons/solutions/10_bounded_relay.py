"""A solution to exercise 10. To run it: python examples/lessons/check.py 10 --solution"""

import trio


async def run_session(agent, connect, run_peer, server_nursery):
    peers = set()

    async def spawn_peer(name):
        with trio.move_on_after(60):
            await connect()
            if len(peers) == 2:
                return "FULL"
            peers.add(name)  # There is no await between the check and this.
            started = trio.Event()
            # A task is in the scopes around its nursery, so the deadline does not cancel the peer.
            nursery.start_soon(run_peer, name, started)
            await started.wait()
            return "OK"
        return "LATE"

    async with trio.open_nursery() as nursery:
        await agent(spawn_peer)
        nursery.cancel_scope.cancel()
