"""Measure the product beside its peers, in the same run, and print a Markdown table."""

import argparse
import importlib
import os
import platform
import sys
import time
import traceback
from pathlib import Path

from compass_runner.cli.this_process import collect_less_often

from .harness import Figure

# Each is a module here with `measure(scale) -> list[Figure]`.
ROWS = ("latency", "spawning", "commands", "steps", "transcript", "memory", "startup", "web")
VERDICTS = {True: "met", False: "**missed**", None: ""}


def hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())},"
        f" {memory:.0f} GiB, {platform.system()} {platform.release()},"
        f" Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at the start"
    )


def show(*cells):
    print("|", " | ".join(cell.replace("|", r"\|") for cell in cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    parser.add_argument("--scale", type=int, default=1, help="multiply the work by this")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if options.scale < 1:
        parser.error("--scale must be 1 or more")

    collect_less_often()  # As the program does: some rows run it in this process.
    print(f"Scale {options.scale}, on {hardware()}.\n")
    show("work", "figure", "peer", "ratio", "target", "result")
    show(*["---"] * 6)
    failed = False
    for row in options.rows or ROWS:
        began = time.monotonic()
        try:
            figures = importlib.import_module(f"{__package__}.{row}").measure(options.scale)
        except Exception:  # The other rows are still worth having.
            traceback.print_exc()
            figures, failed = [Figure(row, "failed to run", "", "", "", False)], True
        for it in figures:
            show(it.work, it.ours, it.peer, it.ratio, it.target, VERDICTS[it.met])
        print(f"{row} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
