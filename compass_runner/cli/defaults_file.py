"""Reads and checks `compass.toml`.

The file comes with a cloned repository, so it must not decide what belongs to the person who runs
it: which programs the agents are, what they may do, and where they run. Such keys are refused, and
so are the variables and paths that would have the same effect.
"""

import difflib
import logging
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from click import BadParameter

from ..agents.definitions import Definition
from ..agents.interface import MODEL_VARIABLE
from ..plans import parser
from ..protocol.durations import MAX_SECONDS
from ..protocol.errors import CompassError
from ..protocol.limits import MAX_RETRIES, MAX_SECRET_BYTES, KiB
from . import values
from .failures import Refused
from .plan_flags import MAX_PARALLEL

log = logging.getLogger(__name__)

_LIMIT = 64 * KiB
# The memory that tomllib needs grows with the square of the number of dots in a key.
_MAX_DOTS = 500
_KEYS = ("agent", "model", "setup", "check", "retries", "timeout", "max_parallel", "copy", "env")
_NO_AGENT = (
    "this file cannot define an agent; do that in ~/.config/compass-runner/agents.toml,"
    " or in the file of --agents"
)
_FORBIDDEN = {
    **dict.fromkeys(("agents", "acp", "command", "pass_env", "model_env", "home"), _NO_AGENT),
    **dict.fromkeys(
        ("engine", "podman", "image", "network", "memory", "cpus", "pids_limit"),
        "this file cannot choose an engine; pass --engine and its flags to `run` or `connect`",
    ),
    **dict.fromkeys(
        ("allow", "allow_commands", "permission", "permissions"),
        "this file cannot grant a permission; pass --allow-commands to `run` or `connect`",
    ),
    **dict.fromkeys(
        ("allow_host", "allow_hosts", "allow_questions", "max_peers", "peer_depth"),
        "this file cannot grant a permission; only the flags of `run` and `connect` can",
    ),
}
# Line by line, these choose an agent's settings, its program, code that is loaded into it or that
# it runs without asking, and where its requests and its key go.
_AGENT_VARIABLES = re.compile(
    r"""(ANTHROPIC|CLAUDE|GEMINI|OPENCODE|OPENAI|OPENROUTER|CODEX|COMPASS|XDG)_.* | HOME
    | GOOGLE_(API|APPLICATION|CLOUD|GEMINI|GENAI|GENERATIVE|VERTEX)_.* | AWS_.* | CLOUD_ML_REGION
    | INITIAL_AGENT_MODE | DEFAULT_AUTH_REQUEST | MODEL_PROVIDER
    | PATH | (NODENV|NVM|VOLTA|ASDF|MISE|NPM_CONFIG)_.*
    | (LD|BUN)_.* | NODE_(OPTIONS|PATH) | SHELL | BASH_ENV | ZDOTDIR | GIT_(?!AUTHOR_|COMMITTER_).*
    | (HTTPS?|ALL|NO)_PROXY | SSL_CERT_.* | NODE_(EXTRA_CA_CERTS|TLS_.*)""",
    re.VERBOSE | re.IGNORECASE,
)
_CURLY = "[\u2018\u2019\u201c\u201d\u201e]"
_ODD_SPACE = "[\u00a0\u200b\u202f\u3000]"
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "a table",
}


def read(path: Path, name: str, defined: Mapping[str, Definition]) -> dict[str, Any]:
    """Return the file's checked values, by their keys. This blocks.

    `name` is what messages call the file, and `defined` has the agents whose variables it may not
    set. Raises `Refused`, with the key or the line and the fix.
    """
    text = _read_text(path, name)
    found: dict[str, Any] = {}
    for typed, value in _parse(text, name).items():
        key = _normalize(typed)
        with _at(name, typed):
            if key in found:
                raise BadParameter(f"{key} is given twice; delete one")
            found[key] = _value(key, value, path.parent)
        if key in ("setup", "check") and re.search(f"[ =]{_CURLY}|{_ODD_SPACE}", found[key]):
            log.warning(
                "%s: %s has curly quotes or no-break spaces, which a shell takes for letters;"
                " retype them unless that is meant",
                name,
                key,
            )
    if "env" in found:
        found["env"] = _variables(found["env"], text, name, defined)
    return found


@contextmanager
def _at(name: str, key: str) -> Iterator[None]:
    """Turn a `BadParameter` from the block into a refusal that names the file and the key."""
    try:
        yield
    except BadParameter as error:
        raise Refused(
            f"{name}: {key if key.isprintable() else ascii(key)}: {error.message}"
        ) from None


def _normalize(key: str) -> str:
    return key.lower().replace("-", "_")


def _read_text(path: Path, name: str) -> str:
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise Refused(f"{name}: it is not a file; remove or rename it")
    try:
        with path.open("rb") as file:
            data = file.read(_LIMIT + 1)
    except OSError as error:
        raise Refused(f"{name}: {error.strerror}; make it readable, or remove it") from None
    if len(data) > _LIMIT:
        raise Refused(f"{name} is over the limit of {_LIMIT} bytes; move long commands to scripts")
    try:
        return parser.decode(data, name)
    except CompassError as error:
        raise Refused(error.message) from None


