"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..link import discovery
from ..protocol.peers import MAX_PEER_DEPTH, MAX_PEERS
from ..runner.options import RunnerOptions
from . import values
from .env_file import EnvFile
from .log import raise_verbosity
from .target import Target

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def setting(flag: str, *name: str, **attributes: Any) -> Decorator:
    """Return an option that a variable can also set: `--state-dir` is `COMPASS_STATE_DIR`."""
    attributes.setdefault("envvar", "COMPASS_" + flag[2:].upper().replace("-", "_"))
    return click.option(flag, *name, show_envvar=True, show_default=True, **attributes)


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


def _or_default_folder(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path:
    return path or discovery.default_state_dir().absolute()


verbose = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    callback=lambda ctx, param, steps: raise_verbosity(steps),
    help="Log more to stderr; twice for debugging.",
)
state_dir = setting(
    "--state-dir",
    type=values.folder,
    callback=_or_default_folder,
    metavar="DIR",
    help="Where state is kept; by default ~/.local/state/compass-runner.",
)
_db = functools.partial(setting, "--db", type=values.non_empty, metavar="URL")
db = _db(help="The database, if not the one in the state folder.")
token_file = setting(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file that holds the token, instead of COMPASS_TOKEN.",
)
trust = _together(
    setting(
        "--ca-file",
        type=values.path,
        metavar="FILE",
        help="The certificate authorities to trust for wss://, instead of the system's.",
    ),
    setting(
        "--allow-insecure",
        is_flag=True,
        help="Send the token over plain ws:// even beyond loopback.",
    ),
)
keepalive = setting(
    "--keepalive",
    type=values.positive_seconds,
    default="10",
    metavar="SECONDS",
    help="The time between pings.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
session = click.argument("session", type=values.name)
container = click.argument("container", type=values.name)


def runner(command: Command) -> Command:
    """Add the options of every runner, passed on as `runner_options` and `trace`."""

    @setting(
        "--setup",
        type=values.text,
        metavar="CMD",
        help="Run through sh in each new container. If it fails, so does the provision.",
    )
    @setting(
        "--provision-timeout",
        type=values.positive_seconds,
        default="30m",
        metavar="TIME",
        help="How long making a container may take, with its clone and --setup.",
    )
    @setting(
        "--stop-grace",
        type=values.seconds,
        default="10",
        metavar="SECONDS",
        help="The time between TERM and KILL.",
    )
    @setting(
        "--trace",
        type=click.Path(dir_okay=False, path_type=Path),
        metavar="FILE",
        help="Record when each command waited and ran, for `timeline` or Perfetto.",
    )
    @functools.wraps(command)
    def with_runner_options(
        setup: str | None, provision_timeout: float, stop_grace: float, **rest: Any
    ) -> None:
        given = RunnerOptions(
            setup=setup, provision_timeout=provision_timeout, stop_grace=stop_grace
        )
        command(runner_options=given, **rest)

    return with_runner_options


def given_token(file: Path | None) -> str | None:
    """Return the token in `--token-file`, or else in `COMPASS_TOKEN`, or else None."""
    if file is None:
        return os.environ.get("COMPASS_TOKEN", "").strip() or None
    if not (token := discovery.read_token(file)):
        raise click.BadParameter(f"{file} is empty", param_hint="--token-file")
    return token


target_flags = _together(
    setting(
        "--server",
        envvar="COMPASS_URL",
        type=values.non_empty,
        metavar="URL",
        help="The server. Not needed on its own machine.",
    ),
    token_file,
    trust,
    state_dir,
    verbose,
)


def pass_target(command: Command) -> Command:
    """Pass the values of `target_flags` on as `target`."""

    @functools.wraps(command)
    def with_target(
        server: str | None,
        token_file: Path | None,
        ca_file: Path | None,
        allow_insecure: bool,
        state_dir: Path,
        **rest: Any,
    ) -> None:
        token = given_token(token_file)
        database = rest.pop("db", None)
        command(target=Target(server, token, state_dir, database, ca_file, allow_insecure), **rest)

    return with_target


# These are the options that say which server to act on.
target = _together(target_flags, pass_target)
# This is for commands that can also work on the state folder when no server is running.
target_or_folder = _together(
    target, _db(help="The database to open if no server is running, if not the state folder's.")
)


def env(command: Command) -> Command:
    """Add `--env` and `--env-file`, which are merged and passed on as `env`."""

    @click.option(
        "--env",
        type=values.Assignment.parse,
        multiple=True,
        metavar="NAME[=VALUE]",
        help="A variable for the agent, which inherits few of ours. Repeatable.",
    )
    @click.option(
        "--env-file",
        type=EnvFile.read,
        multiple=True,
        metavar="FILE",
        help="NAME=VALUE lines in dotenv syntax, with no $ expansion. Repeatable; --env wins.",
    )
    @functools.wraps(command)
    def with_env(
        env: tuple[values.Assignment, ...], env_file: tuple[EnvFile, ...], **rest: Any
    ) -> None:
        from_files = {name: value for file in env_file for name, value in file.variables.items()}
        command(env=from_files | {each.name: each.value for each in env}, **rest)

    return with_env


def peers(command: Command) -> Command:
    """Add the limits on peers, passed on as `max_peers` and `peer_depth`."""

    @click.option(
        "--max-peers",
        type=click.IntRange(0, MAX_PEERS),
        default=0,
        metavar="N",
        help="Let an agent spawn other agents, and have this many of them at once.",
    )
    @click.option(
        "--peer-depth",
        type=click.IntRange(1, MAX_PEER_DEPTH),
        default=1,
        metavar="N",
        help="With 2 or more, peers may spawn peers too. All count against --max-peers.",
    )
    @functools.wraps(command)
    def with_peers(**given: Any) -> None:
        if given["peer_depth"] > 1 and not given["max_peers"]:
            raise click.UsageError("--peer-depth has no effect without peers; add --max-peers N")
        command(**given)

    return with_peers
