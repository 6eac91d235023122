import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from .storm import run_storm


@click.command()
@click.option("--faults", type=click.IntRange(min=0), default=200, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
def main(faults, seed):
    """Cut and silence the link and kill both ends, while ten sessions print numbered lines."""
    folder = Path(tempfile.mkdtemp(prefix="compass-chaos-"))
    progress = partial(click.echo, err=True)
    progress(f"state and logs are in {folder}, which is kept if the run fails")
    began = time.monotonic()
    problems, figures = run_storm(folder, faults, seed, progress)
    for name, figure in sorted(figures.items()):
        click.echo(f"{figure:8} {name}")
    for problem in problems:
        click.echo(problem)
    seconds = time.monotonic() - began
    click.echo(f"{faults} faults, seed {seed}, {seconds:.0f} s: {len(problems)} problems")
    if problems:
        sys.exit(1)
    shutil.rmtree(folder)


main()
