"""Lays out steps in layers, so that every arrow points the same way."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from statistics import fmean

from attrs import frozen

# A node is a step or a join, or the lane in which a step's edges cross a layer.
_Node = str | tuple[str, int]

# The template draws boxes of this size.
_BOX = 188, 50
_DOT = 8
_MARGIN = 12
# The distance between layers, and between the nodes of one, when layers are columns or rows.
_GAPS = {"columns": (44, 14), "rows": (30, 16)}
# This many nodes fit side by side on a wide screen.
_FIT = 5


@frozen
class Graph:
    width: int
    height: int
    # These are the top left corner of each step, and the centre of each join.
    steps: dict[str, tuple[int, int]]
    joins: tuple[tuple[int, int], ...]
    # Each is the data of an SVG path.
    edges: tuple[str, ...]


def lay_out(steps: Sequence[str], after: Mapping[str, Sequence[str]]) -> Graph:
    """Place these steps. The other keys of `after` are joins, and its other values are ignored."""
    boxes = set(steps)
    earlier = _simplified(boxes, after)
    layers = _layers(earlier, order={name: at for at, name in enumerate(after)})
    most_boxes = max((len(boxes.intersection(layer)) for layer in layers), default=0)
    # A long chain reads better downwards, as that is how a page scrolls.
    in_rows = len(layers) > _FIT >= most_boxes
    length, breadth = _BOX[::-1] if in_rows else _BOX
    between_layers, between_nodes = _GAPS["rows" if in_rows else "columns"]

    def point(along: float, across: float) -> tuple[int, int]:
        return (round(across), round(along)) if in_rows else (round(along), round(across))

    def size(node: _Node) -> int:
        return (breadth if node in boxes else _DOT) + between_nodes

    # Each node has where its layer begins and ends along the arrows, and its middle across them.
    places: dict[_Node, tuple[int, int, float]] = {}
    along, widest = _MARGIN, max((sum(map(size, layer)) for layer in layers), default=0)
    for layer in layers:
        depth = length if boxes.intersection(layer) else _DOT
        # Centring a layer beside a very long one would put it out of sight.
        across = _MARGIN + (most_boxes <= 2 * _FIT) * (widest - sum(map(size, layer))) / 2
        for node in layer:
            places[node] = along, along + depth, across + size(node) / 2
            across += size(node)
        along += depth + between_layers

    def edge(source: _Node, target: _Node) -> str:
        (begin, start, left), (end, _, right) = places[source], places[target]
        bend = (start + end) / 2
        line = (start if source in boxes else begin, left), (start, left)
        corners = *line, (bend, left), (bend, right), (end, right)
        return "M{},{} L{},{} C{},{} {},{} {},{}".format(*(n for c in corners for n in point(*c)))

    return Graph(
        *point(along - between_layers + _MARGIN, widest + 2 * _MARGIN),
        {name: point(places[name][0], places[name][2] - breadth / 2) for name in steps},
        tuple(point(*places[name][::2]) for name in earlier if name not in boxes),
        tuple(
            edge(s, node) for layer in layers for node, sources in layer.items() for s in sources
        ),
    )


def _simplified(steps: set[str], after: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return what each node waits for, in an order in which that comes first.

    An edge that others imply is left out, and so is a join that does not save any.
    """
    known = {name: [each for each in before if each in after] for name, before in after.items()}
    order = list(TopologicalSorter(known).static_order())
    users = dict.fromkeys(order, 0)
    for name in reversed(order):
        for each in known[name] if name in steps or users[name] else ():
            users[each] += 1
    kept: dict[str, list[str]] = {}
    stands_for: dict[str, list[str]] = {}
    ancestors: dict[str, set[str]] = {}
    for name in order:
        direct = dict.fromkeys(node for each in known[name] for node in stands_for[each])
        implied = set[str]().union(*(ancestors[each] for each in direct))
        needed = [each for each in direct if each not in implied]
        if name in steps or (len(needed) > 1 and users[name] > 1):
            kept[name], stands_for[name], ancestors[name] = needed, [name], implied.union(direct)
        else:
            stands_for[name] = needed
    return kept


def _layers(
    earlier: Mapping[str, Sequence[str]], order: Mapping[str, int]
) -> list[dict[_Node, list[_Node]]]:
    """Return the nodes of each layer, with their sources in the layer before.

    An edge that skips a layer gets a lane of its own there. Otherwise it would pass behind a step,
    and seem to lead to it. Each node is put near its sources, so that few edges cross.
    """
    depths: dict[str, int] = {}
    layers: defaultdict[int, dict[_Node, list[_Node]]] = defaultdict(dict)

    def seen_in(source: str, depth: int) -> _Node:
        return source if depth == depths[source] else (source, depth)

    for name, sources in earlier.items():
        depths[name] = depth = max((depths[each] + 1 for each in sources), default=0)
        layers[depth][name] = [seen_in(each, depth - 1) for each in sources]
        for each in sources:
            for skipped in range(depths[each] + 1, depth):
                layers[skipped][each, skipped] = [seen_in(each, skipped - 1)]

    across: dict[_Node, float] = {}

    def rank(item: tuple[_Node, list[_Node]]) -> tuple[float, int]:
        node, sources = item
        near = fmean([across[each] for each in sources] or [0])
        return near, order[node] if isinstance(node, str) else len(order)

    for depth in range(len(layers)):
        layers[depth] = dict(sorted(layers[depth].items(), key=rank))
        across |= {node: at - len(layers[depth]) / 2 for at, node in enumerate(layers[depth])}
    return [layers[depth] for depth in range(len(layers))]
