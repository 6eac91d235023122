"""Reads one step's title and fields from its source lines.

A command is taken exactly as typed or refused: where its end is in doubt, we never guess.
"""

import re
import unicodedata
from os.path import commonprefix

from attrs import frozen

from compass_runner.protocol.steps import Step
from compass_runner.supervisor.markdown import Item, Mistake, dedent, fence_end, indent, margin_of

MAX_ID_LENGTH = 64
_MAX_TITLE_LENGTH = 200
_MAX_RETRIES = 100
_FIELDS = ("id", "after", "run", "check", "agent", "retries", "timeout")
_NOTHING = ("none", "nothing", "-")

_LABEL = re.compile(
    r"(?P<lead>\s*(?:(?:[-*+]|\d+[.)])\s+)?)(?P<mark>\*{0,3}|_{1,2}|`)"
    r"(?P<name>[A-Za-z]{1,12}(?:[ _-][A-Za-z]{1,5})?)"
    r"(?:(?P=mark)\s?[:\uff1a]|\s?[:\uff1a](?P=mark)|(?P<wrapped>:))(?!//)\s*(?P<value>.*)"
)
_BULLET = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+")
_HEREDOC = re.compile(r"(?<!<)<<-?[ \t]*['\"\\]?([A-Za-z_][\w-]*)")
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([a-z]*)\s*")
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}

_MISNAMED = {
    **dict.fromkeys(("depends", "dependson", "deps", "blockedby"), "after"),
    **dict.fromkeys(("idd", "iid", "di"), "id"),
    **dict.fromkeys(("retry", "retrys", "maxretries"), "retries"),
    **dict.fromkeys(("rnu", "rn", "runn", "rrun", "ruun", "rum", "rin", "eun"), "run"),
    "cmd": "run",
}
# These may also begin a sentence, so they count only in lower case or before code.
_PLAUSIBLE = {"ids": "id", "runs": "run", "command": "run", "checks": "check", "agents": "agent"}
_WORDS = ("alter", "cheek", "chick", "chuck", "heck", "retried", "retires", "timeouts")


@frozen
class _Label:
    """A line of the form `name: value`."""

    name: str
    value: str
    column: int

    @property
    def deliberate(self) -> bool:
        return self.name.islower() or self.value.startswith("`")


def _label(line: str) -> _Label | None:
    if not (match := _LABEL.match(line)):
        return None
    value = match["value"]
    # A space that ends a command is kept if it is escaped.
    value = value if value.rstrip().endswith("\\") else value.rstrip()
    if match["wrapped"]:
        if not value.endswith(match["mark"]):
            return None
        value = value.removesuffix(match["mark"])
    return _Label(match["name"], value, len(match["lead"].expandtabs(4)))


def refuse_stray(number: int, line: str) -> None:
    """Refuse a field that lies just outside its step, where it would be lost."""
    if (label := _label(line)) and label.name.lower() in _FIELDS and label.deliberate:
        raise Mistake(number, f'"{label.name}:" is outside any step', "indent it under its step")


def one_line(text: str) -> str:
    """A title: the first line of `text`, short and safe to print."""
    line = text.strip().partition("\n")[0]
    line = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in line)
    line = " ".join(line.split())
    return line if len(line) <= _MAX_TITLE_LENGTH else line[: _MAX_TITLE_LENGTH - 1] + "…"


def is_wordlike(character: str) -> bool:
    """Unlike `isalnum`, true of the combining marks that many scripts write vowels with."""
    return unicodedata.category(character)[0] in "LMN"


@frozen
class Draft:
    """A step that may still lack its id and its place in the order."""

    step: Step
    # The line of each field that it gives.
    given: dict[str, int]


