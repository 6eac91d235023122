import subprocess
import sys

import pytest

from compass_runner.link.discovery import AddressFile, LocalServer, complete, running_servers
from compass_runner.protocol.errors import CompassError


def test_fleet_only_leaves_out_the_server_of_a_run(tmp_path):
    files = [
        AddressFile(tmp_path, "ws://run", is_local=True),
        AddressFile(tmp_path, "ws://serve", is_local=False),
    ]
    try:
        assert running_servers(tmp_path) == ["ws://serve", "ws://run"]
        assert running_servers(tmp_path, fleet_only=True) == ["ws://serve"]
    finally:
        for file in files:
            file.withdraw()


@pytest.mark.parametrize("url", ["http://localhost/", "WS://LocalHost", "ws://localhost:80"])
def test_the_folders_server_is_known_however_its_url_is_spelled(tmp_path, url):
    (tmp_path / "token").write_text("ours\n")
    file = AddressFile(tmp_path, "ws://localhost", is_local=False)
    try:
        found = complete(tmp_path, url, None, "token")
    finally:
        file.withdraw()
    assert found == (url, "ours", LocalServer("ws://localhost"))


@pytest.mark.parametrize(("url", "token"), [(None, None), (None, "t"), ("ws://localhost", None)])
def test_without_file_locks_the_error_says_what_to_give(tmp_path, monkeypatch, url, token):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(CompassError, match=r"FAILED_PRECONDITION.*URL and a token"):
        complete(tmp_path, url, token, "token")


def test_with_a_url_and_a_token_no_file_locks_are_needed(tmp_path):
    program = (
        "import sys; sys.modules['fcntl'] = None\n"
        "from compass_runner.link.destination import Destination\n"
        "Destination(url='ws://localhost', token='t', state_dir=None, token_file='').find()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
