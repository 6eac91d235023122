"""The `prune` command, which needs no running server."""

import json

import click

from .. import options, values
from ..output import print_line
from ..target import Target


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
