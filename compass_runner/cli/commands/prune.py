"""The `prune` command, which needs no running server."""

import json

import click

from .. import options, values
from ..output import print_line
from ..signals import run_command
from ..target import Target
from ..this_process import importing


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

    Without --server or --db, it first frees what earlier runs left in the state folder: containers
    that no plan can continue, whose work is kept on a branch, and old copies of repositories.

    \b
    Example:
      compass-runner prune --older-than 30d
    """
    target.require_history()
    if target.url is None and target.db is None and any(target.state_dir.glob("runners/*")):
        with importing():
            from ..leftovers import free_leftovers

        run_command(lambda _: free_leftovers(target.state_dir, older_than))
    count = target.ask(lambda client: client.prune(older_than), embed=True)
    print_line(json.dumps({"sessions": count}) if as_json else f"sessions deleted: {count}")
