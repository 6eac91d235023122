from compass_runner.link.discovery import Advert, running_servers


def test_lasting_leaves_out_the_server_of_a_run(tmp_path):
    adverts = [
        Advert(tmp_path, "ws://run", lasting=False),
        Advert(tmp_path, "ws://serve", lasting=True),
    ]
    try:
        assert running_servers(tmp_path) == ["ws://serve", "ws://run"]
        assert running_servers(tmp_path, lasting=True) == ["ws://serve"]
    finally:
        for advert in adverts:
            advert.withdraw()
