"""`prune`, `config` and `secret`. None needs a running server."""

import json
import logging
import os
from pathlib import Path

import click

from ...protocol.limits import MAX_SECRET_BYTES
from .. import options, values
from ..output import print_line
from ..target import Target

log = logging.getLogger(__name__)

_SHORT = 6  # Characters.


@click.command()
@click.option(
    "--older-than",
    type=values.age,
    required=True,
    metavar="AGE",
    help="How long a session must have been over, such as 12h or 30d.",
)
@options.as_json
@options.target_or_folder
def prune(target: Target, older_than: float, as_json: bool) -> None:
    """Delete old sessions, their transcripts, and old plans. What is live is never touched.

    \b
    Example:
      compass-runner prune --older-than 30d
    """
    target.require_history()
    count = target.ask(lambda client: client.prune(older_than), embed=True)
    print_line(json.dumps({"sessions": count}) if as_json else f"sessions deleted: {count}")


@click.group()
def config() -> None:
    """Manage the config files that sessions get.

    \b
    Example:
      compass-runner config push ./agent-config
    """


@config.command()
@click.argument(
    "folder", type=click.Path(exists=True, file_okay=False, path_type=Path), metavar="DIR"
)
@options.as_json
@options.target_or_folder
def push(target: Target, folder: Path, as_json: bool) -> None:
    """Make DIR the config bundle, and print its version. Live sessions are reloaded.

    \b
    Example:
      compass-runner config push ./agent-config
    """
    version = target.ask(lambda client: client.push_config(folder), embed=True)
    print_line(json.dumps({"version": version}) if as_json else version)


@click.group()
def secret() -> None:
    """Manage the secrets that sessions get. Their values are masked in transcripts.

    \b
    Example:
      compass-runner secret set API_KEY < key.txt
    """


# Left to click, a value given as an argument would be repeated in the error.
@secret.command("set", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@click.argument("name", type=values.variable)
@options.target_or_folder
def set_(target: Target, name: str) -> None:
    """Set NAME to standard input, less one final newline. A terminal is asked, with no echo.

    \b
    Example:
      compass-runner secret set API_KEY < key.txt
    """
    if click.get_current_context().args:
        raise click.UsageError(
            "there is an unknown option or an extra argument; the value comes from standard input,"
            f" since others can see arguments: `secret set {name} < FILE`"
        )
    if os.isatty(0):
        value = values.text(click.prompt(f"Value of {name}", hide_input=True, err=True))
    else:
        value = values.read_stdin(MAX_SECRET_BYTES + len("\r\n"))
        value = value[:-2] if value.endswith("\r\n") else value.removesuffix("\n")
    if not value:
        raise click.UsageError("standard input is empty; to delete a secret, use `secret rm`")
    target.ask(lambda client: client.set_secret(name, value), embed=True)
    if len(value.strip()) < _SHORT:
        log.warning("%s is short, and any output that happens to match it is masked too", name)


@secret.command("list")
@options.as_json
@options.target_or_folder
def list_(target: Target, as_json: bool) -> None:
    """List the secrets' names. Values are never shown.

    \b
    Example:
      compass-runner secret list
    """
    target.require_history()
    names = target.ask(lambda client: client.secret_names(), embed=True)
    for line in [json.dumps(names)] if as_json else names:
        print_line(line)


@secret.command()
@click.argument("name", type=values.variable)
@options.target_or_folder
def rm(target: Target, name: str) -> None:
    """Remove the secret NAME.

    \b
    Example:
      compass-runner secret rm API_KEY
    """
    target.require_history()
    target.ask(lambda client: client.remove_secret(name), embed=True)