def read_step(item: Item) -> Draft:
    values: dict[str, str] = {}
    given: dict[str, int] = {}
    title, at = "", 0
    while at < len(item.lines):
        line, number = item.lines[at], item.line + at
        if at in item.quoted:
            at += 1
        elif (end := fence_end(item.lines, at, item.line)) is not None:
            at = end + 1
        elif label := _field(line, number, first=at == 0):
            name = label.name.lower()
            if name in given:
                raise Mistake(
                    number,
                    f'this step already has "{name}:", on line {given[name]}',
                    "keep one; several commands go in one code block, several ids on one line",
                )
            given[name] = number
            read = _command if name in ("run", "check") else _setting
            values[name], at = read(item, at, label)
        else:
            title, at = title or one_line(line), at + 1

    if not title and "run" not in values:
        fix = "indent these fields under their step" if given else "describe it, or delete it"
        raise Mistake(item.line, "this step says nothing to do", fix)
    if title.startswith("**") and title.endswith("**") and title.count("**") == 2:
        title = title[2:-2].strip() or title
    margin = margin_of(item.lines[0])
    step = Step(
        id=_id(values["id"], given["id"]) if "id" in values else "",
        title=title or one_line(values["run"]),
        text="\n".join(dedent(line, margin) for line in item.lines).strip(),
        line=item.line,
        named="id" in values,
        after=_ids(values.get("after", "")),
        run=values.get("run"),
        check=values.get("check"),
        agent=_agent(values["agent"], given["agent"]) if "agent" in values else None,
        retries=_retries(values["retries"], given["retries"]) if "retries" in values else 0,
        timeout=_seconds(values["timeout"], given["timeout"]) if "timeout" in values else None,
        ticked=item.ticked,
    )
    if step.run is not None and step.agent not in (None, "shell"):
        raise Mistake(
            given["agent"],
            f'this step has both a command to run and the agent "{step.agent}"',
            'drop "agent:", or make the command its "check:"',
        )
    return Draft(step, given)


def _field(line: str, number: int, *, first: bool) -> _Label | None:
    if not (label := _label(line)):
        return None
    name = label.name.lower()
    is_code = label.value.startswith("`") and label.value.endswith("`")
    if name in _FIELDS:
        # A title such as "Run: the whole suite" or "agent: fix the reconnect" is prose.
        fits = name in ("run", "check", "after") or " " not in label.value
        return label if not first or is_code or (label.name.islower() and fits) else None
    if (is_code or not first) and (meant := _near_miss(label)):
        raise Mistake(
            number,
            f'"{label.name}:" is not a field',
            f'write "{meant}:", or reword the line if it is only text',
        )
    return None


def _near_miss(label: _Label) -> str | None:
    word = re.sub(r"[ _-]", "", label.name.lower())
    if word in _PLAUSIBLE:
        return _PLAUSIBLE[word] if label.deliberate else None
    if word in _MISNAMED or word in _WORDS:
        return _MISNAMED.get(word)
    # Too many words are one letter from "id" and "run".
    return next((name for name in _FIELDS if len(name) > 3 and _one_slip(word, name)), None)


def _one_slip(a: str, b: str) -> bool:
    """Whether at most one letter was added, dropped or changed, or two were swapped."""
    same = len(commonprefix([a, b]))
    a, b = a[same:], b[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]


def _setting(item: Item, at: int, label: _Label) -> tuple[str, int]:
    """A field's plain value, and the offset of the line after it. `after` may go on below."""
    parts, at = [label.value], at + 1
    while label.name.lower() == "after" and at < len(item.lines):
        line = item.lines[at]
        bullet = _BULLET.match(line) if not label.value and indent(line) >= label.column else None
        if _label(line) or not (bullet or parts[-1].endswith(",")):
            break
        parts.append(line[bullet.end() if bullet else 0 :].strip())
        at += 1
    return " ".join(parts).strip(" `*\"'"), at


def _command(item: Item, at: int, label: _Label) -> tuple[str, int]:
    """The command of a `run` or `check`, and the offset of the line after it."""
    lines, number, name = item.lines, item.line + at, label.name.lower()
    delimited = label.value.startswith("`")
    if delimited:
        command, end = _code_span(label.value, number), at + 1
    elif label.value not in ("", "|", "|-"):
        command, end = _bare(item, at, label)
    elif (start := _next_text(lines, at + 1)) == len(lines):
        command, end = "", start
    elif (close := fence_end(lines, start, item.line)) is not None:
        margin = margin_of(lines[start].replace("- ", "  ", 1))
        command = "\n".join(dedent(line, margin) for line in lines[start + 1 : close])
        delimited, end = True, close + 1
    elif (text := _BULLET.sub("", lines[start], 1).strip()).startswith("`"):
        command, delimited, end = _code_span(text, item.line + start), True, start + 1
    else:
        command, end = _indented(lines, start, label.column)
    if not command.strip():
        raise Mistake(
            number,
            f'"{label.name}:" has no command',
            "put one after it, or in a code block indented under it; if it is text, reword it",
        )

    if (following := _next_text(lines, end)) < len(lines):
        line = lines[following]
        if fence_end(lines, following, item.line) is not None:
            doubtful = name == "run" or following == end
        elif delimited:
            doubtful = bool(re.fullmatch(r"\s*(?:[-*+] )?`+[^`]+`+\s*", line))
        else:
            doubtful = (following == end or indent(line) > label.column) and not _is_prose(line)
        if doubtful:
            raise Mistake(
                item.line + following,
                f'it is unclear whether this belongs to the "{name}:" on line {number}',
                f'put the whole command in one code block under "{name}:", and other text above',
            )
    return command, end


