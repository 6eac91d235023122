import pytest

from ..deploy.conftest import pki
from ..processes import processes
from ..store.support import empty_database
from .site import open_site

__all__ = ["empty_database", "pki", "processes"]


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with open_site(tmp_path_factory.mktemp("site"), "--stop-grace", "1") as site:
        yield site
