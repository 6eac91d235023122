"""Reads the value of each field that is not a command."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ...protocol.durations import parse_duration
from ...protocol.fields import MODEL, VARIABLE
from ...protocol.limits import MAX_RETRIES, MAX_SECRET_BYTES
from .labels import BULLET, Label, read_label
from .lines import PlanSyntaxError, indent, one_line

MAX_ID_LENGTH = 64
_MAX_ARTIFACTS = 100
_MAX_PATH_LENGTH = 1024
_NOTHING = ("none", "nothing", "-")
_LISTS = ("after", "needs", "artifacts", "env")
_MARKUP = " `*\"'"

_APPROVALS = {
    **dict.fromkeys(("start", "true", "yes"), "start"),
    **dict.fromkeys(("false", "no", "none"), None),
    "land": "land",
}
# No text, text after code, or only words, of which the first has a capital or one is an article.
_SENTENCE = re.compile(
    r"|`[^`]*`.*[^`]|(?=[A-Z]|.*\b(?:the|an?|that|is|are|should)\b)[^\W\d_]+(?:,? [^\W\d_]+){2,}\.?"
)
# What the line of a further value looks like, when it is indented under its field.
_FURTHER = {
    "env": re.compile(r"`?[A-Za-z_]\w*=.*"),
    "artifacts": re.compile(r"[^\s,]+(?:, *[^\s,]+)*,?"),
}
_PATH = re.compile(r"`([^`]+)`|\"([^\"]+)\"|'([^']+)'|([^\s,]+)")


def read_setting(lines: Sequence[str], at: int, label: Label) -> tuple[str, int]:
    """Return a field's value and the next line's offset. A list may take several lines."""
    parts, at, name = [label.value], at + 1, label.word
    while name in _LISTS and at < len(lines):
        line = lines[at]
        text = BULLET.sub("", line, 1).strip()
        is_listed = not label.value and indent(line) >= label.column and BULLET.match(line)
        is_further = (
            name in _FURTHER and indent(line) > label.column and _FURTHER[name].fullmatch(text)
        )
        follows_comma = name != "env" and parts[-1].endswith(",")
        if read_label(line) or not (is_listed or is_further or follows_comma):
            break
        parts.append(text if is_listed or is_further else line.strip())
        at += 1
    return "\n".join(parts).strip(), at


def convert(name: str, value: str, line: int) -> Any:
    """Return what a field's value means. Raises `PlanSyntaxError` if it means nothing."""
    # Quotes and stars belong to a variable's value, or to a pattern of paths.
    return _CONVERTERS[name](value if name in ("env", "artifacts") else value.strip(_MARKUP), line)


def looks_right(name: str, value: str) -> bool:
    """Return whether a value is clearly one of this field, and no piece of a sentence."""
    if name in ("run", "check"):
        return len(value) > 1000 or _SENTENCE.fullmatch(value) is None
    try:
        convert(name, value, 0)
    except PlanSyntaxError:
        return False
    parts = [part.strip() for part in re.split(r"[,;\n]| and ", value)]
    if name == "artifacts":
        return all(" " not in part or re.search(r"[`/*]|\.\w", part) for part in parts)
    return name not in ("after", "needs") or (bool(value) and not any(" " in p for p in parts))


def fix_for(name: str, value: str) -> str:
    """Say how to write a value that does not look right."""
    try:
        convert(name, value, 0)
    except PlanSyntaxError as error:
        return error.fix
    return "separate its values with commas"


def is_wordlike(character: str) -> bool:
    """Return true for a letter or digit, and for the combining marks that `isalnum` refuses.

    Many scripts write their vowels with such marks.
    """
    return unicodedata.category(character)[0] in "LMN"


def _name(value: str, line: int, what: str) -> str:
    if not (
        0 < len(value := unicodedata.normalize("NFC", value[:1000])) <= MAX_ID_LENGTH
        and is_wordlike(value[0])
        and all(is_wordlike(c) or c in "_.-" for c in value)
    ):
        raise PlanSyntaxError(
            line,
            f'"{one_line(value)}" cannot be {what}',
            f"use a letter or digit, then up to {MAX_ID_LENGTH - 1} more, or any of _ . -",
        )
    return value


def _id(value: str, line: int) -> str:
    if value.lower() in _NOTHING:
        raise PlanSyntaxError(line, f'"after: {value}" means no step', "choose another id")
    return _name(value, line, "an id")


def _ids(value: str, line: int) -> tuple[str, ...]:
    value = re.sub(r"(?<=\S)\sand\s(?=\S)", ",", value)
    # Normalizing takes quadratic time on a long run of combining marks.
    found = re.findall(r"[^\s,;\uff0c\u3001`*\"'\[\]]+", value)
    ids = [unicodedata.normalize("NFC", each[:1000]) for each in found]
    return () if len(ids) == 1 and ids[0].lower() in _NOTHING else tuple(dict.fromkeys(ids))


