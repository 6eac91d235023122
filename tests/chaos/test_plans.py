import pytest

from .plans import run_plan_storms


@pytest.mark.slow
@pytest.mark.parametrize(("part", "faults", "kinds"), [("run", 7, 6), ("serve", 12, 9)])
def test_every_step_lands_once_and_nothing_is_left(tmp_path, part, faults, kinds):
    problems, figures = run_plan_storms(tmp_path, {part: faults}, seed=1)
    assert not problems, "\n".join([*problems, f"state and logs are in {tmp_path}"])
    assert sum(name.startswith(f"{part}: faults: ") for name in figures) == kinds
    assert figures[f"{part}: steps landed"] and figures[f"{part}: entries stored"]
