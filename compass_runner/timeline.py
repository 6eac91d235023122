"""Draws spans as a picture: a lane for each command, with time running to the right."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from attrs import frozen
from rich.cells import cell_len, set_cell_size

from .tracing import Span

__all__ = ["draw", "draw_svg"]

MAX_LANES = 60
MIN_WIDTH = 40
RUNNING, QUEUED = "running", "queued"
_GLYPHS = {RUNNING: "█", QUEUED: "·", "waiting for lock": "░", "waiting for slot": "▒"}
_SPARE_GLYPHS = "~=-+:"
_COLOURS = dict(zip(_GLYPHS, ["#0b62c4", "#b4bcc6", "#f0a020", "#cc79a7"], strict=True))
# In pixels. A cell is one character of the SVG's font.
_WIDTH, _MARGIN, _TOP, _ROW, _CELL = 900, 16, 40, 22, 7.3
_THINNEST = 0.5


@frozen
class Stretch:
    """A period in one state. Its times count from the first arrival."""

    state: str
    began: float
    ended: float


@frozen
class Lane:
    label: str
    # Each is painted over those before it. The first is the whole command.
    stretches: list[Stretch]
    note: str


@frozen
class Chart:
    """What to show, as text or as SVG."""

    lanes: list[Lane]
    duration: float
    left_out: int

    @property
    def footnote(self) -> str:
        total = len(self.lanes) + self.left_out
        return f"The {len(self.lanes):,} longest of {total:,} commands." if self.left_out else ""


def lay_out(spans: Iterable[Span], max_lanes: int = MAX_LANES) -> Chart:
    """Return lanes in order of arrival. If there are too many, the longest are kept."""
    ordered = sorted(spans, key=lambda span: span.arrived)
    origin = ordered[0].arrived if ordered else 0
    last = max(map(_last_seen, ordered), default=0)

    def end(span: Span) -> float:
        return last if span.ended is None else span.ended

    def lane(span: Span) -> Lane:
        pauses = [(QUEUED, span.arrived, span.began)]
        for wait in span.waits:
            until = end(span) if wait.ended is None else wait.ended
            pauses.append((f"waiting for {printable(wait.reason, 20)}", wait.began, until))
        parts = [(RUNNING, span.arrived, end(span)), *(p for p in pauses if p[2] > p[1])]
        took = seconds(end(span) - span.arrived)
        return Lane(
            printable(span.label, 80),
            [Stretch(state, began - origin, ended - origin) for state, began, ended in parts],
            took if span.outcome == "answered" else f"{took} {span.outcome}",
        )

    by_length = sorted(range(len(ordered)), key=lambda i: ordered[i].arrived - end(ordered[i]))
    lanes = [lane(ordered[i]) for i in sorted(by_length[:max_lanes])]
    return Chart(lanes, last - origin, len(ordered) - len(lanes))


def _last_seen(span: Span) -> float:
    times = [span.began, span.ended, *(t for w in span.waits for t in (w.began, w.ended))]
    return max(time for time in times if time is not None)


def _in_legend_order(states: set[str]) -> list[str]:
    return [state for state in _GLYPHS if state in states] + sorted(states - _GLYPHS.keys())


def printable(text: str, cells: int) -> str:
    """Return `text` with its control characters spelled out, cut to at most `cells` columns."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: 4 * cells])
    return text if cell_len(text) <= cells else set_cell_size(text, cells - 1) + "…"


def seconds(duration: float) -> str:
    duration = round(duration, 6)
    if 0 < duration < 0.9995:
        return f"{duration * 1000:.3g} ms"
    return f"{duration:.3g} s" if duration < 100 else f"{duration:,.0f} s"


