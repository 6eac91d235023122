"""Help and bad input."""

import os
import re
import shlex

import click
import pytest

from compass_runner.cli import main, options, program
from compass_runner.runner.options import RunnerOptions


def commands(group=program, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield " ".join([*path, name])
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


@pytest.mark.parametrize("command", list(commands()))
def test_every_command_has_help_with_an_example(here, command):
    shown = here(*command.split(), "--help").out
    assert shown.startswith(f"Usage: compass-runner {command} ")
    assert re.search(rf"(?m)^  {command.split()[0]} +\w", here("--help").out)
    assert re.search(rf"(?s)Examples?:.*compass-runner {command}", shown)


def test_a_provision_gets_thirty_minutes_by_default():
    seen = {}
    click.command("x")(options.runner(lambda **given: seen.update(given))).main(
        [], standalone_mode=False
    )
    assert seen["runner_options"] == RunnerOptions(provision_timeout=1800)


def test_on_windows_the_program_says_where_it_does_run(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="run it in WSL"):
        patch.setattr("sys.platform", "win32")
        main(["status"])


@pytest.mark.slow
@pytest.mark.parametrize("command", program.list_commands(None))
def test_each_command_starts_in_a_new_interpreter(processes, command):
    done = processes.run(command, "--help", env={"PYTHONWARNINGS": "error"})
    assert (done.stdout.startswith(f"Usage: compass-runner {command}"), done.stderr) == (True, "")


def test_the_main_help_imports_nothing_heavy(processes):
    done = processes.run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"(?m)\| +(\w+)", done.stderr))
    assert "click" in imported
    assert not imported & {"trio", "sqlalchemy", "rich"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("statsu", "Did you mean 'status'?"),
        ("run", "a plan file or -p"),
        ("run -p true", "--agent"),
        ("run --agent shell -p true --continue", "needs a plan file"),
        ("run --agent nope -p true", "shell"),
        ("run --agent shell -p '\udcff'", "not valid UTF-8"),
        ("run --agent shell -p true --max-parallel 0", "--max-parallel"),
        ("run --agent shell -p true --stop-grace soon", "such as 90s"),
        ("run --agent shell -p true --provision-timeout 0", "must be more than 0"),
        ("run --agent shell -p true --provision-timeout -5m", "'-5m' is negative"),
        ("run --agent shell -p true --provision-timeout 1 --detach", "give it to `connect`"),
        ("connect --provision-timeout 0s", "must be more than 0"),
        ("run --agent shell -p true --env NOT_SET_ANYWHERE", "is not set"),
        ("run --agent shell -p true --env 1A=hunter2", "the name '1A'"),
        ("run --agent shell -p true --env-file missing.env", "cannot read missing.env"),
        ("provision ../up", "'../up' must be"),
        ("status one '\x1b]0;title'", r"\x1b]0;title"),
        ("status --state-dir ''", "it is empty"),
        ("status --state-dir /dev/null", "not a folder"),
        ("remove web --server ''", "it is empty"),
        ("status --token-file /dev/null", "is empty"),
        ("serve --listen nowhere", "HOST:PORT"),
        ("serve --listen :65536", "HOST:PORT"),
        ("connect localhost", "must begin with ws://"),
        ("token create", "exactly one of"),
        ("prune --older-than 30", "needs a unit"),
    ],
    ids=ascii,
)
def test_bad_input_is_named_and_nothing_is_made(here, tmp_path, monkeypatch, line, said):
    monkeypatch.chdir(tmp_path)
    printed = here(*shlex.split(line), code=2)
    assert said in printed.err
    assert not re.search("\x1b|hunter2", printed.err)
    assert printed.out == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line", ["status", "plan list", "logs s1", "status --state-dir ~no-such-user/state"]
)
def test_reading_a_mistyped_state_folder_does_not_make_it(here, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    assert "nothing has run in" in here(*line.split(), code=1).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("line", ["provision web", "stop s1", "prompt s1 true"])
def test_with_no_server_the_error_says_how_to_start_one(here, line):
    assert "compass-runner serve" in here(*line.split(), code=1).err


def test_output_for_a_closed_stream_reaches_no_other_file(site):
    assert site.run("status", preexec_fn=lambda: os.close(1)).stderr == ""