def _next_text(lines: list[str], start: int) -> int:
    return next((n for n in range(start, len(lines)) if lines[n].strip()), len(lines))


def _is_prose(line: str) -> bool:
    """Whether a line is plainly not shell: a field, a bullet, a link, a comment or a sentence."""
    if _label(line) or _BULLET.match(line) or re.match(r"\s*(?:https?://|<!--|\*\*)", line):
        return True
    word = line.split()[0]
    return word[0].isalpha() and "=" not in word and (word.istitle() or not word.isascii())


def _code_span(text: str, number: int) -> str:
    ticks = text[: len(text) - len(text.lstrip("`"))]
    inner = text[len(ticks) : -len(ticks)]
    if text.endswith(ticks) and not inner.endswith("`") and ticks not in re.findall("`+", inner):
        return inner[1:-1] if inner.startswith(" ") and inner.endswith(" ") else inner
    if len(ticks) >= 3:
        raise Mistake(number, "a code block cannot open here", f"move {ticks} to its own line")
    raise Mistake(
        number,
        "the command's backticks do not close at the end of this line",
        "move other text to its own line, or use a code block if it has backticks or several lines",
    )


def _bare(item: Item, at: int, label: _Label) -> tuple[str, int]:
    """A command without backticks, with the lines that the shell would go on to read."""
    parts, end = [label.value], at + 1
    heredocs = _HEREDOC.findall(label.value)
    while heredocs or re.search(r"(?:(?<!\\)\\|&&|\|)$", parts[-1]):
        if end == len(item.lines) or (not heredocs and _label(item.lines[end])):
            raise Mistake(
                item.line + at,
                "this command seems unfinished",
                "finish it, or put all of it in backticks or a code block",
            )
        parts.append(dedent(item.lines[end], " " * label.column))
        if not heredocs:
            heredocs = _HEREDOC.findall(parts[-1])
        elif parts[-1].lstrip("\t") == heredocs[0]:
            del heredocs[0]
        end += 1
    return "\n".join(parts), end


def _indented(lines: list[str], start: int, column: int) -> tuple[str, int]:
    if _BULLET.match(lines[start]):
        return "", start
    end = start
    while (n := _next_text(lines, end)) < len(lines) and indent(lines[n]) > column:
        end = n + 1
    margin = min((margin_of(x) for x in lines[start:end] if x.strip()), key=indent, default="")
    return "\n".join(dedent(line, margin) for line in lines[start:end]), end


def _id(value: str, number: int) -> str:
    value = unicodedata.normalize("NFC", value)
    if value.lower() in _NOTHING:
        raise Mistake(number, f'"after: {value}" means no step', "choose another id")
    if not (
        0 < len(value) <= MAX_ID_LENGTH
        and is_wordlike(value[0])
        and all(is_wordlike(c) or c in "_.-" for c in value)
    ):
        raise Mistake(
            number,
            f'"{one_line(value)}" cannot be an id',
            f"use a letter or digit, then up to {MAX_ID_LENGTH - 1} more, or any of _ . -",
        )
    return value


def _ids(value: str) -> tuple[str, ...]:
    value = re.sub(r"(?<=\S) and (?=\S)", ",", unicodedata.normalize("NFC", value))
    ids = re.findall(r"[^\s,;\uff0c\u3001`*\"'\[\]]+", value)
    return () if len(ids) == 1 and ids[0].lower() in _NOTHING else tuple(dict.fromkeys(ids))


def _agent(value: str, number: int) -> str:
    if not re.fullmatch(r"[^\s,]+", value) or not value.isprintable():
        raise Mistake(
            number, f'"{one_line(value)}" is not the name of an agent', 'give one, as for "--agent"'
        )
    return value


def _retries(value: str, number: int) -> int:
    if not re.fullmatch(r"\d{1,3}", value) or int(value) > _MAX_RETRIES:
        raise Mistake(
            number,
            f'"{one_line(value)}" is not a number of retries',
            f"give a whole number from 0 to {_MAX_RETRIES}",
        )
    return int(value)


def _seconds(value: str, number: int) -> float:
    parts = _DURATION.findall(value.lower())
    if not _DURATION.sub("", value.lower()):
        if len(parts) == 1 and not parts[0][1]:
            parts = [(parts[0][0], "s")]
        if all(unit in _UNITS for _, unit in parts) and (
            seconds := sum(float(amount) * _UNITS[unit] for amount, unit in parts)
        ):
            return seconds
    raise Mistake(
        number, f'"{one_line(value)}" is not a timeout', "give a time such as 90s, 10m or 1h30m"
    )
