import json

import pytest

from ..processes import processes

__all__ = ["processes"]


@pytest.fixture
def conform(processes):
    """Run `conform --json`, and return the verdicts by rule."""

    def conform(*args, code, **options):
        report = json.loads(processes.run("conform", "--json", *args, code=code, **options).stdout)
        assert report["passed"] == (code == 0)
        return {verdict["rule"]: verdict for verdict in report["rules"]}

    return conform
