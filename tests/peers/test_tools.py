"""The official MCP client drives every tool, with the peers on another runner."""

import os
import re

import pytest
import trio

from compass_runner.git import patches
from compass_runner.protocol.errors import CompassError
from compass_runner.protocol.plans import Question
from compass_runner.protocol.workspaces import Workspace
from compass_runner.runner.gateway.peer_tools import MAX_SHOWN_BYTES

from ..cli.repos import git
from ..engines.repos import BRANCH
from ..postgres import new_database
from .real import official_client, open_site


async def lead(site, **options):
    await site.submit(**{"agent": "lead", "max_peers": 2, **options})
    return await site.puppet.turn("Lead")


async def spawn(site, tools, name):
    """The peer's first turn."""
    spawned = await tools.ok("spawn_peer", name=name, prompt=f"Task {name}", agent="puppet")
    assert (spawned["name"], spawned["state"], spawned["runner_id"]) == (name, "working", "two")
    return await site.puppet.turn(f"Task {name}")


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def db(request):
    return None if request.param == "sqlite" else new_database(request)


async def test_the_official_client_drives_every_tool(tmp_path, db):
    async with open_site(tmp_path, db) as site:
        parent = await lead(site, allow_questions=True)
        async with official_client(parent) as tools:
            assert [each.name for each in (await tools.client.list_tools()).tools] == [
                *("spawn_peer", "message_peer", "wait_peer", "list_peers", "despawn_peer"),
                "ask_person",
            ]
            a, b = await spawn(site, tools, "a"), await spawn(site, tools, "b")
            assert a.url is None  # At the default depth, a peer has no gateway.
            assert "limit of 2" in await tools.error("spawn_peer", name="c", prompt="Task c")
            assert (await tools.ok("wait_peer", name="a", timeout_seconds=0))["state"] == "working"

            blob = os.urandom(300_000)  # Its patch has more than one chunk.
            (a.workspace / "a.bin").write_bytes(blob)
            a.end("I made a.bin.", cost=0.25)
            (b.workspace / "shared.txt").write_text("first\nsecond\n")
            b.end("Half done.", cost=0.5)
            assert (await tools.ok("wait_peer", name="b"))["final_message"] == "Half done."
            await tools.ok("message_peer", name="b", text="Go on")
            again = await site.puppet.turn("Go on")
            assert (again.session, again.workspace) == (b.session, b.workspace)
            (b.workspace / 'café "b".txt').write_text("b\n")
            again.end("All done.", cost=0.125)

            for name, said in (("a", "I made a.bin."), ("b", "All done.")):
                found = await tools.ok("wait_peer", name=name)
                assert (found["state"], found["final_message"]) == ("idle", said)
                git(parent.workspace, "apply", "--3way", found["patch"])
            assert git(site.repo, "rev-list", f"main..{BRANCH}") == ""  # A peer lands nothing.

            await tools.ok("despawn_peer", name="a")
            assert not a.workspace.exists()
            [left] = (await tools.ok("list_peers"))["peers"]
            assert (left["name"], left["state"]) == ("b", "idle")
            await tools.ok("ask_person", question="Ship it?", options=["yes", "no"])
        parent.end(cost=1)

        await site.event("step.needs_answer")
        [step] = await site.client.plan_steps(site.plan)
        assert (step.waits_for, step.question) == ("answer", Question("Ship it?", ("yes", "no")))
        assert not b.workspace.exists()
        assert not site.puppet.live
        await site.client.answer_step(site.plan, step.id, "Yes, ship it.")
        resumed = await site.puppet.turn("Yes, ship it.")
        assert resumed.session == parent.session
        assert resumed.token != parent.token
        resumed.end()

        step = await site.finish()
        assert (step.state, step.attempts, step.result.usage) == ("done", 1, {"cost": 1})
        assert [(each.name, each.state, each.cost, each.reason) for each in step.peers] == [
            ("a", "ended", 0.25, "it was despawned"),
            ("b", "ended", 0.625, "its parent has ended"),
        ]
        assert (await site.client.list_plans(site.plan))[0].spent == 1.875
        assert git(site.repo, "show", f"{BRANCH}:shared.txt") == "first\nsecond\n"
        assert git(site.repo, "show", f'{BRANCH}:café "b".txt') == "b\n"
        assert git(site.repo, "cat-file", "-s", f"{BRANCH}:a.bin") == "300000\n"


