"""Agents as data: the built-in ones, and those in the operator's TOML file."""

import codecs
import difflib
import os
import shlex
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from attrs import Factory, frozen

from ..protocol.errors import Code, CompassError
from ..protocol.fields import NAME, VARIABLE
from ..protocol.limits import MiB
from .built_in import BUILT_IN
from .versions import Versions

_KEYS = (
    "acp",
    "command",
    "env",
    "pass_env",
    "model_env",
    "auth_method",
    "home",
    "install_hint",
    "login_hint",
)
_OPERATORS = {"|", "||", "&&", ";", "<", ">", ">>", "2>&1"}


@frozen
class Definition:
    """How to run one agent."""

    command: tuple[str, ...]
    # If this is false, it reads each prompt on stdin.
    speaks_acp: bool
    env: Mapping[str, str] = Factory(dict)
    # The names of the runner's own variables that it gets, if they are set.
    pass_env: tuple[str, ...] = ()
    # Further names, each passed on only while the variable that it is listed under is on. A
    # cloud's credentials are often set for other reasons, and reach far beyond a model.
    pass_env_if: Mapping[str, tuple[str, ...]] = Factory(dict)
    # Given all its variables, this returns those that the program needs in order to obey them.
    derive_env: Callable[[Mapping[str, str]], dict[str, str]] | None = None
    # Given its variables, this returns the URLs of its models, which `--allow-host` allows too.
    providers: Callable[[Mapping[str, str]], list[str]] | None = None
    # The id that is sent in ACP's `authenticate`.
    auth_method: str | None = None
    # What `doctor` compares the installed versions with.
    versions: Versions | None = None
    # The variable from which it reads the name of its model.
    model_env: str | None = None
    # The text of each file for the container's HOME, by relative path.
    home: Mapping[str, str] = Factory(dict)
    # Given its variables, this returns files that take the place of those in `home`.
    derive_home: Callable[[Mapping[str, str]], Mapping[str, str]] | None = None
    install_hint: str = ""
    login_hint: str = ""
    built_in: bool = False

    @property
    def variables(self) -> set[str]:
        """The names of the variables that configure it."""
        conditional = (name for names in self.pass_env_if.values() for name in names)
        return {*self.env, *self.pass_env, *conditional, *filter(None, [self.model_env])}


