"""What the page draws, worked out with no I/O."""

import json
import re
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from compass_runner.protocol.api import Excerpt
from compass_runner.protocol.calls import StoredEntry
from compass_runner.protocol.diffs import DiffLine, LineKind
from compass_runner.web.pages import conversation, graph, highlight


def closure(edges, nodes):
    reached = set(edges)
    for middle in nodes:
        reached |= {(a, b) for a in nodes for b in nodes if {(a, middle), (middle, b)} <= reached}
    return reached


@settings(max_examples=60)
@given(st.sets(st.sampled_from(list(combinations("abXcdYefg", 2))), max_size=14))
def test_the_lines_show_exactly_what_waits_for_what(edges):
    """Capitals are joins. A line is followed from box to box, as an eye would."""
    steps = list("abcdefg")
    drawn = graph.lay_out(steps, {b: [a for a, to in edges if to == b] for b in "abcdefgXY"})

    def box_at(x, y):
        inside = (n for n, (l, t) in drawn.steps.items() if l <= x <= l + 188 and t <= y <= t + 50)  # noqa: E741
        return next(inside, (x, y))

    lines = set()
    for path in drawn.edges:
        points = [tuple(map(int, each.split(","))) for each in re.findall(r"\d+,\d+", path)]
        lines.add((box_at(*points[0]), box_at(*points[-1])))
    seen = closure(lines, {end for line in lines for end in line})
    between_steps = {(a, b) for a in steps for b in steps}
    assert seen & between_steps == closure(edges, "abcdefgXY") & between_steps
    for (x, y), (other_x, other_y) in combinations(drawn.steps.values(), 2):
        assert abs(x - other_x) >= 188 or abs(y - other_y) >= 50
    assert all(x + 188 <= drawn.width and y + 50 <= drawn.height for x, y in drawn.steps.values())


def arranged(*entries, turn=None):
    stored = [StoredEntry(seq, json.dumps(data), False) for seq, data in enumerate(entries, 2)]
    return conversation.arrange(Excerpt(tuple(stored), 1, len(stored) + 1), turn)


def test_text_is_joined_and_a_tool_call_is_one_item():
    result = [{"type": "content", "content": {"type": "text", "text": "a.txt"}}]
    part = arranged(
        {"type": "message", "turn_id": "t", "text": " "},
        {"type": "message", "turn_id": "t", "text": "I will "},
        {"type": "prompt", "turn_id": "later", "text": "Hurry."},
        {"type": "message", "turn_id": "t", "text": "look."},
        {"type": "tool_call", "turn_id": "t", "id": "1", "title": "ls", "input": "ls"},
        {"type": "tool_call", "turn_id": "t", "id": "1", "status": "completed", "content": result},
        {"type": "turn_end", "turn_id": "t", "stop_reason": "end_turn", "exit_code": 3},
        turn="t",
    )
    assert [(i.kind, i.title, i.text, i.status) for i in part.items] == [
        ("message", "", " I will look.", ""),
        ("tool", "ls", "ls\n\na.txt", "completed"),
        ("note", "", "[exit code 3]", "failed"),
    ]
    assert (part.earlier, part.later) == (2, None)


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["text", "content"]), inner)
    ),
    max_leaves=4,
)
FIELDS = "text id title status content input output stop_reason exit_code message steps decision"
TYPES = "prompt message output tool_call turn_end plan permission agent_session new"


@settings(max_examples=60)
@given(st.sampled_from(TYPES.split()), st.dictionaries(st.sampled_from(FIELDS.split()), VALUES))
def test_any_runners_entry_can_be_shown(kind, fields):
    for item in arranged({"type": kind, **fields}).items:
        assert {type(item.text), type(item.title), type(item.status)} == {str}


@settings(max_examples=40)
@given(
    st.sampled_from(["a.py", "a.html", "a.json", "a.yaml", "a.rb"]),
    st.lists(
        st.tuples(st.sampled_from("+- "), st.text("a1 '\"#<>\\\r\t\ufeff", max_size=8)), max_size=6
    ),
)
def test_colouring_never_changes_the_text(path, marked):
    kinds = {"+": LineKind.ADDED, "-": LineKind.REMOVED, " ": LineKind.CONTEXT}
    lines = [DiffLine(kinds[mark], text) for mark, text in marked]
    [file] = highlight.by_file([DiffLine(LineKind.FILE, path), *lines])
    assert ["".join(text for _, text in line.spans) for line in file.lines] == [
        x.text for x in lines
    ]


def test_the_old_and_the_new_code_are_coloured_apart():
    lines = [(LineKind.FILE, "a.py"), (LineKind.REMOVED, '"""'), (LineKind.ADDED, "if 1:")]
    [file] = highlight.by_file([DiffLine(*each) for each in lines])
    assert file.lines[1].spans == [("keyword", "if"), ("", " "), ("number", "1"), ("", ":")]