def _agent(value: str, line: int) -> str:
    if not re.fullmatch(r"[^\s,]+", value) or not value.isprintable():
        raise PlanSyntaxError(
            line, f'"{one_line(value)}" is not the name of an agent', 'give one, as for "--agent"'
        )
    return value


def _retries(value: str, line: int) -> int:
    if not re.fullmatch(r"\d{1,3}", value) or int(value) > MAX_RETRIES:
        raise PlanSyntaxError(
            line,
            f'"{one_line(value)}" is not a number of retries',
            f"give a whole number from 0 to {MAX_RETRIES}",
        )
    return int(value)


def _seconds(value: str, line: int) -> float:
    if seconds := parse_duration(value.lower()):
        return seconds
    raise PlanSyntaxError(
        line, f'"{one_line(value)}" is not a timeout', "give a time such as 90s, 10m or 1h30m"
    )


def _approval(value: str, line: int) -> str | None:
    if value.lower() not in _APPROVALS:
        raise PlanSyntaxError(
            line, f'"{one_line(value)}" is nothing to approve', 'write "start" or "land"'
        )
    return _APPROVALS[value.lower()]


def _model(value: str, line: int) -> str:
    if not MODEL.allows(value):
        raise PlanSyntaxError(
            line, f'"{one_line(value)}" is not the name of a model', f"use {MODEL.expected}"
        )
    return value


def _lock(value: str, line: int) -> str | None:
    return None if value.lower() in _NOTHING else _name(value, line, "the name of a lock")


def _variables(text: str, line: int) -> list[tuple[str, str]]:
    return [_variable(_unquote(each.strip(), "`"), line) for each in text.split("\n")]


def _variable(text: str, line: int) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    unquoted = re.sub(r"""^("[^"]*"|'[^']*')""", "", value)
    fix = None
    if not equals or not VARIABLE.allows(name.removeprefix("`")):
        fix = f'write "env: NAME=value", where the name is {VARIABLE.expected}'
    elif len(value.encode()) > MAX_SECRET_BYTES:
        fix = f"keep its value under {MAX_SECRET_BYTES} bytes"
    elif value.startswith(tuple("\u2018\u201c\u201e")):
        fix = "put its value in straight quotes, not curly ones"
    elif re.search(r"[\s`][A-Za-z_]\w*=|^[^=]*[,;][A-Z_][A-Z\d_]*=", unquoted):
        fix = 'give each variable an "env:" line of its own, or put the value in quotes'
    elif re.search(r"`|\s#", name + unquoted):
        fix = "move any comment to another line, or put a value that has ` or # in quotes"
    if fix:  # The text is not shown, since it may hold a secret.
        raise PlanSyntaxError(line, "this is not one variable and its value", fix)
    return name, _unquote(value, "\"'")


def _unquote(text: str, quotes: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in quotes
    return text[1:-1] if is_quoted else text


def _paths(value: str, line: int) -> tuple[str, ...]:
    if value.startswith("[") and value.endswith("]") and value.count("[") == 1:
        value = value[1:-1]
    found = (match[match.lastindex or 0].strip() for match in _PATH.finditer(value))
    typed = [path for path in found if path not in ("", "and")]
    if not 0 < len(typed) <= _MAX_ARTIFACTS:
        fix = f'name 1 to {_MAX_ARTIFACTS} files or folders, as in "artifacts: dist"'
        raise PlanSyntaxError(line, f"this step has {len(typed)} artifacts", fix)
    if [path.lower() for path in typed] == ["none"]:
        return ()
    return tuple(dict.fromkeys(_path(each, line) for each in typed))


def _path(typed: str, line: int) -> str:
    path = posixpath.normpath(typed)
    is_outside = path.startswith(("/", "~/")) or path == "." or ".." in typed.split("/")
    is_unfit = len(path) > _MAX_PATH_LENGTH or not path.isprintable() or "\\" in path
    if is_outside or is_unfit or ".git" in path.lower().split("/"):
        raise PlanSyntaxError(
            line,
            f'"{one_line(typed)}" cannot be an artifact',
            'name a file or folder inside the workspace and outside .git, with "/" and no ".."',
        )
    # Outside quotes, a comma has split what was in braces.
    has_braces = path.count("{") != path.count("}") or re.search(r"{[^{},]*,", path)
    if path.startswith("!") or has_braces:
        raise PlanSyntaxError(
            line,
            f'"{one_line(typed)}" cannot be an artifact, since braces and "!" are not patterns',
            "name each path that is to be stored",
        )
    return path


_CONVERTERS: dict[str, Callable[[str, int], Any]] = {
    "id": _id,
    "after": _ids,
    "needs": _ids,
    "agent": _agent,
    "retries": _retries,
    "timeout": _seconds,
    "approve": _approval,
    "env": _variables,
    "model": _model,
    "lock": _lock,
    "artifacts": _paths,
}
