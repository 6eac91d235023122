"""Puts text that is not ours into Markdown that will be published.

Escaping is not enough, since GitHub finds mentions, issue numbers and links in the rendered text.
It leaves only code alone. So all such text goes into a code span or a code block that it cannot
close, after local paths and credentials have been taken out of it.
"""

import os
import re
from collections.abc import Iterable

from ...display.text import strip_colours
from ...git.command import hide_credentials

# Control characters, lone surrogates, and those that reorder text or end a line for some readers.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"`)]+")
_PART = r"[^\s/'\"`:;,()<>\[\]]+"
_IN_WORKSPACE = re.compile(r"/containers/step-[\w-]+/workspace(?:/|\Z)")
_PATH = re.compile(rf"(?:file://|(?<![\w./~…<*-])|(?<=\W-[A-Za-z]))(?!/dev/)((?:/{_PART}){{2,}}/?)")


class Quoting:
    """Quotes text. `repository`, if it is a local path, is shown as the current folder."""

    def __init__(self, repository: str | None) -> None:
        known: Iterable[tuple[str, str]] = ((repository or "", "."), (os.path.expanduser("~"), "~"))
        self._known = [
            (re.compile(rf"(?<![\w.-]){re.escape(path)}(?![\w.-])"), short)
            for path, short in known
            if path.startswith("/") and path != "/"
        ]

    def inline(self, text: str, most: int = 300) -> str:
        """Return a code span with about the first `most` characters of `text`, on one line."""
        text = " ".join(self._clean(text).split())
        text = f"{text[:most]}…" if len(text) > most else text
        ticks, pad = _ticks(text, 1), " " if "`" in text or not text else ""
        return f"{ticks}{pad}{text}{pad}{ticks}"

    def cell(self, text: str) -> str:
        """Return a code span for a table, which a bar would end even inside code."""
        return self.inline(text.replace("|", "¦"), 80)

    def block(self, text: str, most: int, *, keep_end: bool = False) -> str:
        """Return a code block with about `most` characters of `text`. It must not be indented."""
        text = self._clean(text).strip("\n")
        if len(text) > most:
            kept = text[-most:] if keep_end else text[:most]
            cut = f"[{len(text) - most:,} characters are left out]"
            text = f"{cut}\n{kept}" if keep_end else f"{kept}\n{cut}"
        ticks = _ticks(text, 3)
        return f"{ticks}text\n{text}\n{ticks}"

    def _clean(self, text: str) -> str:
        text = _UNPRINTABLE.sub("", re.sub(r"\r\n?", "\n", strip_colours(text)))
        text = _URL_QUERY.sub(r"\1***", hide_credentials(text))
        text = _PATH.sub(_relative_to_workspace, text)
        for path, short in self._known:
            text = path.sub(short, text)
        return _PATH.sub(lambda found: "…/" + found[1].rstrip("/").rpartition("/")[2], text)


def _relative_to_workspace(found: re.Match[str]) -> str:
    parts = _IN_WORKSPACE.split(found[1], maxsplit=1)
    return (parts[1] or ".") if len(parts) == 2 else found[0]


def _ticks(text: str, least: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
