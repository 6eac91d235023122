import pytest

from ..processes import processes
from .support import Pki

__all__ = ["processes"]


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))
