"""What a server leaves half done when it dies."""

import trio

from compass_runner.protocol.api import NewSession
from compass_runner.store import sessions
from compass_runner.store.tokens import Identity

from .support import open_fleet


async def test_a_session_that_a_dead_server_never_started_is_released(tmp_path, autojump_clock):
    async with open_fleet(tmp_path) as (fleet, a, b):
        await fleet.runner("r1", a)
        await fleet.runner("r2", b, max_sessions=2)
        idle = await a.session("idle", runner="r2")
        await a.client.provision("c", runner="r2")
        # As far as a `start` gets if its server dies before it posts the command.
        await fleet.store.write(sessions.create, Identity(), "s-half", NewSession("c", "shell", {}))
        await trio.sleep(5)
        a.kill()
        await trio.sleep(30)
        assert (await b.client.status("s-half"))[0].state == "ERRORED"
        assert (await b.client.status(idle))[0].state == "READY"
        assert (await b.say(await b.session("next"), "true")).ok
        with trio.fail_after(30):
            await b.client.drain("r2")
