"""Whether this server is the one that leads."""

import math

import trio
from attrs import define


@define
class Leadership:
    """It lapses unless renewed, so a server that wakes from a freeze knows that it has lost it.

    Two may still lead for a moment after a connection is cut. What must happen once needs a
    check in its own transaction as well.
    """

    until: float = -math.inf

    @property
    def held(self) -> bool:
        return trio.current_time() < self.until

    def resign(self) -> None:
        self.until = -math.inf
