"""What the benchmark's rows share."""

from typing import NamedTuple


class Figure(NamedTuple):
    """One line of the table. `met` is `None` if there is no target, or no peer to judge by."""

    work: str
    ours: str
    peer: str
    ratio: str
    target: str
    met: bool | None
