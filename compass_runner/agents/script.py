"""Run a script outside any session, such as a container's set-up."""

from collections.abc import Mapping

import trio

from ..engines.interface import Container
from .pipes import Pump, communicate

_SCRIPT = "script.sh"
_TAIL_CHARACTERS = 4096


class _Tail:
    """Keeps the end of the text that is written to it."""

    text = ""

    def write(self, text: str) -> None:
        self.text = (self.text + text)[-_TAIL_CHARACTERS:]

    def close(self) -> None:
        pass


async def run_script(
    container: Container, script: str, env: Mapping[str, str], grace: float
) -> tuple[int, str]:
    """Return the exit code (`-N` for signal N) and the end of its stdout and stderr, unmasked.

    Cancelling ends all that the script started. Otherwise what it leaves running lives on, but
    must have its output redirected, since nobody reads these pipes any more.
    """
    await container.put(_SCRIPT, script.encode(errors="surrogateescape"))
    # One pipe for both streams keeps their order.
    argv = ["/bin/sh", "-c", 'exec /bin/sh "$0" 2>&1', str(container.paths.files / _SCRIPT)]
    process = await container.spawn(argv, env)
    tail = _Tail()
    pumps = [Pump(out, tail, trio.lowlevel.checkpoint) for out in (process.stdout, process.stderr)]
    try:
        code = await communicate(process, pumps, grace)
    finally:
        process.close()
    for pump in pumps:
        pump.close()
    return code, tail.text
