"""Parsers for what users type. Each is a click `type`, and raises `click.BadParameter`."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import click
from attrs import field, frozen

from ..protocol.durations import parse_duration
from ..protocol.fields import LABEL, MODEL, NAME, VARIABLE
from ..protocol.limits import MAX_SECRET_BYTES
from ..protocol.workspaces import Branch, Revision

_MAX_PIDS = 2**22  # This is Linux's own maximum.


def text(value: str) -> str:
    """Accept UTF-8 text.

    Python keeps bytes that the locale cannot decode as surrogates, but they may still be valid
    UTF-8.
    """
    try:
        return value.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise click.BadParameter("it is not valid UTF-8; convert it, say with iconv") from None


def name(value: str) -> str:
    if not NAME.allows(value):
        raise click.BadParameter(f"{value!r} must be {NAME.expected}")
    return value


def agents(value: str) -> tuple[str, ...]:
    """Parse `A` or `A,B`: an agent, and those that take over from it."""
    names = tuple(each.strip() for each in value.split(","))
    if names[1:] and not all(names):
        raise click.BadParameter(f"{value!r} has an empty name; write it as in claude,codex")
    for at, each in enumerate(names):
        if name(each) in names[:at]:
            raise click.BadParameter(f"{each} is named twice; name each agent once")
    if names[1:] and "shell" in names:
        raise click.BadParameter("shell runs commands and has no provider; name it alone")
    return names


def label(value: str) -> str:
    if not LABEL.allows(value):
        raise click.BadParameter(f"{value!r} must be {LABEL.expected}")
    return value


def model(value: str) -> str:
    """Accept the name of a model, or an empty one for the agent's own choice."""
    if value and not MODEL.allows(value):
        raise click.BadParameter(f"{value!r} must be {MODEL.expected}")
    return value


def command(value: str) -> str:
    """Accept a shell command that travels with a plan. A blank one becomes empty, for none."""
    if len((value := text(value)).encode()) > MAX_SECRET_BYTES:
        raise click.BadParameter(f"it is over {MAX_SECRET_BYTES} bytes; put it in a script")
    return value if value.strip() else ""


def _git_name(value: str, kind: object) -> str:
    if not (rule := get_args(kind)[1]).allows(value := text(non_empty(value))):
        raise click.BadParameter(f"{value!r} must be {rule.expected}, as git allows")
    return value


def branch(value: str) -> str:
    return _git_name(value.removeprefix("refs/heads/"), Branch)


def revision(value: str) -> str:
    return _git_name(value, Revision)


def non_empty(value: str) -> str:
    """Refuse an empty value, where falling back to the default would act on the wrong thing."""
    if not value.strip():
        raise click.BadParameter("it is empty; if it comes from a variable, is that set?")
    return value


def word(value: str) -> str:
    """Accept an argument for another program, which must not take it for an option."""
    if not re.fullmatch(r"[^\s-]\S*", non_empty(value)):
        raise click.BadParameter(f"{value!r} must have no spaces and not begin with a dash")
    return value


def path(value: str) -> Path:
    return Path(os.path.expanduser(non_empty(value))).absolute()


def folder(value: str) -> Path:
    """Accept the path of a folder, which need not exist yet."""
    if os.path.exists(found := path(value)) and not os.path.isdir(found):
        raise click.BadParameter(f"{found} is not a folder")
    return found


def _mebibytes(value: str, least: int) -> int:
    """Turn a size such as `512m`, `1.5G` or `4GiB` into whole mebibytes."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mg])(?:i?b?)", value.strip().lower())
    mebibytes = int(float(found[1]) * {"m": 1, "g": 1024}[found[2]]) if found else 0
    if mebibytes < least:
        raise click.BadParameter(f"{value!r} is not a size of {least}m or more, such as 512m or 4g")
    return mebibytes


def size(value: str) -> int:
    """Return a size in bytes. One that no disk could hold is cut to what a frame can carry."""
    return min(_mebibytes(value, 1), 2**32) * 2**20


def memory(value: str) -> str:
    """Return a size in Podman's notation, in which "0" means no limit."""
    if re.fullmatch(r"0+(\.0+)? ?([mg]i?b?)?", value.strip().lower()):
        return "0"
    with _or_no_limit():
        return f"{_mebibytes(value, 6)}m"  # This is Podman's own minimum.


