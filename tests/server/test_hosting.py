"""A server starts and stops in bounded time, whatever its state folder does."""

import fcntl
import os
import shutil
import threading

import pytest
import trio

from compass_runner import hosting
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link.discovery import AddressFile


@pytest.fixture
def options(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path)
    return ServerOptions(state_dir=tmp_path)


async def test_a_wait_for_the_folders_lock_can_be_cancelled(options, monkeypatch):
    flock, other = fcntl.flock, os.open(options.state_dir, os.O_RDONLY)
    flock(other, fcntl.LOCK_EX)

    def cancel_at_the_lock(fd, operation):
        if os.path.sameopenfile(fd, other):
            assert operation & fcntl.LOCK_NB, "this would block for as long as the lock is held"
            starting.cancel()
        flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", cancel_at_the_lock)
    with trio.CancelScope() as starting:
        async with host_server(options):
            pytest.fail("it started without the lock")
    os.close(other)


async def test_a_stuck_address_file_does_not_hold_up_the_end(options, monkeypatch, mock_clock):
    release, released, withdraw = threading.Event(), [], AddressFile.withdraw

    def stick(self):
        trio.from_thread.run_sync(mock_clock.jump, 60)
        released.append(release.wait(5))
        withdraw(self)

    monkeypatch.setattr(AddressFile, "withdraw", stick)
    async with hosting._publish_address(options, "ws://127.0.0.1:1", None):
        pass
    assert not released
    release.set()
