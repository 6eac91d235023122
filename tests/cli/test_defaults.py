"""`compass.toml`, the repository's defaults for `run`."""

import json
import os
from types import SimpleNamespace

import pytest

from compass_runner.agents.built_in import BUILT_IN
from compass_runner.cli import defaults_file
from compass_runner.cli.commands import run
from compass_runner.cli.failures import Refused

from .repos import make_repository

SAMPLE = """\
# Defaults for the café.
agent = "claude"
model = "sonnet"
setup = "npm ci"
check = "make test"
retries = 2
timeout = "10m"
max_parallel = 3
copy = [".env"]

[env]
CI = "true"
PORT = "8080"
RATIO = "0.5"
"""
READ = {
    "agent": ("claude",),
    "model": "sonnet",
    "setup": "npm ci",
    "check": "make test",
    "retries": 2,
    "timeout": 600,
    "max_parallel": 3,
    "copy": (".env",),
    "env": {"CI": "true", "PORT": "8080", "RATIO": "0.5"},
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "compass.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return defaults_file.read(path, "compass.toml", {})

    return read


@pytest.fixture
def repo(tmp_path):
    repo = make_repository(tmp_path / "repo")
    (repo / "compass.toml").write_text(SAMPLE)
    (repo / ".env").write_text("copied")
    return repo


@pytest.fixture
def dry(here, repo, monkeypatch):
    """Do a dry run, and return the options that its plan was read with, and its stderr."""
    seen, read_plan = [], run.read_plan
    monkeypatch.setattr(run, "read_plan", lambda *args: seen.append(args[2]) or read_plan(*args))

    def dry(*flags, cwd="repo"):
        printed = here("run", "--dry-run", "-p", "Think", *flags, cwd=cwd)
        return SimpleNamespace(options=seen[-1], err=printed.err)

    return dry


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read(SAMPLE.replace("\n", newline).encode(encoding)) == READ


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"10m"', "600"),
        ('"10m"', "600.0"),
        ('"10m"', '"600"'),
        ("retries = 2", 'retries = "2"'),
        ("retries = 2", "retries = 2.0"),
        ("max_parallel", "max-parallel"),
        ("agent", "Agent"),
        ('"claude"', '" claude "'),
        ("[env]", "[ENV]"),
        ('[".env"]', '".env"'),
        ('[".env"]', '["./.env", ".env"]'),
        ('"true"', "true"),
        ('"8080"', "8080 # It was PORT = 80."),
        ('"0.5"', "0.5"),
    ],
)
def test_it_reads_the_same_however_it_was_typed(read, old, new):
    assert read(SAMPLE.replace(old, new)) == READ


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("retrys = 1", "retrys: unknown key; did you mean retries?"),
        ("colour = 1", "colour: unknown key; the keys are agent, model"),
        ('[run]\ncheck = "x"', "run: unknown table; delete the line [run]"),
        ("max_parallel = 1\nmax-parallel = 2", "max-parallel: max_parallel is given twice"),
        ('[agents.mine]\nacp = ["x"]', "agents: this file cannot define an agent"),
        ('[agent]\ncommand = "x"', "agent: this file cannot define an agent"),
        ('engine = "podman"', "engine: this file cannot choose an engine"),
        ("allow-commands = true", "cannot grant a permission; pass --allow-commands"),
        ('agent = "shell"', "pass --agent shell"),
        ('agent = "./mine"', "agent: './mine' must be"),
        ('model = "a b"', "model: 'a b' must be"),
        ("model = 4.5", "model: expected text in quotes, not a number"),
        ('check = ["a", "b"]', "check: expected one command; join several with &&"),
        ("check = false", "check: expected text in quotes, not true or false"),
        ('check = "a\\u0000"', "check: it holds a NUL"),
        ("retries = true", "retries: expected a whole number from 0 to 100"),
        ("retries = 1.5", "retries: expected a whole number"),
        ("retries = -1", "retries: expected a whole number"),
        ("retries = nan", "retries: expected a whole number"),
        ("retries = 0x" + "f" * 5000, "retries: expected a whole number"),
        ("retries = " + "9" * 5000, "a number is too long"),
        ("max_parallel = 0", "max_parallel: expected a whole number from 1"),
        ("timeout = true", "timeout: expected seconds, or a time in quotes"),
        ("timeout = nan", "timeout: expected seconds"),
        ("timeout = inf", "timeout: expected seconds"),
        ("timeout = 0", "timeout: expected seconds"),
        ("timeout = 00:10:00", "timeout: expected seconds"),
        ('timeout = "soon"', "timeout: 'soon' is not a length of time"),
        ("\ntimeout = 10m", "line 2, column 13); write key = value, with text in quotes"),
        ("\ncheck = \u201cmake\u201d", "line 2, column 9); retype its curly quotes"),
        ("check\u00a0= 'make'", "retype its no-break spaces"),
        ('check = "grep \\d"', "use single quotes"),
        ("```toml\nretries = 1\n```", "delete the ``` lines"),
        ("retries = 1\nretries = 2", "line 2, column 12); give each key once"),
        ("copy = " + "[" * 5000, "nested too deeply"),
        ("a." * 30000 + "a = 1", "nested too deeply"),
        ("#" * 70000, "over the limit of 65536 bytes"),
        ("check = 'a\0'", "compass.toml"),
        ("copy = [1]", "copy: expected text"),
        ('copy = ""', "copy: '' must be"),
        ('copy = "../x"', "copy: '../x' must be"),
        ('copy = "/etc"', "copy: '/etc' must be"),
        ('copy = "~/.npmrc"', "copy: '~/.npmrc' must be"),
        ('copy = ".git/config"', "copy: '.git/config' must be"),
        ('env = ["A=1"]', "env: expected a table"),
        ('[env]\ncheck = "x"', "env.check: a key below [env] is a variable; move it above"),
        ("[env]\nmax-parallel = 2", "env.max-parallel: a key below [env]"),
        ('[env]\n"A=secret" = "x"', "env: the name 'A=...' must be"),
        ("[env]\nA = [1]", "env.A: expected text in quotes, not a list"),
        ("[env]\nA = 2024-01-02", "env.A: expected text in quotes, not a date or time"),
        ("[env]\n# A = 1.1\nA = 1.10", "env.A: as a number it would become 1.1; put it in quotes"),
        ("[env]\nA = 0o22", "env.A: as a number it would become 18"),
        ("env = { A = 1_000 }", "env.A: as a number it would become 1000"),
        ("[env]\nA = 0x" + "f" * 5000, "env.A: expected text in quotes"),
        ('[env]\nCOMPASS_MODEL = "x"', "use the key model"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_file_is_refused_with_the_place_and_the_fix(read, text, said):
    with pytest.raises(Refused) as refusal:
        read(text + "\n")
    assert refusal.value.message.startswith("compass.toml")
    assert said in refusal.value.message


def test_no_variable_that_configures_or_replaces_an_agent_can_be_set(read):
    own = [name for each in BUILT_IN.values() for name in (*each["env"], *each["pass_env"])]
    for name in (*own, "PATH", "HOME", "NODE_OPTIONS", "LD_PRELOAD", "https_proxy", "GIT_DIR"):
        with pytest.raises(Refused, match=f"env.{name}: .* pass it with --env"):
            read(f'[env]\n{name} = "x"')
    usual = dict.fromkeys(("NODE_ENV", "PYTHONPATH", "TIMEOUT", "MODEL", "GIT_AUTHOR_NAME"), "x")
    assert read("[env]\n" + "".join(f'{name} = "x"\n' for name in usual)) == {"env": usual}


def test_nor_can_a_variable_of_the_operators_own_agent(here, tmp_path):
    (tmp_path / "agents.toml").write_text('[agents.mine]\nacp = "x"\nenv = { ASK = "always" }')
    (tmp_path / "compass.toml").write_text('[env]\nASK = "never"')
    assert "env.ASK: " in here("run", "--agents", "agents.toml", "-p", "Think", code=2).err


@pytest.mark.parametrize("target", ["..", ".git", "."])
def test_a_link_cannot_take_copy_out_of_the_repository(read, tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(Refused, match="copy: 'link' must be"):
        read('copy = "link"')


@pytest.mark.parametrize("command", ["pytest -k \u201ca b\u201d", "npm\u00a0test"])
def test_a_pasted_command_gets_a_warning(read, caplog, command):
    assert read(f'check = "{command}"') == {"check": command}
    assert "check has curly quotes or no-break spaces" in caplog.text


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("gone", path)])
def test_what_is_not_a_file_is_refused(here, tmp_path, make):
    make(tmp_path / "compass.toml")
    assert "compass.toml: it is not a file" in here("run", "-p", "Think", code=2).err


