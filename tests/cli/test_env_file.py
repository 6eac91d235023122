import click
import pytest

from compass_runner.cli.env_file import read_env_file

SAMPLE = """\
# Settings
export REGION = eu  # nearest

GREETING="héllo
wörld"
PRICE='$5 # each'
URL=https://example.com/${A}?b=c#d
QUOTED="“so”"
EMPTY=
"""
MEANT = {
    "REGION": "eu",
    "GREETING": "héllo\nwörld",
    "PRICE": "$5 # each",
    "URL": "https://example.com/${A}?b=c#d",
    "QUOTED": "“so”",
    "EMPTY": "",
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "env").write_text(SAMPLE, encoding=encoding, newline=newline)
    assert read_env_file(str(tmp_path / "env")) == MEANT


def test_a_bare_name_takes_our_own_value(tmp_path, monkeypatch):
    monkeypatch.setenv("OURS", "value")
    (tmp_path / "env").write_text("OURS\n")
    assert read_env_file(str(tmp_path / "env")) == {"OURS": "value"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'KEY="hunter2', "quotes closed"),
        (b"KEY: hunter2", "expected NAME=VALUE"),
        (b"hunter2", "a variable that is set"),
        (b"MY-KEY=hunter2", "a name must be"),
        (b"KEY=hunter2\xe9", "save the file as UTF-8"),
        (b"KEY=hunter2\0", "save the file as UTF-8"),
        ("KEY=“hunter2”".encode(), "curly quotes"),
    ],
)
def test_an_error_gives_the_line_but_not_its_text(tmp_path, line, said):
    (tmp_path / "env").write_bytes(b"A=1\n\n" + line + b"\n")
    with pytest.raises(click.BadParameter, match=f"line 3: .*{said}") as caught:
        read_env_file(str(tmp_path / "env"))
    assert "hunter2" not in caught.value.message.removeprefix(str(tmp_path))