async def test_a_peer_begins_where_its_parent_did_although_the_branch_has_moved(tmp_path):
    async with open_site(tmp_path) as site:
        parent = await lead(site)
        git(site.repo, "checkout", BRANCH)
        (site.repo / "moved.txt").write_text("A peer's change to this could not be applied.\n")
        git(site.repo, "add", ".")
        git(site.repo, "commit", "-m", "Land another step")
        git(site.repo, "checkout", "main")
        async with official_client(parent) as tools:
            a = await spawn(site, tools, "a")
            heads = {git(each.workspace, "rev-parse", "HEAD") for each in (a, parent)}
            assert heads == {git(site.repo, "rev-parse", "main")}
            assert git(a.workspace, "status", "--porcelain") == ""
            (a.workspace / "shared.txt").write_text("first\nby the peer\n")
            (parent.workspace / "shared.txt").write_text("by the parent\nfirst\n")
            a.end()
            advice = (await tools.ok("wait_peer", name="a"))["notes"][0].split("`")[1]
            await trio.run_process(advice, shell=True, cwd=parent.workspace)
        parent.end()
        await site.finish()
        landed = git(site.repo, "show", f"{BRANCH}:shared.txt")
        assert landed == "by the parent\nfirst\nby the peer\n"


async def test_bad_arguments_are_tool_errors_that_name_the_fix(tmp_path):
    async with open_site(tmp_path) as site:
        parent = await lead(site, allow_questions=True)
        async with official_client(parent) as tools:
            for tool, arguments, expected in [
                ("spawn_peer", {"name": "a"}, "prompt: this argument is required"),
                ("spawn_peer", {"name": "../a", "prompt": "p"}, "name: expected 1 to 63 letters"),
                ("spawn_peer", {"name": "a", "prompt": " "}, "the prompt is empty"),
                ("spawn_peer", {"name": "a", "prompt": "p", "agent": "nobody"}, "agent nobody"),
                ("spawn_peer", {"name": "a", "prompt": "p", "agent": "lead"}, "--max-sessions"),
                ("list_peers", {"session_id": "s-1"}, "no argument 'session_id'"),
                ("wait_peer", {"name": "a", "timeout_seconds": "5"}, "expected a finite number"),
                ("wait_peer", {"name": "a", "timeout_seconds": -1}, "0 or more"),
                ("wait_peer", {"name": "a"}, "list_peers lists yours"),
                ("message_peer", {"name": "a", "text": "t"}, "list_peers lists yours"),
                ("despawn_peer", {"name": "a"}, "list_peers lists yours"),
                ("ask_person", {"question": ""}, "the question is empty"),
                ("ask_person", {"question": "q" * 1001}, "at most 1000 bytes"),
                ("ask_person", {"question": "q", "options": ["o"] * 11}, "at most 10 options"),
            ]:
                assert expected in await tools.error(tool, **arguments)
        parent.end()
        assert (await site.finish()).peers == ()


@pytest.mark.slow
async def test_the_commands_in_the_notes_follow_a_peer_that_changes_its_mind(tmp_path):
    async with open_site(tmp_path) as site:
        parent = await lead(site)
        async with official_client(parent) as tools:
            a = await spawn(site, tools, "a")
            a.end()
            theirs, ours = a.workspace / "file", parent.workspace / "file"
            for text in ("one\n", "two\n", None, "three\n"):
                theirs.write_text(text) if text else theirs.unlink()
                notes = (await tools.ok("wait_peer", name="a"))["notes"]
                assert notes == (await tools.ok("wait_peer", name="a"))["notes"]
                for command in re.findall("`(.*?)`", " ".join(notes)):
                    await trio.run_process(["sh", "-c", command], cwd=parent.workspace)
                assert (ours.read_text() if ours.exists() else None) == text


