"""The `Recorder` that agents get. It masks secrets, and cuts long text into entries."""

from collections.abc import Iterable

from ...agents.interface import Recorder, TextSink
from ...agents.masking import Masker
from ...protocol.limits import KiB
from .log import LifetimeLog

_MAX_TEXT = 16 * KiB  # Characters in one entry.
# The runner or the server chose these values, and a short secret must not garble them.
_OURS = {"turn_id", "stream"}
# The server acts on these, so an extra one would end a turn or a lifetime that is still running.
_RUNNERS_TYPES = {"lifetime_start", "prompt", "turn_end", "lifetime_end"}


class LogRecorder(Recorder):
    """Records an agent's entries in its lifetime's log, with secrets masked."""

    def __init__(self, log: LifetimeLog, masker: Masker) -> None:
        self._log = log
        self._masker = masker

    async def room(self) -> None:
        await self._log.room()

    def record(self, type: str, *, checkpoint: bool = False, **fields: object) -> None:
        self._log.add(self._masked(type, fields), checkpoint=checkpoint)

    def text(self, type: str, **fields: object) -> TextSink:
        return _Text(self._log, self._masker, self._masked(type, fields))

    def hide(self, values: Iterable[str]) -> None:
        self._masker.learn(values)

    def mask(self, text: str) -> str:
        return self._masker.mask(text)

    def _masked(self, type: str, fields: dict[str, object]) -> dict[str, object]:
        if type in _RUNNERS_TYPES:
            raise ValueError(f"only the runner records {type!r} entries; choose another type")
        entry = {"type": type, **fields}
        if self._masker.has_secrets:
            for name in fields.keys() - _OURS:
                entry[name] = self._masker.mask_all(entry[name])
        return entry


class _Text(TextSink):
    """Masks one stream of text, and records it as entries."""

    def __init__(self, log: LifetimeLog, masker: Masker, fields: dict[str, object]) -> None:
        self._log = log
        self._masker = masker
        self._fields = fields
        self._held = ""

    def write(self, text: str) -> None:
        safe, self._held = self._masker.split(self._held + text)
        self._add(safe)

    def close(self) -> None:
        held, self._held = self._held, ""
        self._add(self._masker.mask(held))

    def _add(self, text: str) -> None:
        for at in range(0, len(text), _MAX_TEXT):
            self._log.add({**self._fields, "text": text[at : at + _MAX_TEXT]})
