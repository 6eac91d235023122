"""The `secret` commands, which need no running server."""

import json
import logging
import os

import click

from ...protocol.limits import MAX_SECRET_BYTES
from .. import options, values
from ..output import print_line
from ..target import Target

log = logging.getLogger(__name__)

_SHORT = 6  # A value of fewer characters gets a warning.


@click.group()
def secret() -> None:
    """Manage the secrets that sessions get. Their values are masked in transcripts.

    \b
    Example:
      compass-runner secret set API_KEY < key.txt
    """


# Click would repeat an unexpected argument in its error, and that argument may be the secret.
@secret.command("set", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@click.argument("name", type=values.variable)
@options.target_or_folder
def set_(target: Target, name: str) -> None:
    """Set NAME to standard input, without one final newline. A terminal prompts, with no echo.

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
