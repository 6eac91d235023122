"""The `config` commands, which need no running server."""

import json
from pathlib import Path

import click

from .. import options
from ..output import print_line
from ..target import Target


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
