"""A pytest plugin for runs in a copy: it writes down how each test ended."""

import json
from pathlib import Path

import pytest
from hypothesis import Phase, settings

# These say that the mutation is broken, not that the guard was missed.
_MISTAKES = (ImportError, NameError, SyntaxError)


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the file that gets a JSON line for each test")


def pytest_sessionstart(session):
    import compass_runner

    if not Path(compass_runner.__file__).resolve().is_relative_to(Path.cwd().resolve()):
        raise pytest.UsageError(f"imported {compass_runner.__file__}, which is not the copy")


def pytest_collection(session):
    # Any failing example will do, and shrinking one can take minutes.
    phases = [Phase.explicit, Phase.generate]
    settings.register_profile("unshrunk", settings(), phases=phases, report_multiple_bugs=False)
    settings.load_profile("unshrunk")


def _leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.when == "call" or not report.passed:
        errors = _leaves(call.excinfo.value) if call.excinfo else []
        mistake = any(isinstance(each, _MISTAKES) for each in errors)
        broken = report.failed and (mistake or report.when != "call")
        outcome = "broken" if broken else report.outcome
        why = f"{type(errors[0]).__name__}: {errors[0]}".splitlines()[0] if errors else ""
        with item.config.getoption("--outcomes").open("a") as file:
            print(json.dumps({"test": item.nodeid, "outcome": outcome, "why": why}), file=file)
    return report
