"""A program that hides what Windows or macOS lack, and then uses the core, the rig and a client.

Trio, the standard library and our other dependencies choose their calls by the system that they
find, so they are left able to use Linux. Only our own package sees the calls disappear.
"""

import builtins
import importlib
import sys
from types import ModuleType

import trio
import trio.testing

MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
ATTRIBUTES = {
    "os": """pidfd_open fdatasync pwrite pread fork killpg getpgid setsid getuid geteuid getgid
        getegid chown fchown lchown fchmod uname sysconf statvfs mkfifo pipe2 waitid wait4
        sched_getaffinity O_DIRECTORY O_NOFOLLOW O_CLOEXEC O_NONBLOCK O_PATH O_TMPFILE WNOHANG""",
    "signal": """SIGKILL SIGHUP SIGSTOP SIGCONT SIGCHLD SIGPIPE SIGQUIT SIGWINCH SIGUSR1 SIGUSR2
        pidfd_send_signal pthread_sigmask""",
    "socket": "AF_UNIX SO_PEERCRED TCP_INFO TCP_USER_TIMEOUT TCP_NOTSENT_LOWAT MSG_NOSIGNAL",
    "select": "epoll poll",
    "errno": "ENOTBLK ENODATA",
}


def copy_without(name, hidden):
    copy = ModuleType(name)
    vars(copy).update(vars(importlib.import_module(name)))
    for each in hidden.split():
        vars(copy).pop(each, None)
    return copy


COPIES = {name: copy_without(name, hidden) for name, hidden in ATTRIBUTES.items()}
real_import = builtins.__import__


def import_without_linux(name, globals=None, locals=None, fromlist=(), level=0):
    if not level and (globals or {}).get("__name__", "").startswith("compass_runner"):
        if name in MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name in COPIES:
            return COPIES[name]
    return real_import(name, globals, locals, fromlist, level)


async def core():
    from compass_runner.core import ContainerLocks, Dispatcher, Ledger, ProvisionLimit

    locks, limit, ledger = ContainerLocks(), ProvisionLimit(1), Ledger()
    commands, results, answered = [[1, 2]], [], trio.Event()

    class Connection:
        async def receive(self):
            if commands:
                return commands.pop()
            await answered.wait()
            raise trio.EndOfChannel

        async def send(self, batch):
            results.extend(batch)
            if len(results) == 2:
                answered.set()

    async def handle(command):
        async def double():
            async with locks.hold("box"), limit.slot():
                return 2 * command

        return await ledger.once(command, command, double)

    await Dispatcher(Connection()).run(handle, on_error=lambda command, error: error)
    assert results == [2, 4], results


async def rig():
    from compass_runner.testing import open_rig

    async with open_rig() as rig:
        await rig.session("box", "s")
        turn = await rig.send("prompt", session_id="s", text="echo hello; exit 3")
        assert (await rig.turn_ended("s", turn["turn_id"]))["exit_code"] == 3
        await rig.send("prompt", session_id="s", text="trap '' TERM; sleep 600")
        await rig.settle()
        await rig.restart()
        await rig.send("start", container_name="box", resume_session_id="s")
        await rig.send("prompt", session_id="s", text="trap '' TERM; sleep 600")
        await rig.settle()
        await rig.send("remove", container_name="box")
        await rig.settle()
        types = [each["type"] for each in rig.transcript("s").values()]
        assert types.count("lifetime_end") == 2, types


async def client(url, token):
    from compass_runner import open_client

    async with open_client(url, token) as client:
        await client.provision("box")
        session = await client.start("box")
        turn = await client.prompt(session, "exit 3")
        assert (await client.wait(session, turn)).exit_code == 3
        assert [entry async for entry in client.transcript(session)]


async def names():
    import compass_runner

    for name in compass_runner.__all__:
        getattr(compass_runner, name)


async def proof():
    """Check that the hiding works."""
    for line, error in [("import fcntl", ImportError), ("import os; os.pwrite", AttributeError)]:
        try:
            exec(line, {"__name__": "compass_runner.anything"})
        except error:
            continue
        raise AssertionError(f"`{line}` worked")


if __name__ == "__main__":
    builtins.__import__ = import_without_linux
    for part in (proof, names, core, rig):
        trio.run(part, clock=trio.testing.MockClock(autojump_threshold=0))
    trio.run(client, *sys.argv[1:])
    print("all ran")
