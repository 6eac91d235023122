import pytest

from ..bench.big_transcript import MB, measure
from ..processes import open_processes


@pytest.mark.slow
def test_memory_does_not_grow_with_the_transcript(tmp_path_factory):
    peaks = {}
    for megabytes in (5, 45):
        with open_processes(tmp_path_factory.mktemp("big")) as processes:
            peaks[megabytes] = measure(processes, megabytes).peaks
    growth = {name: peaks[45][name] - peaks[5][name] for name in ("serve", "connect", "logs")}
    assert max(growth.values()) < 30 * MB, peaks
