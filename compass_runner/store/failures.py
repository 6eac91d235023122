"""The two ways for a transaction to fail through no fault of its queries."""

from ..protocol.errors import CompassError


class Conflict(CompassError):
    """The transaction was rolled back in favour of another server's, and may be run again."""


class Outage(CompassError):
    """The database did not answer. The transaction may have committed, so it is not run again."""