def draw(spans: Iterable[Span], width: int = 80, *, max_lanes: int = MAX_LANES) -> str:
    """Draw the spans in at most `width` columns (40 or more), with an axis and a legend."""
    chart = lay_out(spans, max_lanes)
    if not chart.lanes:
        return "No commands."
    width = max(width, MIN_WIDTH)
    left = min(max(cell_len(lane.label) for lane in chart.lanes), width // 3) or 1
    columns = max(1, width - left - max(len(lane.note) for lane in chart.lanes) - 4)
    rows = [_paint(lane, chart.duration, columns) for lane in chart.lanes]
    states = _in_legend_order({state for row in rows for state in row if state})
    others = [state for state in states if state not in _GLYPHS]
    glyphs = _GLYPHS | dict(zip(others, itertools.cycle(_SPARE_GLYPHS)))
    lines = []
    for lane, row in zip(chart.lanes, rows, strict=True):
        label = set_cell_size(printable(lane.label, left), left)
        track = "".join(glyphs[state] if state else " " for state in row)
        lines.append(f"{label} │{track}│ {lane.note}")
    lines.append(f"{' ' * left} 0{seconds(chart.duration):>{columns + 1}}")
    lines += _fill([f"{glyphs[state]} {state}" for state in states], width)
    return "\n".join(filter(None, [*lines, chart.footnote]))


def _paint(lane: Lane, duration: float, columns: int) -> list[str | None]:
    """Return the state that shows in each column."""

    def column(time: float) -> int:
        # Rounded twice, so that a clock's origin cannot tip a boundary into the next column.
        return round(round(time / duration * columns, 4)) if duration else 0

    row: list[str | None] = [None] * columns
    for stretch in lane.stretches:
        first, last = column(stretch.began), column(stretch.ended)
        if stretch.state == RUNNING:  # However brief, a command is seen.
            first = min(first, columns - 1)
            last = max(last, first + 1)
        row[first:last] = [stretch.state] * (last - first)
    return row


def _fill(items: Sequence[str], width: int) -> list[str]:
    lines = [items[0]]
    for item in items[1:]:
        if cell_len(longer := f"{lines[-1]}   {item}") <= width:
            lines[-1] = longer
        else:
            lines.append(item)
    return lines


@frozen
class _Ruler:
    """One scale serves all panels, so that a second is as long in each."""

    duration: float
    label_cells: int
    # In pixels: where time begins, and the length of a second.
    left: float
    scale: float

    @classmethod
    def fit(cls, lanes: list[Lane], duration: float, room: float) -> "_Ruler":
        widest = max((cell_len(lane.label) for lane in lanes), default=0)
        cells = min(widest, int(room / 3 / _CELL)) or 1
        left = (cells + 1) * _CELL
        track = room - left - (max((len(lane.note) for lane in lanes), default=0) + 1) * _CELL
        return cls(duration, cells, left, track / duration if duration else 0)

    def bars(self, lane: Lane) -> Iterator[tuple[str, float, float]]:
        """Yield the state, place and length of each stretch that is long enough to see."""
        for stretch in lane.stretches:
            length = (stretch.ended - stretch.began) * self.scale
            x = self.left + stretch.began * self.scale
            if stretch.state == RUNNING:  # However brief, it is seen after its waits.
                yield stretch.state, x, length + 2
            elif length >= _THINNEST:
                yield stretch.state, x, length


def draw_svg(panels: Mapping[str, Iterable[Span]], *, max_lanes: int = MAX_LANES) -> str:
    """Draw titled timelines side by side, on one time scale.

    The picture has its own background, so it reads the same on a light page and a dark one.
    """
    charts = {title: lay_out(spans, max_lanes) for title, spans in panels.items()}
    duration = max(chart.duration for chart in charts.values())
    bottom = _TOP + _ROW * max(1, *(len(chart.lanes) for chart in charts.values()))
    lanes = [lane for chart in charts.values() for lane in chart.lanes]
    room = (_WIDTH - _MARGIN) / len(charts) - _MARGIN
    ruler = _Ruler.fit(lanes, duration, room)
    parts: list[str] = []
    for number, (title, chart) in enumerate(charts.items()):
        shift = _MARGIN + number * (room + _MARGIN)
        parts.append(f'<g transform="translate({shift:.1f})">')
        parts.append(_text(0, 28, printable(title, int(room / _CELL)), 'font-weight="bold"'))
        parts += [*_panel(chart, ruler, bottom), "</g>"]
    x, y = float(_MARGIN), bottom + 44
    for state in _in_legend_order({state for lane in lanes for state, _, _ in ruler.bars(lane)}):
        if x + (step := 40 + _CELL * cell_len(state)) > _WIDTH:
            x, y = _MARGIN, y + _ROW
        parts += [_bar(x, y - 11, 14, state), _text(x + 20, y, state)]
        x += step
    for footnote in filter(None, (chart.footnote for chart in charts.values())):
        parts.append(_text(_MARGIN, y := y + _ROW, footnote))
    size = f'width="{_WIDTH}" height="{y + _MARGIN}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y + _MARGIN}"'
        ' role="img" font-family="monospace" font-size="12" fill="#1f2328">\n'
        "<title>When each command arrived, waited, ran and was answered</title>\n"
        f'<rect {size} rx="8" fill="#f6f8fa"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def _panel(chart: Chart, ruler: _Ruler, bottom: int) -> Iterator[str]:
    if not chart.lanes:
        yield _text(0, _TOP + 15, "No commands.")
        return
    for tick in _ticks(ruler.duration):
        x = ruler.left + tick * ruler.scale
        yield f'<path d="M{x:.1f} {_TOP}V{bottom + 4}" stroke="#d1d9e0"/>'
        yield _text(x, bottom + 18, seconds(tick), 'text-anchor="middle" fill="#59636e"')
    for row, lane in enumerate(chart.lanes):
        y = _TOP + row * _ROW + 4
        yield _text(0, y + 11, printable(lane.label, ruler.label_cells))
        bars = list(ruler.bars(lane))
        yield from (_bar(x, y, length, state) for state, x, length in bars)
        _, x, length = bars[0]
        yield _text(x + length + 5, y + 11, lane.note)


def _ticks(duration: float) -> list[float]:
    """Return at most five round times."""
    if duration < 1e-6:
        return [0]
    unit = 10.0 ** math.floor(math.log10(duration / 5))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if duration / (unit * n) < 5)
    return [step * n for n in range(int(duration / step) + 1)]


def _bar(x: float, y: float, length: float, state: str) -> str:
    colour = _COLOURS.get(state, "#1b9e77")
    return f'<rect x="{x:.1f}" y="{y}" width="{length:.1f}" height="14" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}"{style and " "}{style}>{html.escape(text)}</text>'
