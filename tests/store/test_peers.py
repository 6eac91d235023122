"""Notifications and leadership between servers that share a PostgreSQL database."""

import math
import signal
import sys
from subprocess import PIPE, Popen

import pytest
import trio

from compass_runner.store import postgres as backend
from compass_runner.store.changes import announce

from ..waiting import eventually

slow = pytest.mark.slow


async def woken(watch):
    with trio.fail_after(20):
        await watch.wait(at_most=math.inf)


async def test_a_lone_server_leads_at_once(store):
    async with store.leadership("x") as leadership:
        assert leadership.held


@slow
@pytest.mark.parametrize("topic", ["session:s", 'it\'s "é"\0\\'])
async def test_a_commit_wakes_its_topic_on_another_server_and_no_other(one, two, topic):
    def fail(db):
        announce(db, "undone")
        raise KeyError

    with two.changes.watch(topic) as watch, two.changes.watch("undone") as other:
        with pytest.raises(KeyError):
            await one.write(fail)
        await one.write(announce, topic)
        await woken(watch)
        assert not other.changed.is_set()


@slow
async def test_more_topics_than_a_notification_holds_still_wake(one, two):
    with two.changes.watch("session:1999") as watch:
        await one.write(lambda db: [announce(db, f"session:{n}") for n in range(2000)])
        await woken(watch)


@slow
async def test_after_a_restart_all_are_woken_and_notifications_go_on(postgres, one, two):
    with two.changes.watch("topic") as watch:
        await trio.to_thread.run_sync(postgres.restart)
        await woken(watch)
        await one.write(announce, "topic")
        await woken(watch)


@slow
async def test_one_leads_and_the_other_takes_over(one, two):
    leading = trio.CancelScope()

    async def lead(task_status):
        with leading:
            async with one.leadership("x") as leadership:
                task_status.started(leadership)
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        first = await nursery.start(lead)
        async with two.leadership("x") as second, two.leadership("y") as unrelated:
            assert (first.held, second.held, unrelated.held) == (True, False, True)
            leading.cancel()
            await eventually(lambda: second.held)
            assert not first.held


@slow
async def test_nobody_leads_while_the_database_is_down(postgres, one, two, monkeypatch):
    monkeypatch.setattr(backend, "SILENCE", 600)  # So that it does not merely lapse.
    async with one.leadership("x") as first, two.leadership("x") as second:
        await trio.to_thread.run_sync(postgres.stop)
        await eventually(lambda: not first.held, 20)
        assert not second.held
        await trio.to_thread.run_sync(postgres.start)
        await eventually(lambda: first.held or second.held)
        assert first.held != second.held


FREEZE = """
import os, signal, sys, trio
from compass_runner.store import postgres, store
postgres.SILENCE = 4
async def main():
    async with store.open_store(sys.argv[1]) as opened, opened.leadership("x") as leadership:
        print(leadership.held, flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(leadership.held, flush=True)
trio.run(main)
"""


@pytest.fixture
def frozen_leader(postgres_url):
    with Popen([sys.executable, "-c", FREEZE, postgres_url], stdout=PIPE) as process:
        try:
            assert process.stdout.readline() == b"True\n"
            yield process
        finally:
            process.kill()


@slow
async def test_a_frozen_leader_is_replaced_and_knows_it_on_waking(frozen_leader, two):
    async with two.leadership("x") as leadership:
        await eventually(lambda: leadership.held, 20)
        frozen_leader.send_signal(signal.SIGCONT)
        assert await trio.to_thread.run_sync(frozen_leader.stdout.readline) == b"False\n"
