import os
import pty
from contextlib import suppress
from shlex import quote

from ..waiting import eventually


def wait_for(path):
    """A shell command that blocks until the file exists."""
    return f"until [ -e {quote(str(path))} ]; do sleep 0.02; done"


def meet(mine, theirs):
    """A shell command that ends only if its counterpart runs at the same time."""
    return f"touch {quote(str(mine))}; {wait_for(theirs)}"


def on_a_terminal(processes, *args):
    """The bytes that a command sends to a terminal, on both of its streams."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        child = processes.spawn(*args, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # A terminal's end of file is EIO.
            while data := terminal.read(4096):
                shown += data
    child.wait()
    return shown


async def start_one(client, container="web"):
    await client.provision(container)
    return await client.start(container)


def say(processes, session, script, **options):
    """The output of a turn that must end well. It costs no process."""

    async def ask(client):
        turn = await client.prompt(session, script, **options)
        found = [entry.data async for entry in client.transcript(session, follow=True, turn=turn)]
        assert found[-1]["exit_code"] == 0, found
        return "".join(data["text"] for data in found if data["type"] == "output")

    return processes.ask(ask)


def transcript(processes, session):
    """The stored entries' objects, once their numbers are seen to be 1..n."""

    async def ask(client):
        return [entry async for entry in client.transcript(session)]

    entries = processes.ask(ask)
    assert [entry.seq for entry in entries] == list(range(1, len(entries) + 1))
    return [entry.data for entry in entries]


def values_of(entries, kind, field):
    return [entry[field] for entry in entries if entry["type"] == kind]


def state_of(processes, session):
    return processes.ask(lambda client: client.status(session))[0].state


def await_entries(processes, session, kind, count=1):
    async def ask(client):
        async def enough():
            return [e.data["type"] async for e in client.transcript(session)].count(kind) >= count

        await eventually(enough)

    processes.ask(ask)
