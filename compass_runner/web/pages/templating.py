"""Renders templates. Whatever a value holds, it comes out as visible text and never as markup."""

import re
import shlex
from datetime import UTC, datetime
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from ...display import facts, text
from ...display.events import in_words, names_a_turn
from ...protocol.diffs import PAGE_LINES
from ...protocol.overview import MOST_NOTABLE, PAGE_STEPS
from ...protocol.plans import FOR_A_PERSON
from ...protocol.text import without_credentials
from ..calls import Call
from .view import Context

# These would be invisible, or would reorder the text around them and so disguise code.
# The joiners and selectors that emoji and some scripts need are left alone.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u115f\u1160\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069"
    r"\u3164\ufeff\uffa0\ud800-\udfff\U000e0000-\U000e01ef]"
)


def _visible(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _INVISIBLE.sub(_name_of, value)
    return "" if value is None else value


def _name_of(found: re.Match[str]) -> str:
    return "^M" if found[0] == "\r" else f"<U+{ord(found[0]):04X}>"


def _output(written: str) -> str:
    """Return what a program wrote for a terminal as plain lines."""
    return re.sub(r"\r\n?", "\n", text.strip_colours(written))


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("compass_runner.web"),
    autoescape=True,
    auto_reload=False,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals |= {
    "facts": facts,
    "for_a_person": FOR_A_PERSON,
    "page_lines": PAGE_LINES,
    "page_steps": PAGE_STEPS,
    "most_notable": MOST_NOTABLE,
}
_environment.tests |= {"naming_a_turn": names_a_turn}
_environment.filters |= {
    "duration": text.duration,
    "in_words": in_words,
    "iso": lambda when: datetime.fromtimestamp(when, UTC).isoformat(timespec="seconds"),
    "number": "{:,}".format,
    "one_line": lambda path: re.sub(r"[\t\n]", _name_of, path),
    "output": _output,
    "segment": lambda value: quote(value, safe="", errors="replace"),
    "shell_quoted": shlex.quote,
    "without_credentials": without_credentials,
}


async def render(call: Call, template: str, context: Context, block: str | None = None) -> str:
    """Return a template, or one of its blocks. This takes milliseconds, so it uses a thread."""

    def run() -> str:
        found = _environment.get_template(template)
        if block is None:
            return found.render(context)
        return "".join(found.blocks[block](found.new_context(context)))

    return await call.in_thread(run)
