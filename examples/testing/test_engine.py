import pytest

from compass_runner import ProcessEngine as MyEngine  # Import yours instead.
from compass_runner.testing.contract import EngineContract


class TestMyEngine(EngineContract):
    @pytest.fixture
    def make_engine(self, tmp_path):
        return lambda: MyEngine(tmp_path / "containers")
