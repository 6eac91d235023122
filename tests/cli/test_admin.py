"""`config`, `secret` and `prune`."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from ..processes import open_processes, until
from .support import await_entries, say, start_one, transcript, values_of, wait_for

FIRST, SECOND = 'first "made-up" välue', "second-made-up-value"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A separate server and runner that log all they can. These commands reach every session."""
    with open_processes(tmp_path_factory.mktemp("admin")) as site:
        site.serve("-vv")
        runner = site.connect("-v")
        until(lambda: "enrolled" in runner.errors)
        yield site


@pytest.fixture
def on_site(site, here):
    return lambda *args, **options: here(*args, "--state-dir", site.state_dir, **options)


def start(site, container):
    return site.ask(lambda client: start_one(client, container))


def lifetimes(site, session):
    return len(values_of(transcript(site, session), "lifetime_start", "resumed"))


def all_arguments():
    found = b""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += path.read_bytes()
    return found


@pytest.mark.slow
def test_a_push_reloads_a_session_once_its_turn_is_over(site, on_site, tmp_path):
    folder, gate = tmp_path / "config", tmp_path / "gate"
    (folder / "bin").mkdir(parents=True)
    (folder / "old").touch()
    (tool := folder / "bin" / "tool").write_text("echo one")
    tool.chmod(0o755)
    version = int(on_site("config", "push", folder).out)
    session = start(site, "configured")
    use = 'cd "$COMPASS_CONFIG_DIR"; bin/tool; ls'
    turn = site.ask(lambda client: client.prompt(session, f"{wait_for(gate)}; {use}"))

    tool.write_text("echo two")
    (folder / "old").unlink()
    assert int(on_site("config", "push", folder).out) == version + 1
    gate.touch()
    assert site.ask(lambda client: client.wait(session, turn)).ok
    assert "".join(values_of(transcript(site, session), "output", "text")) == "one\nbin\nold\n"
    await_entries(site, session, "lifetime_start", 2)

    assert int(on_site("config", "push", folder).out) == version + 1
    assert say(site, session, use) == "two\nbin\n"
    assert lifetimes(site, session) == 2


def test_a_link_out_of_the_folder_is_not_pushed(on_site, tmp_path):
    (folder := tmp_path / "config").mkdir()
    (tmp_path / "private").touch()
    (folder / "link").symlink_to(tmp_path / "private")
    assert "link is not a plain file" in on_site("config", "push", folder, code=2).err


def test_a_secret_is_given_rotated_masked_and_taken_back(site, on_site, tmp_path):
    seen, gate = tmp_path / "seen", tmp_path / "gate"
    show = f'printf %s "$KEY" >{seen}; echo "$KEY"; cat "$COMPASS_SECRETS_DIR/KEY"'
    site.run("secret", "set", "KEY", input=f"{FIRST}\n")
    assert on_site("secret", "list").out == "KEY\n"
    session = start(site, "trusted")
    assert (say(site, session, show), seen.read_text()) == ("***\n***", FIRST)

    site.ask(lambda client: client.set_secret("KEY", SECOND))
    assert (say(site, session, show), seen.read_text()) == ("***\n***", SECOND)
    site.ask(lambda client: client.prompt(session, f"rm {seen}; {wait_for(gate)}"))
    until(lambda: not seen.exists())
    assert b"made-up" not in all_arguments()
    gate.touch()

    on_site("secret", "rm", "KEY")
    assert say(site, session, 'echo "${KEY-unset}"; ls "$COMPASS_SECRETS_DIR"') == "unset\n"
    assert on_site("secret", "list", "--json").out == "[]\n"
    assert "no secret KEY" in on_site("secret", "rm", "KEY", code=1).err
    assert lifetimes(site, session) == 1
    assert "made-up" not in on_site("logs", session, "--json").out
    for path in [*site.folder.glob("*.log"), *(site.state_dir / "runners").rglob("*")]:
        assert not path.is_file() or b"made-up" not in path.read_bytes(), path


@pytest.mark.parametrize("args", [["KEY", SECOND], [f"KEY={SECOND}"], ["KEY", f"--{SECOND}"]])
def test_a_value_among_the_arguments_is_refused_and_not_repeated(here, args):
    assert "made-up" not in here("secret", "set", *args, code=2).err


@pytest.mark.slow
def test_a_short_secret_gets_a_warning_and_needs_no_server(processes):
    assert "masked too" in processes.run("secret", "set", "PIN", input="1").stderr
    assert processes.run("secret", "list").stdout == "PIN\n"


def test_prune_deletes_only_what_is_over_and_old_enough(site, on_site):
    live, over = start(site, "live"), start(site, "over")
    on_site("stop", over)
    await_entries(site, over, "lifetime_end")
    assert "needs a unit" in on_site("prune", "--older-than", "30", code=2).err
    assert on_site("prune", "--older-than", "1h").out == "sessions deleted: 0\nplans deleted: 0\n"
    counts = json.loads(on_site("prune", "--older-than", "0s", "--json").out)
    assert counts == {"sessions": 1, "plans": 0}
    assert f"no session {over}" in on_site("logs", over, code=1).err
    assert f"no session {over}" in on_site("resume", over, code=1).err
    assert say(site, live, "echo alive") == "alive\n"


@pytest.mark.parametrize("command", ["prune --older-than 1d", "secret list", "secret rm KEY"])
def test_a_mistyped_state_folder_is_not_made(here, tmp_path, command):
    assert "nothing has run" in here(*command.split(), code=1).err
    assert not (tmp_path / "state").exists()


def test_a_secret_of_several_lines_is_masked_when_the_shell_joins_them(site):
    site.ask(lambda client: client.set_secret("PEM", "made-up one\nmade-up  two"))
    shown = say(site, start(site, "joined"), "echo $PEM")
    site.ask(lambda client: client.remove_secret("PEM"))
    assert shown == "***\n"
