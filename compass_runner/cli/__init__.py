"""The command line. It parses arguments, calls the client and prints the answer.

`commands` has a module for each command or group, and `views` has all that renders. The modules
beside this one hold what they share: options, signals, logging, output and exit codes. A command's
module is imported only when that command is used, so that `--help` is fast.
"""

import difflib
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import click

from . import this_process

# For each section of `--help`, this gives each command's module and its one-line summary.
_COMMANDS = {
    "Run work": {
        "run": ("run", "Run a Markdown plan, or prompts, through to checked and merged work."),
        "plan": ("plan", "List, show and cancel plans, or kill a step."),
        "ui": ("ui", "Open the web page, to watch and review plans."),
        "serve": ("serve", "Run the server."),
        "connect": ("connect", "Start a runner, and connect it to a server."),
    },
    "Act on a server": {
        "provision": ("sessions", "Make a container."),
        "start": ("sessions", "Start a session in a container."),
        "prompt": ("prompt", "Give a session a turn, and show its output."),
        "cancel": ("sessions", "End a session's running and queued turns."),
        "stop": ("sessions", "End a session's processes."),
        "reload": ("sessions", "Restart a session's agent in place."),
        "resume": ("sessions", "Start a stopped session again."),
        "remove": ("sessions", "Delete a container."),
        "status": ("status", "List sessions and their states."),
        "logs": ("status", "Show a session's transcript."),
    },
    "Examine a runner": {
        "doctor": ("doctor", "Check git, the engine, the agents and the state folder."),
        "timeline": ("timeline", "Draw a trace: when each command waited and ran."),
        "conform": ("conform", "Check any runner against the protocol."),
    },
    "Administer": {
        "runners": ("fleet", "List a server's runners, and how busy they are."),
        "drain": ("fleet", "Empty a runner, and place nothing more on it."),
        "token": ("tokens", "Create, list and revoke tokens."),
        "secret": ("secret", "Set, list and remove the secrets that sessions get."),
        "config": ("config", "Push the config files that sessions get."),
        "prune": ("prune", "Delete old sessions, transcripts and plans."),
    },
}
_MODULES = {name: home for section in _COMMANDS.values() for name, (home, _) in section.items()}


def _note_log_format(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    # A command's copy of the option must not let the environment override the program's flag.
    typed = ctx.get_parameter_source("log_format") is click.core.ParameterSource.COMMANDLINE
    if value is not None and (typed or "log_format" not in ctx.meta):
        ctx.meta["log_format"] = value


_LOG_FORMAT = click.Option(
    ["--log-format"],
    type=click.Choice(["text", "json"]),
    envvar="COMPASS_LOG_FORMAT",
    show_envvar=True,
    expose_value=False,
    callback=_note_log_format,
    help="With json, each log line is one JSON object.",
)
# These commands also take `--log-format` after their own names.
_SERVICES = ("serve", "connect")


class _LazyGroup(click.Group):
    """A group that lists its commands from `_COMMANDS`, and imports only the one that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        with this_process.importing():
            module = importlib.import_module(f"{__name__}.commands.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        if cmd_name in _SERVICES and _LOG_FORMAT not in command.params:
            command.params.append(_LOG_FORMAT)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        unknown = args[0] not in _MODULES and not ctx.resilient_parsing
        if unknown and (near := difflib.get_close_matches(args[0], _MODULES, 1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name, line) for name, (_, line) in section.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from .failures import reported
        from .log import logging_to_stderr

        with reported(ctx.meta), logging_to_stderr(ctx.params["verbose"], ctx.meta):
            return super().invoke(ctx)


@click.group(
    cls=_LazyGroup,
    params=[_LOG_FORMAT],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="compass-runner")
@click.option("-v", "--verbose", count=True, help="Log more to stderr; twice for debugging.")
def program(verbose: int) -> None:
    """Run coding agents and commands in containers, concurrently, losing nothing.

    Exits 0 for success, 1 for failed or interrupted work, and 2 for bad usage or input.

    \b
    Examples:
      compass-runner run plan.md
      compass-runner run --agent shell -p 'echo one' -p 'echo two'
    """


def main(args: Sequence[str] | None = None) -> None:
    """Run the program. This always ends by raising `SystemExit`."""
    if sys.platform == "win32":
        sys.exit("Error: the compass-runner command does not run on Windows; run it in WSL")
    this_process.fill_closed_streams()
    this_process.collect_less_often()
    try:
        program.main(args, prog_name="compass-runner")
    finally:
        gc.freeze()  # Otherwise the collector would walk every object once more at exit.