def _parse(text: str, name: str) -> dict[str, Any]:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if line.count(".") > _MAX_DOTS:
            raise Refused(f"{name}: line {number} is nested too deeply, or too long; split it")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Refused(f"{name}: a value is nested too deeply; remove its brackets") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = lines[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise Refused(f"{name}: {error}; {_syntax_fix(str(error), line)}") from None
    except ValueError:
        raise Refused(f"{name}: a number is too long; shorten it, or put it in quotes") from None


def _syntax_fix(error: str, line: str) -> str:
    if re.search(_CURLY, line):
        return "retype its curly quotes as straight ones"
    if re.search(_ODD_SPACE, line):
        return "retype its no-break spaces, or other unusual ones, as plain spaces"
    if line.lstrip().startswith("```"):
        return "delete the ``` lines, which are Markdown"
    if "overwrite" in error or "twice" in error:
        return "give each key once"
    if "\\" in line:
        return "use single quotes around text that has a backslash"
    return 'write key = value, with text in quotes, as in timeout = "10m"'


def _value(key: str, value: object, folder: Path) -> object:
    """Check the value of one top-level key. Raises `BadParameter`."""
    match key, value:
        case "agent", dict():
            raise BadParameter(_NO_AGENT)
        case "agent", _:
            names = value if isinstance(value, list) else [value]
            if (agents := values.agents(",".join(map(_text, names)))) == ("shell",):
                raise BadParameter(
                    "this file cannot choose shell, which would run every prompt as a command;"
                    " pass --agent shell"
                )
            return agents
        case "model", _:
            return values.model(_text(value).strip())
        case "setup" | "check", list():
            raise BadParameter("expected one command; join several with &&")
        case "setup" | "check", _:
            return values.command(_text(value))
        case "retries", _:
            return _whole_number(value, 0, MAX_RETRIES)
        case "max_parallel", _:
            return _whole_number(value, 1, MAX_PARALLEL)
        case "timeout", _:
            return _seconds(value)
        case "copy", _:
            paths = value if isinstance(value, list) else [value]
            return tuple(dict.fromkeys(_path_inside(folder, _text(each)) for each in paths))
        case "env", dict():
            return value
        case "env", _:
            raise BadParameter('expected a table; write [env], and below it lines like CI = "1"')
    raise BadParameter(_FORBIDDEN.get(key) or _unknown(key, value))


def _unknown(key: str, value: object) -> str:
    if isinstance(value, dict) and not value.keys().isdisjoint(_KEYS):
        return f"unknown table; delete the line [{key}], since only [env] has a header"
    near = difflib.get_close_matches(key, _KEYS, 1) or ["env"] * key.startswith("env")
    fix = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(_KEYS)}"
    return f"unknown key; {fix}"


def _text(value: object) -> str:
    if not isinstance(value, str):
        kind = _KINDS.get(type(value), "a date or time")
        raise BadParameter(f"expected text in quotes, not {kind}")
    if "\0" in value:
        raise BadParameter("it holds a NUL character; remove that")
    if len(value.encode()) > MAX_SECRET_BYTES:
        raise BadParameter(f"it is over {MAX_SECRET_BYTES} bytes; shorten it")
    return value


def _whole_number(value: Any, low: int, high: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}", value.strip()):
        value = int(value)
    if type(value) not in (int, float) or not low <= value <= high or value % 1:
        raise BadParameter(f"expected a whole number from {low} to {high}")
    return int(value)


def _seconds(value: Any) -> float:
    if isinstance(value, str):
        return values.positive_seconds(value.lower())
    if type(value) not in (int, float) or not 0 < value <= MAX_SECONDS:
        raise BadParameter('expected seconds, or a time in quotes, such as 600 or "10m"')
    return float(value)


def _path_inside(folder: Path, typed: str) -> str:
    """Normalize a path to copy. Links are followed, since the repository can hold those too."""
    path = os.path.normpath(typed)
    if typed.isprintable() and not typed.startswith(("/", "~")):
        real = Path(os.path.realpath(folder / path))
        if folder in real.parents and {"..", ".git"}.isdisjoint(
            (*Path(path).parts, *real.relative_to(folder).parts)
        ):
            return path
    raise BadParameter(
        f"{typed!r} must be a relative path that stays inside the repository and out of .git,"
        " also through links"
    )


def _variables(
    table: dict[str, Any], text: str, name: str, defined: Mapping[str, Definition]
) -> dict[str, str]:
    """Check the table `[env]` of the file whose whole text is `text`."""
    reserved = {variable for each in defined.values() for variable in each.variables}
    # tomllib does not keep how a number was typed, and reads 1.10 as 1.1 and 0o22 as 18.
    spellings = defaultdict(set)
    for key, number in re.findall(r"""\b(\w+)["']?\s*=\s*([\w.+-]+)|#.*""", text):
        spellings[key].add(number)
    env = {}
    for key, value in table.items():
        with _at(name, f"env.{key}"):
            if not key.isupper() and _normalize(key) in (*_KEYS, *_FORBIDDEN):
                raise BadParameter("a key below [env] is a variable; move it above that line")
        with _at(name, "env"):
            values.variable(key)
        with _at(name, f"env.{key}"):
            if key == MODEL_VARIABLE:
                raise BadParameter("use the key model, above [env]")
            if key in reserved or _AGENT_VARIABLES.fullmatch(key):
                raise BadParameter(
                    "this file cannot set a variable that may change an agent's program,"
                    " permissions or provider; pass it with --env, or set it in the command"
                    " that needs it"
                )
            env[key] = _variable_text(value, spellings[key])
    return env


def _variable_text(value: Any, spellings: set[str]) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and abs(value) < 2**63:
        if str(value) not in spellings:
            raise BadParameter(f"as a number it would become {value}; put it in quotes")
        return str(value)
    return _text(value)