def cpus(value: str) -> float:
    """Return a number of CPUs, or 0 for no limit."""
    with _or_no_limit():
        return 0 if re.fullmatch(r"0*\.?0+", value) else amount(value)


def pids(value: str) -> int:
    """Return a number of processes, or 0 for no limit."""
    with _or_no_limit():
        count = int(value) if re.fullmatch(r"\d{1,7}", value.strip()) else -1
        if count and not 8 <= count <= _MAX_PIDS:
            raise click.BadParameter(f"{value!r} is not a whole number from 8 to {_MAX_PIDS}")
        return count


@contextmanager
def _or_no_limit() -> Iterator[None]:
    try:
        yield
    except click.BadParameter as error:
        raise click.BadParameter(f"{error.message}, or 0 for no limit") from None


def variable(value: str) -> str:
    if not VARIABLE.allows(value):
        # What follows an equals sign may be a secret.
        shown = re.sub(r"(?s)=.*", "=...", value)
        raise click.BadParameter(f"the name {shown!r} must be {VARIABLE.expected}")
    return value


@frozen
class Assignment:
    """A value of `--env`."""

    name: str
    value: str = field(repr=False)
    # Whether the value is from our own environment.
    is_exported: bool = False

    @classmethod
    def parse(cls, typed: str) -> "Assignment":
        """Parse `NAME=VALUE`, or a bare `NAME`, which takes its value from our own environment."""
        key, equals, given = typed.partition("=")
        variable(key)
        if not equals and key not in os.environ:
            raise click.BadParameter(f"{key} is not set; export it, or write {key}=VALUE")
        return cls(key, text(given if equals else os.environ[key]), is_exported=not equals)


def seconds(value: str) -> float:
    """Turn a time such as `90`, `1.5s`, `1h30m` or `2w` into seconds."""
    if re.match(r"\s*-\.?\d", value):
        raise click.BadParameter(f"{value!r} is negative; give a time such as 90s, 10m or 30d")
    if (total := parse_duration(value)) is None:
        raise click.BadParameter(f"{value!r} is not a length of time, such as 90s, 10m or 30d")
    return total


def positive_seconds(value: str) -> float:
    if not (total := seconds(value)):
        raise click.BadParameter("it must be more than 0")
    return total


def age(value: str) -> float:
    """Parse a time that must have a unit, because someone who types 30 may mean days."""
    if (total := seconds(value)) and not value.strip()[-1].isalpha():
        raise click.BadParameter(f"{value!r} needs a unit: s, m, h, d or w, as in 30d")
    return total


def amount(value: str) -> float:
    if not re.fullmatch(r"\d{0,12}\.?\d{1,12}", value) or not float(value):
        raise click.BadParameter(f"{value!r} is not a number above 0, such as 5 or 0.25")
    return float(value)


def address(value: str) -> tuple[str, int]:
    """Parse `HOST:PORT`, `[IPV6]:PORT` or a port alone, which means loopback."""
    found = re.fullmatch(r"(?:\[([^\]]+)\]:|([^:\[\]]*):)?(\d{1,5})", value)
    if not found or int(found[3]) > 65535:
        raise click.BadParameter(f"{value!r} is not HOST:PORT, such as 127.0.0.1:7433 or [::1]:0")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def read_stdin(limit: int) -> str:
    """Return standard input as text. It must be UTF-8 within `limit` bytes."""
    data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
    if len(data) > limit:
        raise click.UsageError(f"standard input is over the limit of {limit} bytes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeError:
        raise click.UsageError("standard input is not UTF-8; convert it, say with iconv") from None
