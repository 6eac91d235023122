"""The `timeline` command."""

import shutil
from pathlib import Path

import click

from ...timeline import MAX_LANES, MIN_WIDTH, draw, draw_svg
from .. import trace_reader
from ..failures import Refused
from ..output import STDERR, print_line, write


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--svg",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Write a picture to this file instead.",
)
@click.option(
    "--match", default="", metavar="TEXT", help="Only commands whose label contains this text."
)
@click.option(
    "--lanes",
    type=click.IntRange(min=1),
    default=MAX_LANES,
    show_default=True,
    metavar="N",
    help="Of more commands than this, the longest are shown.",
)
@click.option(
    "--width",
    type=click.IntRange(MIN_WIDTH, 10_000),
    metavar="COLUMNS",
    help="By default, the terminal's.",
)
def timeline(file: Path, svg: Path | None, match: str, lanes: int, width: int | None) -> None:
    """Draw a trace that `run --trace` or `connect --trace` wrote, or is still writing.

    \b
    Examples:
      compass-runner timeline trace.json
      compass-runner timeline trace.json --match provision --svg provisions.svg
    """
    recorded = trace_reader.read(file)
    spans = [span for span in recorded.spans if match in span.label]
    if match and not spans:
        raise Refused(f"no label in {file} contains {match!r}; leave out --match to see them")
    if recorded.dropped:
        write(STDERR, f"The trace lacks {recorded.dropped:,} commands: its disk was too slow.\n")
    if svg is None:
        print_line(draw(spans, width or shutil.get_terminal_size().columns, max_lanes=lanes))
        return
    try:
        if svg.exists() and svg.samefile(file):
            raise Refused(f"{svg} is the trace itself; give --svg another file")
        svg.write_text(draw_svg({file.name: spans}, max_lanes=lanes), encoding="utf-8")
    except OSError as error:
        raise Refused(f"cannot write {svg}: {error.strerror}") from None
