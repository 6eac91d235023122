import pytest

from compass_runner.cli import values
from compass_runner.protocol.durations import parse_duration

TIMES = {"90": 90, ".5s": 0.5, " 10 min ": 600, "1h30m": 5400, "1 hour 30 s": 3630, "2w": 1209600}


def test_a_length_of_time_is_read_as_people_write_it():
    assert {text: parse_duration(text) for text in TIMES} == TIMES
    assert {text: values.seconds(text) for text in TIMES} == TIMES


@pytest.mark.parametrize("text", ["", "soon", "1h30", "1 2", "-1s", "1e3", "1,5h", "9" * 13])
def test_an_unclear_or_endless_time_is_not_read(text):
    assert parse_duration(text) is None
