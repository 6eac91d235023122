"""A memory connection that can begin to lose every message, as a failed network does."""

import trio

from compass_runner.link.errors import PeerSilent
from compass_runner.link.memory import memory_pair

SILENCE_SECONDS = 30


class LossyTransport:
    """One end of `lossy_pair()`. Both ends share the event `silent`."""

    def __init__(self, transport, silent):
        self._transport, self._silent = transport, silent

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def black_hole(self):
        """Lose every message from now on. Only a keepalive will notice."""
        self._silent.set()

    async def send(self, messages):
        await self._transport.send(each for each in messages if not self._silent.is_set())

    async def keepalive(self):
        await self._silent.wait()
        await trio.sleep(SILENCE_SECONDS)
        raise PeerSilent(f"nothing heard for {SILENCE_SECONDS} s")

    async def close(self, code=1000, reason=""):
        if self._silent.is_set():
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await self._transport.close(code, reason)


def lossy_pair():
    silent = trio.Event()
    return tuple(LossyTransport(end, silent) for end in memory_pair())
