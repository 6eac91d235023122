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
    help="How long a session or a plan must have been over, such as 12h or 30d.",
)
@click.option(
    "--interrupted",
    is_flag=True,
    help="Also give up the plans of `run` that have been interrupted for that long.",
)
@options.as_json
@options.target_or_folder
def prune(target: Target, older_than: float, interrupted: bool, as_json: bool) -> None:
    """Delete old sessions, their transcripts, and old plans. What is live is never touched.

    It deletes plans that are done, failed, cancelled or paused, with any redo or revision that
    waits for --continue, and interrupted plans that had no step under way.

    Without --server or --db, it first frees what earlier runs left in the state folder: containers
    that no plan can continue, whose work is kept on a branch, and unused copies of repositories.

    \b
    Example:
      compass-runner prune --older-than 30d
    """
    is_local = target.url is None and target.db is None
    if interrupted and not is_local:
        raise click.UsageError(
            "--interrupted works on the state folder; leave out --server and --db"
        )
    target.require_history()
    if is_local and any(target.state_dir.glob("runners/*")):
        with importing():
            from ..leftovers import free_leftovers

        after = older_than if interrupted else None
        run_command(lambda _: free_leftovers(target.state_dir, pruning=True, give_up_after=after))
    counts = target.ask(lambda client: client.prune_counts(older_than), embed=True)
    plans = counts.get("plans", "unknown, since the server is too old to count them")
    said = f"sessions deleted: {counts['sessions']}\nplans deleted: {plans}"
    print_line(json.dumps(counts) if as_json else said)