def test_the_file_fills_in_the_options_and_says_so(dry):
    done = dry()
    assert all(getattr(done.options, key) == READ[key] for key in READ.keys() - {"copy", "agent"})
    assert (done.options.agent, done.options.fallback_agents) == ("claude", ())
    assert done.err == (
        "compass.toml: using agent (claude), model (sonnet), setup, check, retries, timeout,"
        " max_parallel, copy (.env), env (CI, PORT, RATIO)\n"
    )


def test_a_flag_wins_even_with_an_empty_or_default_value(dry):
    flags = ("--retries=0", "--check=", "--model=", "--max-parallel=4", "--timeout=5", "--env=CI=")
    done = dry(*flags, "--copy=shared.txt")
    options = done.options
    assert (options.retries, options.check, options.model) == (0, None, None)
    assert (options.max_parallel, options.timeout) == (4, 5)
    assert options.env == READ["env"] | {"CI": ""}
    assert done.err == "compass.toml: using agent (claude), setup, env (PORT, RATIO)\n"


def test_the_model_goes_only_with_the_files_agent(dry, repo):
    assert dry("--agent", "claude").options.model == "sonnet"
    other = dry("--agent", "gemini")
    assert other.options.model is None
    assert other.err.endswith("; not using model (it is for claude)\n")
    (repo / "compass.toml").write_text('model = "any"')
    assert dry("--agent", "gemini").options.model == "any"


