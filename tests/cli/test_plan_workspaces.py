"""Plans on repositories with submodules, and the example on a clone of this one."""

import pytest

from .repos import BARE_GIT, git, make_repository, states, step, write_plan

LOCAL = ("-c", "protocol.file.allow=always")


@pytest.fixture
def repo(processes, tmp_path):
    library = make_repository(tmp_path / "library")
    (library / ".gitignore").write_text("*.o\n")
    git(library, "add", ".")
    git(library, "commit", "-m", "Ignore objects")
    repo = make_repository(processes.cwd)
    git(repo, *LOCAL, "submodule", "add", str(library), "vendor/lib")
    git(repo, "commit", "-m", "Add a submodule")
    return repo


@pytest.mark.slow
def test_work_in_a_submodule_fails_the_step_and_is_kept(processes, repo, tmp_path):
    write_plan(repo, step("edit", "echo mine > vendor/lib/precious"), step("other", "touch new"))
    done = processes.run("run", "plan.md", code=1, env=BARE_GIT)
    assert "files changed in the submodule vendor/lib" in done.stdout
    assert "its work is kept in the container" in done.stdout
    assert [path.read_text() for path in tmp_path.rglob("precious")] == ["mine\n"]
    assert git(repo, "diff", "--name-only", "main", "compass/plan") == "new\n"


@pytest.mark.slow
def test_a_submodule_filled_by_setup_can_be_read_and_built_but_not_edited(processes, repo):
    write_plan(
        repo,
        step("read", "cp vendor/lib/shared.txt new; touch vendor/lib/a.o", check="test -s new"),
        step("edit", "echo mine >> vendor/lib/shared.txt"),
    )
    setup = f"git {' '.join(LOCAL)} submodule update --init"
    done = processes.run("run", "plan.md", "--setup", setup, "--json", code=1, env=BARE_GIT)
    assert states(done.stdout) == {"read": "done", "edit": "failed"}
    assert git(repo, "diff", "--name-only", "main", "compass/plan") == "new\n"
