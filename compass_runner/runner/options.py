"""What a runner's operator decides."""

import math
from pathlib import Path

from attrs import frozen

from ..protocol.errors import Code, CompassError
from ..protocol.limits import MiB


@frozen(kw_only=True)
class RunnerOptions:
    """Raises `CompassError` for a value with which no provision could succeed."""

    runner_id: str = "local"
    max_provisions: int = 8
    max_sessions: int | None = None
    labels: tuple[str, ...] = ()
    # Seconds between TERM and KILL.
    stop_grace: float = 10
    # A `sh` script, run in each new container as the last part of its provision.
    setup: str | None = None
    # Seconds after which a provision that has its slot is rolled back. It may be `math.inf`.
    provision_timeout: float = 1800
    # The folder that steps may work in place in, and copy from. Only its operator names it.
    source: Path | None = None
    # Unacknowledged bytes of one session's transcript at which reading from its agent pauses.
    spool_limit: int = 64 * MiB
    # Seconds that a `lifetime_start` or a `prompt` may wait to share a commit with what follows.
    linger: float = 0.25
    # Seconds within which each call to a session's gateway is answered.
    relay_timeout: float = 60

    def __attrs_post_init__(self) -> None:
        if not 0 < self.relay_timeout < math.inf:
            raise CompassError(
                Code.INVALID_ARGUMENT,
                f"relay_timeout must be finite and more than 0, not {self.relay_timeout}",
            )
        for name in ("max_provisions", "provision_timeout"):
            if not (value := getattr(self, name)) > 0:
                flag = name.replace("_", "-")
                raise CompassError(
                    Code.INVALID_ARGUMENT, f"{name} (--{flag}) must be more than 0, not {value}"
                )
