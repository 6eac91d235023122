"""Exercise 10. Answer each spawn by its deadline, and leave no peer behind.

`await agent(spawn_peer)` runs an agent, which may make several calls at once. A spawn first needs
`await connect()`. `await run_peer(name, started)` provisions a peer, sets the event `started`, and
runs until it is cancelled. The link and the provision may each take any time. Make sure that:

- `spawn_peer` returns "OK" once the peer has started, or else "LATE" 60 s after it was called;
- a late peer goes on, and keeps its place. With both places taken, `spawn_peer` returns "FULL";
- when the agent ends or is cancelled, `run_session` ends too, and every peer has ended by then.

Check your answer with: python examples/lessons/check.py 10
"""

import trio

# Edit below this line. Keep the names and arguments that are there.


async def run_session(agent, connect, run_peer, server_nursery):
    peers = set()

    async def spawn_peer(name):
        await connect()
        if len(peers) == 2:
            return "FULL"
        started = trio.Event()
        server_nursery.start_soon(run_peer, name, started)
        with trio.fail_after(60):
            await started.wait()
        peers.add(name)
        return "OK"

    await agent(spawn_peer)
