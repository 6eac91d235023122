"""Resume, reload and wake, with a real server and runner."""

import json

import pytest
import trio

from .support import say, state_of, transcript, values_of

HISTORY = 'cat "$COMPASS_RESUME_SESSION_FILE"'


def history(site, session):
    return [json.loads(line) for line in say(site, session, HISTORY).splitlines()]


@pytest.fixture
def on_site(site, here):
    return lambda *args, **options: here(*args, "--state-dir", site.state_dir, **options)


@pytest.mark.parametrize("commands", [["stop", "resume"], ["reload"], ["stop"]], ids="-".join)
def test_the_next_lifetime_has_all_of_the_last(site, on_site, session, commands):
    assert say(site, session, 'echo "${COMPASS_RESUME_SESSION_FILE-fresh}"; >kept') == "fresh\n"
    for command in commands:
        on_site(command, session)
    given = history(site, session)
    stored = transcript(site, session)
    assert given == stored[: len(given)]
    assert (given[-1]["type"], stored[len(given)]["type"]) == ("lifetime_end", "lifetime_start")
    assert values_of(stored, "lifetime_start", "resumed") == [False, True]
    assert say(site, session, "ls") == "kept\n"


def test_two_wakes_at_once_make_one_lifetime(site, session):
    async def wake_twice(client):
        async def wake():
            assert (await client.wait(session, await client.prompt(session, "true"))).ok

        await client.stop(session)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wake)
            nursery.start_soon(wake)

    site.ask(wake_twice)
    assert values_of(transcript(site, session), "lifetime_start", "resumed") == [False, True]


def test_a_removed_container_is_provisioned_again(site, on_site, session):
    container = say(site, session, 'touch gone; printf %s "$COMPASS_CONTAINER"')
    on_site("remove", container)
    assert on_site("prompt", session, "ls; echo $COMPASS_CONTAINER").out == f"{container}\n"
    assert values_of(history(site, session), "output", "text") == [container]


def test_a_resume_in_another_container_keeps_the_environment(site, on_site):
    first, second = next(site.names), next(site.names)
    on_site("provision", first)
    session = on_site("start", first, "--env", "COLOUR=teal").out.strip()
    on_site("stop", session)
    on_site("resume", session, "--container", second)
    assert say(site, session, "echo $COLOUR $COMPASS_CONTAINER") == f"teal {second}\n"


def test_a_refused_resume_leaves_no_hole(site, on_site, session):
    say(site, session, "echo before")
    assert "live" in on_site("resume", session, code=1).err
    say(site, session, "echo after")
    assert values_of(transcript(site, session), "output", "text") == ["before\n", "after\n"]
    assert state_of(site, session) == "READY"


def test_a_checkpoint_shortens_the_history_but_not_the_logs(site, on_site, session):
    say(site, session, "echo old")
    on_site("prompt", session, "--checkpoint", "echo new")
    on_site("reload", session)
    assert values_of(history(site, session), "prompt", "text") == ["echo new"]
    assert "> echo old\nold\n" in on_site("logs", session).out
