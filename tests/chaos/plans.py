"""Runs the storms over plans side by side, each in a folder of its own."""

from collections import Counter
from contextlib import ExitStack

import trio

from .evidence import open_folder
from .local_storm import LocalStorm
from .serve_storm import ServeStorm

STORMS = {storm.name: storm for storm in (ServeStorm, LocalStorm)}


def run_plan_storms(folder, faults, seed, progress=lambda line: None):
    """`faults` has the number for each storm, by name. Returns what went wrong, and figures."""

    async def main():
        async with trio.open_nursery() as nursery:
            for storm in storms:
                nursery.start_soon(storm.run, faults[storm.name])

    with ExitStack() as stack:
        storms = [
            STORMS[name](stack.enter_context(open_folder(folder / name)), seed, progress)
            for name in faults
        ]
        trio.run(main)
    problems, figures = [], Counter()
    for storm in storms:
        problems += [f"{storm.name}: {problem}" for problem in dict.fromkeys(storm.problems)]
        figures.update({f"{storm.name}: {name}": n for name, n in storm.figures.items()})
    return problems, figures
