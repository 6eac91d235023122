"""The rules of `--allow-host`, as pure functions. Nothing here opens a connection."""

from ipaddress import ip_address

import pytest

from compass_runner import CompassError, PodmanOptions
from compass_runner.agents import definitions
from compass_runner.agents.defined import DefinedAgent
from compass_runner.agents.network import MAX_REFUSALS, Refusals
from compass_runner.engines.allowed_hosts import AllowedHosts, parse_allowed, parse_host, parse_ip
from compass_runner.engines.host_proxy import check_hosts
from compass_runner.engines.podman_cli import confinement


def allowing(*hosts):
    return AllowedHosts(tuple(map(parse_allowed, hosts)))


@pytest.mark.parametrize(
    ("listed", "allowed", "refused"),
    [
        ("a.test", "a.test:80 a.test:443 A.Test.:443", "a.test:22 b.a.test:443 ba.test:443"),
        ("A.TEST.", "a.test:443", "a.test.b.test:443"),
        ("a.test:8443", "a.test:8443", "a.test:443"),
        ("*.a.test", "b.a.test:443 c.b.a.test:80", "a.test:443 ba.test:443 b.a.test:22"),
        ("https://a.test/", "a.test:443", "a.test:80"),
        ("HTTP://a.test:81", "a.test:81", "a.test:80"),
        ("10.0.0.5", "10.0.0.5:80 [::ffff:10.0.0.5]:443", "10.0.0.5:22 10.0.0.6:80"),
        ("fd00::5", "[FD00:0::5]:443", "[fd00::6]:443"),
        ("[fd00::5]:22", "[fd00::5]:22", "[fd00::5]:443"),
    ],
)
def test_what_a_value_covers(listed, allowed, refused):
    rules = allowing(listed)
    assert all(rules.lists(parse_host(each)) for each in allowed.split())
    assert not any(rules.lists(parse_host(each)) for each in refused.split())
    assert allowing(str(parse_allowed(listed))) == rules


def test_a_bad_value_is_refused_with_the_fix():
    malformed = "* *. a.*.test *a.test a..test a.test: a.test:0 a.test:65536 a.test:x 127.1 0x7f"
    malformed += " *.0.0.1 [::1 [::1]x [a.test] fe80::1%eth0 ftp://a.test faß.test"
    fixes = dict.fromkeys([*malformed.split(), "", "a .test", "a\n.test"], "like example.com") | {
        "https://a.test/simple": "not a path or a range; write a.test$",
        "10.0.0.0/8": "not a path or a range",
        "https://me:hunter2@a.test": "user name or password",
        "localhost:4000": "the container's own",
    }
    for value, fix in fixes.items():
        with pytest.raises(CompassError, match=f"INVALID_ARGUMENT.*{fix}") as caught:
            PodmanOptions("image", allow_hosts=[value])
        assert "hunter2" not in caught.value.message


NOT_PUBLIC = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.5 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.100
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::5 fec0::1 ff0e::1
    ::ffff:127.0.0.1 ::10.0.0.5 64:ff9b::10.0.0.5 64:ff9b:1::1 2002:a00:5:: 2001::1 2001:db8::1
"""


def test_an_address_that_is_not_public_must_be_listed_itself():
    for text in NOT_PUBLIC.split():
        assert allowing("a.test").usable([ip_address(text)], 443) == [], text
        found = [parse_ip(text)]
        assert allowing("a.test", text).usable(found, 443) == found, text
        assert allowing("a.test:22", text).usable(found, 22) == [], text


def test_only_the_public_addresses_of_a_name_are_used():
    public = [*map(ip_address, ["11.0.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"])]
    assert allowing("a.test").usable([ip_address("10.0.0.5"), *public], 443) == public


@pytest.mark.parametrize("hosts", [["a.test"], "a.test", []])
def test_allowed_hosts_mean_no_network(hosts):
    for network in (None, "none"):
        options = PodmanOptions("image", network, allow_hosts=hosts)
        assert "--network=none" in confinement(options, None)
    with pytest.raises(CompassError, match="a way around"):
        PodmanOptions("image", "host", allow_hosts=hosts)


def test_a_runner_behind_a_proxy_is_refused_unless_it_goes_around_it(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2@proxy.test")
    with pytest.raises(CompassError, match=r"HTTPS_PROXY set.* add \.a\.test to NO_PROXY"):
        check_hosts(["*.a.test"])
    monkeypatch.setenv("NO_PROXY", ".a.test,fd00::5")
    check_hosts(["*.a.test", "[fd00::5]:22"])
    with pytest.raises(CompassError, match=r"add b\.test to NO_PROXY"):
        check_hosts(["*.a.test"], ["https://b.test"])


@pytest.mark.parametrize(
    ("agent", "runner", "session", "hosts"),
    [
        ("claude", {}, {"ANTHROPIC_BASE_URL": "https://a.test"}, "api.anthropic.com:443"),
        ("claude", {"ANTHROPIC_BASE_URL": "http://me:x@a.test:81/v1"}, {}, "a.test:81"),
        ("claude", {"ANTHROPIC_BASE_URL": "http://localhost:81"}, {}, "127.0.0.1:81"),
        ("claude", {"ANTHROPIC_BASE_URL": "http://["}, {}, ""),
        (
            "claude",
            {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"},
            {"AWS_REGION": "a.test/"},
            "bedrock-runtime.eu-west-1.amazonaws.com:443",
        ),
        ("codex", {}, {}, "api.openai.com:443"),
        ("gemini", {}, {}, "generativelanguage.googleapis.com:443"),
        (
            "gemini",
            {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_CLOUD_LOCATION": "global"},
            {},
            "aiplatform.googleapis.com:443 oauth2.googleapis.com:443",
        ),
        (
            "opencode",
            {"OPENAI_API_KEY": "k"},
            {"OPENROUTER_API_KEY": "k"},
            "api.openai.com:443 openrouter.ai:443",
        ),
    ],
)
def test_only_the_runner_chooses_a_providers_host(agent, runner, session, hosts, caplog):
    defined = DefinedAgent(definitions.load(None)[agent], runner, allow_commands=True)
    assert [*map(str, check_hosts([], defined.provider_urls(session)).hosts)] == hosts.split()
    assert ("base URL" in caplog.text) == (not hosts)


def test_refusals_are_bounded_and_say_that_there_were_more():
    refusals = Refusals((told := []).append)
    for number in range(100):
        refusals.add(str(number // 2))
    *kept, last = refusals.take()
    assert kept == [*map(str, range(MAX_REFUSALS))] and "more hosts" in last
    assert (told, refusals.take()) == ([*kept, last], [])