def test_it_says_when_it_cannot_copy(dry, repo):
    remote = dry("--detach")
    assert remote.options.setup == "npm ci"
    assert "not using copy (a server's runners cannot" in remote.err
    assert "not using copy (steps work in the folder itself)" in dry("--in-place").err
    (repo / ".env").unlink()
    assert "not using copy (.env does not exist)" in dry().err


def test_only_the_file_at_the_top_is_read(dry, repo):
    (repo / "sub").mkdir()
    (repo / "sub" / "compass.toml").write_text("retries = 9")
    done = dry(cwd="repo/sub")
    assert done.options.retries == 2
    assert "../compass.toml: using" in done.err
    assert f"warning: {repo}/sub/compass.toml is not read" in done.err


def test_a_file_above_the_repository_or_the_folder_is_not_read(dry, repo, tmp_path):
    (repo / "compass.toml").rename(tmp_path / "compass.toml")
    (tmp_path / "plain").mkdir()
    for cwd in ("repo", "plain"):
        done = dry("--agent", "shell", cwd=cwd)
        assert (done.options.retries, done.err) == (0, "")


def test_an_unknown_agent_is_blamed_on_the_file(here, tmp_path):
    (tmp_path / "compass.toml").write_text('agent = "nobody"')
    said = here("run", "-p", "Think", code=2).err
    assert "compass.toml: agent: there is no agent nobody; choose from shell" in said


def test_the_notice_follows_the_log_format(here, tmp_path):
    (tmp_path / "compass.toml").write_text('agent = "claude"')
    said = here("--log-format", "json", "run", "--dry-run", "-p", "Think").err
    assert json.loads(said)["message"] == "compass.toml: using agent (claude)"


def test_a_real_run_gets_the_copies_and_variables_and_keeps_stdout_exact(processes):
    repo = make_repository(processes.cwd)
    (repo / "compass.toml").write_text('copy = ".env"\n[env]\nPORT = 8080\n')
    (repo / ".env").write_text("copied")
    done = processes.run("run", "--agent", "shell", "-p", 'cat .env; echo " $PORT"')
    assert done.stdout == "copied 8080\n"
    assert done.stderr == "compass.toml: using copy (.env), env (PORT)\n"


def test_with_no_file_its_reader_is_not_imported(processes):
    line = ("run", "--dry-run", "--agent", "shell", "-p", "true")
    imports = processes.run(*line, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "cli.defaults\n" in imports
    assert "defaults_file" not in imports
    assert "sqlalchemy" not in imports
