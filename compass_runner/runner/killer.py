"""Ends every process at once when a runner is cancelled.

Lifetimes and teardowns are shielded, so without this a cancelled runner would take as long as the
stop grace to end.
"""

import logging
from collections.abc import Collection, Mapping

import trio

from ..engines.interface import Container
from ..protocol.errors import CompassError
from .lifetime import Lifetime

logger = logging.getLogger(__name__)


async def kill_when_cancelled(
    lifetimes: Collection[Lifetime], containers: Mapping[str, Container]
) -> None:
    """Wait to be cancelled, and then kill whatever is in these two collections by that time."""
    try:
        await trio.sleep_forever()
    finally:
        async with trio.open_nursery() as nursery:
            for lifetime in lifetimes:
                nursery.start_soon(lifetime.kill)
            # A container that never had a session may still have its init running.
            busy = {lifetime.container.name for lifetime in lifetimes}
            for name in containers.keys() - busy:
                nursery.start_soon(_kill_processes, containers, name)


async def _kill_processes(containers: Mapping[str, Container], name: str) -> None:
    with trio.move_on_after(10, shield=True):
        try:
            if container := containers.get(name):
                await container.end_processes(0)
        except (OSError, CompassError) as error:
            logger.error("could not end the processes of %s: %s", name, error)
