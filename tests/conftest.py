import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from compass_runner import pytest_plugin
from compass_runner.cli.this_process import collect_less_often

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in CI")
    collect_less_often()
    # Under nohup our children would ignore HUP too. Unlike that, a handler is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    # A checkout that is only on the path has no entry point to load it.
    if not config.pluginmanager.is_registered(pytest_plugin):
        config.pluginmanager.register(pytest_plugin, "compass_runner")


def pytest_report_header(config):
    return [] if config.getoption("--slow") else ["slow tests: left out; pass --slow to run them"]


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("slow")])
        items[:] = [it for it in items if not it.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # The collected tests are never freed, so the collector need not walk them.


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    """No test sees the user's settings, proxies or state folder."""
    for name in list(os.environ):
        if name.startswith("COMPASS_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "xdg"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "xdg-config"))
