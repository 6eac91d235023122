import json
import stat


def test_tokens_are_private_and_stored_only_as_digests(site):
    database = b"".join(path.read_bytes() for path in site.state_dir.glob("compass.db*"))
    assert stat.S_IMODE(site.state_dir.stat().st_mode) == 0o700
    for name in ("client.token", "runner.token"):
        path = site.state_dir / name
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert path.read_bytes().strip() not in database


def test_the_client_endpoint_refuses_a_runner_token(site, here):
    token = site.state_dir / "runner.token"
    printed = here("status", "--server", site.url, "--token-file", token, code=1)
    assert "needs a valid client token" in printed.err
    assert token.read_text().strip() not in printed.err


def test_the_runner_endpoint_refuses_a_client_token(site, processes):
    token = site.state_dir / "client.token"
    done = processes.run("connect", site.url, "--token-file", token, code=1)
    assert "needs a valid runner token" in done.stderr
    assert done.stderr.count("token create") == 1


def test_loopback_alone_is_not_trusted(site, here):
    assert "no token for" in here("status", "--server", site.url, code=2).err


def test_a_token_works_from_create_until_revoke(site, here, tmp_path):
    at = ("--state-dir", site.state_dir)
    file = tmp_path / "token"
    file.write_text(here("token", "create", "--client", "--account", "ann", *at).out)
    status = ("status", "--server", site.url, "--token-file", file)
    assert here(*status).out.startswith("SESSION")

    listed = here("token", "list", "--json", *at).out
    assert file.read_text().strip() not in listed
    [made] = [each for each in json.loads(listed) if each["account"] == "ann"]
    here("token", "revoke", made["id"], *at)
    assert "refused the token" in here(*status, code=1).err
