"""The testing kit's fixtures.

Pytest loads this wherever the package is installed, so it imports nothing slow until a fixture is
used, and changes no test that does not use one.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .testing import Rig, RunnerThread, Stack

pytest.register_assert_rewrite("compass_runner.testing.contract")


def _why_not_trio(item: pytest.Item) -> str | None:
    """Return why this test cannot run under Trio, or `None` if it can."""
    if not any(map(item.config.pluginmanager.has_plugin, ("trio", "pytest_trio.plugin"))):
        return "need pytest-trio: pip install 'compass-runner[testing]'"
    test = getattr(item, "obj", None)
    if hasattr(test, "hypothesis"):
        return "cannot be used with @given: call run_seeded and open_rig in the test instead"
    if not iscoroutinefunction(test) or item.get_closest_marker("asyncio"):
        return "need an `async def` test that runs under Trio; other tests can use compass_connect"
    return None


def _run_on_virtual_clock(test: Any, *, clock: Any, instruments: Any) -> Any:
    import trio
    from trio.testing import MockClock

    return trio.run(test, clock=clock or MockClock(autojump_threshold=0), instruments=instruments)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # pytest-trio finds a clock only among a test's own arguments, so a fixture cannot bring one.
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        if "_compass_trio" in fixtures and _why_not_trio(item) is None:
            options = {"run": _run_on_virtual_clock} if "compass_rig" in fixtures else {}
            item.add_marker(pytest.mark.trio(**options), append=False)


@pytest.fixture
def _compass_trio(request: pytest.FixtureRequest) -> None:
    if problem := _why_not_trio(request.node):
        pytest.fail(f"compass_rig and compass_stack {problem}", pytrace=False)


@pytest.fixture
async def compass_rig(_compass_trio: None) -> AsyncIterator["Rig"]:
    """Give the real runner on an in-memory link, a fake engine and a virtual clock."""
    from .testing import open_rig

    async with open_rig() as rig:
        yield rig


@pytest.fixture
async def compass_stack(
    _compass_trio: None, tmp_path_factory: pytest.TempPathFactory
) -> AsyncIterator["Stack"]:
    """Give a real server, a real runner with real processes, and a `Client`."""
    from .testing import open_stack

    async with open_stack(tmp_path_factory.mktemp("compass")) as stack:
        yield stack


@pytest.fixture
def compass_connect() -> Iterator[Callable[..., "RunnerThread"]]:
    """Call it with your server's URL to have a real runner enrolled until the test ends."""
    from .testing import connect_runner

    with ExitStack() as runners:
        yield lambda *args, **options: runners.enter_context(connect_runner(*args, **options))
