import sys

import pytest
import trio

from compass_runner import open_client
from compass_runner.testing import open_stack

from .support import run_pytest

UNUSED = """
import sys

def test_nothing_is_loaded():
    ours = {name for name in sys.modules if name.startswith("compass_runner")}
    assert ours == {"compass_runner", "compass_runner.pytest_plugin"}
    assert not {"trio", "attrs", "hypothesis", "sqlalchemy"} & sys.modules.keys()

async def test_rig(compass_rig): pass
"""

MISUSED = """
import pytest, trio
from hypothesis import given, strategies

def test_sync(compass_rig): pass

@given(strategies.none())
async def test_given(compass_rig, value): pass

@pytest.mark.trio
async def test_others_keep_the_real_clock():
    assert not isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
"""


def test_unused_it_loads_nothing_and_used_it_asks_for_pytest_trio(tmp_path):
    (tmp_path / "test_it.py").write_text(UNUSED)
    output = run_pytest(tmp_path)
    assert "1 passed, 1 error in" in output
    assert "need pytest-trio: pip install 'compass-runner[testing]'" in output


def test_misuse_is_explained(tmp_path):
    (tmp_path / "test_it.py").write_text(MISUSED)
    output = run_pytest(tmp_path, "pytest_trio.plugin")
    assert "1 passed, 2 errors in" in output
    assert "need an `async def` test" in output
    assert "cannot be used with @given" in output


async def test_the_rig_brings_a_virtual_clock(compass_rig):
    assert trio.lowlevel.current_clock().autojump_threshold == 0


async def test_a_clock_of_the_tests_own_is_kept(compass_rig, mock_clock):
    assert trio.lowlevel.current_clock() is mock_clock


async def test_other_clients_reach_the_stack(compass_stack):
    await compass_stack.client.set_secret("NAME", "value")
    async with open_client(compass_stack.url, state_dir=compass_stack.state_dir) as other:
        assert await other.secret_names() == ["NAME"]


async def test_the_stack_refuses_a_virtual_clock(tmp_path, autojump_clock):
    with pytest.raises(RuntimeError, match="needs the real clock"):
        async with open_stack(tmp_path):
            pass


def test_the_strategies_ask_for_hypothesis(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "compass_runner.testing.strategies", raising=False)
    with pytest.raises(ModuleNotFoundError, match="needs Hypothesis: pip install"):
        __import__("compass_runner.testing.strategies")