async def test_what_a_patch_cannot_hold_is_named(tmp_path, monkeypatch):
    async with open_site(tmp_path) as site:
        git(site.repo, "config", "filter.upper.clean", "tr a-z A-Z")
        (site.repo / ".gitattributes").write_text("*.up filter=upper\n")
        git(site.repo, "add", ".")
        git(site.repo, "commit", "-m", "Add a filter")
        await site.client.set_secret("API_KEY", "sk-a-long-made-up-secret")
        parent = await lead(site)
        async with official_client(parent) as tools:

            async def outcome():
                found = await tools.ok("wait_peer", name="a")
                return found["patch"], " ".join(found["notes"])

            a = await spawn(site, tools, "a")
            a.end(stop_reason="max_tokens")
            assert (await tools.ok("wait_peer", name="a"))["failure"] == "max_tokens"
            assert await outcome() == (None, "It has no changes.")
            again = await tools.ok("spawn_peer", name="a", prompt="Task a", agent="puppet")
            assert (again["state"], again["failure"]) == ("idle", "max_tokens")

            (a.workspace / "text.up").write_text("filtered\n")
            (a.workspace / "plain").write_text("plain\n")
            patch, notes = await outcome()
            assert git(parent.workspace, "apply", "--numstat", patch) == "1\t0\tplain\n"
            assert "git filter, such as LFS: text.up" in notes

            (a.workspace / "plain").write_text("sk-a-long-made-up-secret\n")
            patch, notes = await outcome()
            assert (patch, "secret" in notes, "sk-a" in notes) == (None, True, False)

            (a.workspace / "plain").write_text("long\n" * 100)
            monkeypatch.setattr(patches, "MAX_PATCH_BYTES", 100)
            patch, notes = await outcome()
            assert (patch, "the patch is over" in notes) == (None, True)
        parent.end()
        await site.finish()


async def test_an_agent_that_may_not_run_commands_is_shown_a_small_patch(tmp_path):
    async with open_site(tmp_path) as site:
        site.puppet.runs_commands = False
        parent = await lead(site)
        async with official_client(parent) as tools:
            for agent in ("shell", "one-that-only-another-runner-knows"):
                said = await tools.error("spawn_peer", name="a", prompt="true", agent=agent)
                assert said.endswith("nor may your peers; choose one of the agents puppet, lead")
            a = await spawn(site, tools, "a")
            (a.workspace / "a.txt").write_bytes(b"heron\n\xff\n")
            a.end()
            found = await tools.ok("wait_peer", name="a")
            assert "+heron\n" in found["diff"]
            assert "git apply" not in found["notes"][0]

            (a.workspace / "a.txt").write_text("h" * MAX_SHOWN_BYTES)
            found = await tools.ok("wait_peer", name="a")
            assert "diff" not in found
            assert "--allow-commands" in found["notes"][-1]
        parent.end()
        await site.finish()


async def test_a_peer_whose_set_up_fails_gives_its_place_back(tmp_path):
    async with open_site(tmp_path) as site:
        setup = "case $COMPASS_CONTAINER in peer-*) echo no luck; exit 3; esac"
        parent = await lead(site, setup=setup, max_peers=1)
        async with official_client(parent) as tools:
            for _ in range(2):
                said = await tools.error("spawn_peer", name="a", prompt="Task a", agent="puppet")
                assert "could not start" in said
                assert "status 3: no luck" in said
        parent.end()
        assert len((await site.finish()).peers) == 2


async def test_peers_stay_with_a_step_that_is_given_another_id(tmp_path, db):
    async with open_site(tmp_path, db) as site:
        parent = await lead(site)
        async with official_client(parent) as tools:
            await spawn(site, tools, "a")
        parent.end(stop_reason="error")
        await site.finish()
        (await lead(site, markdown="- Lead\n  id: chief\n", continued=True)).end()
        step = await site.finish()
        assert (step.id, [each.name for each in step.peers]) == ("chief", ["a"])
        await site.client.prune(0)
        assert await site.client.list_plans() == []


async def test_a_plain_session_has_peers_in_each_lifetime(tmp_path, db):
    async with open_site(tmp_path, db) as site:
        client = site.client
        await client.provision("box", runner="one")
        session = await client.start("box", agent="lead", env={"COLOUR": "red"}, max_peers=1)
        for _ in range(2):
            await client.prompt(session, "Lead")  # The second wakes it.
            async with official_client(await site.puppet.turn("Lead")) as tools:
                assert len((await tools.client.list_tools()).tools) == 5
                a = await spawn(site, tools, "a")
                assert a.context.env["COLOUR"] == "red"
                a.end("Forty-two.")
                found = await tools.ok("wait_peer", name="a")
                assert (found["final_message"], found["patch"]) == ("Forty-two.", None)
                assert "no git clone" in found["notes"][0]
                with pytest.raises(CompassError, match=f"is a peer of {session}"):
                    await client.prompt(a.session, "Wake up")
                await client.stop(session)


async def test_a_session_has_no_gateway_unless_it_asks(tmp_path):
    async with open_site(tmp_path) as site:
        await site.submit(workspace=Workspace())
        (turn := await site.puppet.turn("Lead")).end()
        assert (turn.url, turn.token) == (None, None)
        await site.finish()