class _BadDefinition(Exception):
    """A key of an agent's definition is wrong."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def load(path: Path | None) -> dict[str, Definition]:
    """Return the built-in agents and the file's. A table named after a built-in one adds to it.

    This blocks. It raises `CompassError`, with the key and the fix, for a file that is not valid.
    """
    try:
        tables = _tables(_read(path)) if path else {}
        folder = path.absolute().parent if path else Path()
        return {name: _define(name, tables.get(name), folder) for name in BUILT_IN | tables}
    except _BadDefinition as error:
        raise CompassError(Code.INVALID_ARGUMENT, f"{path}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MiB + 1)
        if len(data) > MiB:
            raise _BadDefinition("too large", f"the limit is {MiB} bytes; is it the right file?")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise _BadDefinition("cannot read it", f"{error.strerror}; check --agents") from None
    except UnicodeError:
        raise _BadDefinition("not UTF-8", "convert it, say with iconv") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        fix = 'a line looks like [agents.NAME] or key = "text"'
        if any(pasted in text for pasted in "\u00a0\u201c\u201d"):
            fix = "retype its no-break spaces and curly quotes as plain ones"
        raise _BadDefinition("not valid TOML", f"{error}; {fix}") from None


def _tables(document: dict[str, Any]) -> dict[str, Any]:
    for key in document.keys() - {"agents"}:
        raise _BadDefinition(key, "unknown key; put each agent under a header [agents.NAME]")
    tables = document.get("agents", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise _BadDefinition("agents", "put each agent under a header [agents.NAME]")
    return tables


def _define(name: str, table: dict[str, Any] | None, folder: Path) -> Definition:
    where, base, own = f"agents.{name}", BUILT_IN.get(name, {}), table or {}
    if name == "shell":
        raise _BadDefinition(
            where, "`shell` runs the plans' commands and checks; choose another name"
        )
    if not NAME.allows(name):
        raise _BadDefinition(where, f"the name must be {NAME.expected}")
    _check_keys(where, own)
    # A built-in agent's other keys are meant for its ACP program, so a `command` drops them.
    base = {} if "command" in own else base
    merged = base | own
    if ("acp" in merged) == ("command" in merged):
        raise _BadDefinition(
            where,
            "give exactly one of `acp`, for a program that speaks the Agent Client Protocol,"
            " and `command`, for one that reads the prompt on stdin",
        )
    kind = "acp" if "acp" in merged else "command"
    env = base.get("env", {}) | _texts(f"{where}.env", own.get("env", {}))
    home = base.get("home", {}) | _texts(f"{where}.home", own.get("home", {}))
    replaces_a_file = own.get("home", {}).keys() & base.get("home", {})
    passed = _list(f"{where}.pass_env", own.get("pass_env", []), '["MY_API_KEY"]')
    _check_variables(f"{where}.env", env)
    _check_variables(f"{where}.pass_env", passed)
    if (model_env := own.get("model_env")) is not None:
        _check_variables(f"{where}.model_env", [_text(f"{where}.model_env", model_env)])
    auth_method = _text(f"{where}.auth_method", merged.get("auth_method", ""))
    if auth_method and kind == "command":
        raise _BadDefinition(f"{where}.auth_method", "only an `acp` agent logs in; remove it")
    for file in map(PurePosixPath, home):
        if file.is_absolute() or not file.parts or {"..", "~"} & set(file.parts):
            raise _BadDefinition(
                f"{where}.home", f'{file} must be a path inside HOME, such as ".my/rc"'
            )
    return Definition(
        command=_command(f"{where}.{kind}", merged[kind], folder),
        speaks_acp=kind == "acp",
        env=env,
        pass_env=(*base.get("pass_env", ()), *passed),
        pass_env_if=base.get("pass_env_if", {}),
        derive_env=base.get("derive_env"),
        providers=base.get("providers"),
        auth_method=auth_method or None,
        versions=None if "acp" in own else base.get("versions"),
        model_env=model_env,
        home=home,
        derive_home=None if replaces_a_file else base.get("derive_home"),
        install_hint=_text(
            f"{where}.install_hint", merged.get("install_hint", f"correct {where}.{kind}")
        ),
        login_hint=_text(
            f"{where}.login_hint",
            merged.get("login_hint", f"export its key, and name that in {where}.pass_env"),
        ),
        built_in=table is None,
    )


def _check_keys(where: str, table: dict[str, Any]) -> None:
    for key in table:
        if key not in _KEYS:
            near = difflib.get_close_matches(key.lower(), _KEYS, 1)
            fix = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(_KEYS)}"
            raise _BadDefinition(f"{where}.{key}", f"unknown key; {fix}")


def _check_variables(key: str, names: Collection[str]) -> None:
    for name in names:
        if not VARIABLE.allows(name):
            # What follows an equals sign may be a secret.
            shown = name.partition("=")[0] + "=..." * ("=" in name)
            raise _BadDefinition(key, f"the name {shown!r} must be {VARIABLE.expected}")


def _command(key: str, value: object, folder: Path) -> tuple[str, ...]:
    example = '["program", "--flag"]'
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise _BadDefinition(
                key, f"{str(error).lower()}; write a list, such as {example}"
            ) from None
        if _OPERATORS.intersection(value):
            raise _BadDefinition(key, 'no shell reads it; write ["sh", "-c", "..."] to get one')
    words = _list(key, value, example)
    if not words or not words[0].strip():
        raise _BadDefinition(key, f"it names no program; write, say, {example}")
    program = os.path.expanduser(words[0])
    # Left relative, it would be looked for in the workspace, where an agent can write.
    return (str(folder / program) if "/" in program else program, *words[1:])


def _list(key: str, value: object, example: str) -> list[str]:
    if not isinstance(value, list):
        raise _BadDefinition(key, f"it must be a list, such as {example}")
    return [_text(key, each) for each in value]


def _texts(key: str, value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise _BadDefinition(key, 'it must be a table, such as { "NAME" = "text" }')
    return {_text(key, name): _text(f"{key}.{name}", each) for name, each in value.items()}


def _text(key: str, value: object) -> str:
    if isinstance(value, dict):
        raise _BadDefinition(key, "expected text, not a table; a name with a dot needs quotes")
    if not isinstance(value, str):
        raise _BadDefinition(key, "expected text; put it in quotes")
    if "\0" in value:
        raise _BadDefinition(key, "it holds a NUL character; remove that")
    return value
