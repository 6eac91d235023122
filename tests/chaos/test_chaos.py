import pytest

from compass_runner.client import Entry

from .evidence import LINES_A_TURN, Spooled, problems_in
from .storm import run_storm


@pytest.mark.slow
def test_no_spooled_line_is_lost_or_repeated_and_no_process_is_left(tmp_path):
    problems, figures = run_storm(tmp_path, faults=4, seed=1)
    assert problems == []
    assert figures["entries read from a killed runner's spool"] and figures["lines stored"]


def lifetime(lines, exit_code):
    return [
        {"type": "prompt", "turn_id": "t"},
        *({"type": "output", "turn_id": "t", "text": f"a {n}\n"} for n in lines),
        {"type": "turn_end", "turn_id": "t", "exit_code": exit_code},
        {"type": "lifetime_end"},
    ]


@pytest.mark.parametrize(
    ("stored", "first_seq", "problem"),
    [
        (lifetime([1, 2, 3], None), 1, None),
        (lifetime(range(1, LINES_A_TURN + 1), 0), 1, None),
        (lifetime([1, 2, 3], None), 2, "not 1..n"),
        (lifetime([1, 2], None), 1, "no lifetime holds"),
        (lifetime([1, 2, 3, 3], None), 1, "lost or repeated"),
        (lifetime([1, 2, 3, 5], None), 1, "lost or repeated"),
        (lifetime([1, 2, 3], 0), 1, "lost or repeated"),
        (lifetime([1, 2, 3], None)[:-1], 1, "no lifetime_end"),
        (lifetime([1, 2, 3], None) * 2, 1, "one turn_end"),
    ],
)
def test_the_check_sees_each_kind_of_damage(stored, first_seq, problem):
    spooled = Spooled("s", 1, 0, lifetime([1, 2, 3], None)[:4])
    entries = [Entry(seq, data) for seq, data in enumerate(stored, first_seq)]
    found = "\n".join(problems_in("s", entries, [spooled], {"t": "a"}))
    assert problem in found if problem else not found
