"""Records whether this server is the leader."""

import math

import trio
from attrs import define


@define
class Leadership:
    """A lease that ends unless renewed, so a server that was frozen knows that it has lost it.

    Two servers may still both lead for a moment after a connection is cut. What must happen only
    once needs a check in its own transaction as well.
    """

    until: float = -math.inf

    @property
    def held(self) -> bool:
        return trio.current_time() < self.until

    def resign(self) -> None:
        self.until = -math.inf
