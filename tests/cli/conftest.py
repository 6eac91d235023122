import itertools

import pytest

from ..processes import open_processes, processes, until

__all__ = ["processes"]


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """One `serve` and one `connect`, for the tests that leave both running."""
    with open_processes(tmp_path_factory.mktemp("site")) as site:
        site.url = site.serve().url
        site.runner = site.connect(env={"PYTHONPROFILEIMPORTTIME": "1"})
        site.names = (f"box{number}" for number in itertools.count())
        until(lambda: "enrolled" in site.runner.errors)
        yield site


@pytest.fixture
def session(site):
    async def start(client):
        name = next(site.names)
        await client.provision(name)
        return await client.start(name)

    return site.ask(start)


@pytest.fixture
def here(capfd, tmp_path):
    """Runs the program in this process, where that shows as much and saves starting one."""
    from compass_runner.cli import main

    def call(*args, code=0, cwd="."):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
            patch.setenv("COMPASS_STATE_DIR", str(tmp_path / "state"))
            patch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
            patch.chdir(tmp_path / cwd)
            main([str(arg) for arg in args])
        printed = capfd.readouterr()
        assert exit.value.code == code, printed.err
        return printed

    return call
