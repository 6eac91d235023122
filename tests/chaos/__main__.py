import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from .plans import STORMS, run_plan_storms
from .storm import run_storm


@click.command()
@click.argument("work", type=click.Choice(["sessions", "plans"]), default="sessions")
@click.option("--faults", type=click.IntRange(min=0), default=200, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--only", type=click.Choice(list(STORMS)), help="Give one part of plans every fault.")
def main(work, faults, seed, only):
    """Inject faults while ten sessions print numbered lines, or while plans land work in git.

    For plans, half of the faults hit `serve` and `connect`, and the rest hit `run`.
    """
    if only and work != "plans":
        raise click.UsageError("--only goes with plans")
    folder = Path(tempfile.mkdtemp(prefix="compass-chaos-"))
    progress = partial(click.echo, err=True)
    progress(f"state and logs are in {folder}, which is kept if the run fails")
    began = time.monotonic()
    if work == "plans":
        local = faults // 2
        shares = {only: faults} if only else {"serve": faults - local, "run": local}
        shares = {name: share for name, share in shares.items() if share}
        problems, figures = run_plan_storms(folder, shares, seed, progress)
    else:
        problems, figures = run_storm(folder, faults, seed, progress)
    for name, figure in sorted(figures.items()):
        click.echo(f"{figure:8} {name}")
    for problem in problems:
        click.echo(problem)
    seconds = time.monotonic() - began
    click.echo(f"{faults} faults, seed {seed}, {seconds:.0f} s: {len(problems)} problems")
    if problems:
        click.echo(f"state and logs are kept in {folder}")
        sys.exit(1)
    shutil.rmtree(folder)


main()
