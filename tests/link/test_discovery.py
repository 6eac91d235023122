import pytest

from compass_runner.link.discovery import AddressFile, LocalServer, complete, running_servers


def test_lasting_leaves_out_the_server_of_a_run(tmp_path):
    adverts = [
        AddressFile(tmp_path, "ws://run", lasting=False),
        AddressFile(tmp_path, "ws://serve", lasting=True),
    ]
    try:
        assert running_servers(tmp_path) == ["ws://serve", "ws://run"]
        assert running_servers(tmp_path, lasting=True) == ["ws://serve"]
    finally:
        for advert in adverts:
            advert.withdraw()


@pytest.mark.parametrize("url", ["http://localhost/", "WS://LocalHost", "ws://localhost:80"])
def test_the_folders_server_is_known_however_its_url_is_spelled(tmp_path, url):
    (tmp_path / "token").write_text("ours\n")
    advert = AddressFile(tmp_path, "ws://localhost", lasting=True)
    try:
        found = complete(tmp_path, url, None, "token")
    finally:
        advert.withdraw()
    assert found == (url, "ours", LocalServer("ws://localhost"))
