"""Round trips to a real runner: idle, behind a backlog of provisions, and beside supervisord."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median, quantiles
from xmlrpc.client import ServerProxy

from ..processes import until
from .driver import open_runner
from .harness import Figure

RUNNING = 8
# A runner refuses more than 4,096.
MOST_WAITING = 4000
# A slow provision lasts for as long as its runner, and uses next to no CPU.
SETUP = """case $COMPASS_CONTAINER in slow*)
    touch "$COMPASS_CONTAINER.began"; exec tail --pid=$PPID -f /dev/null
esac"""
SUPERVISORD = """
[supervisord]
nodaemon=true
silent=true
childlogdir=%(here)s
[unix_http_server]
file=%(here)s/socket
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[program:idle]
command=cat
"""


def provisions(runner, count):
    return [runner.frame("provision", container_name=f"slow{n}") for n in range(count)]


def status(runner):
    return runner.ask("status", session_id="idle")


def stop(runner):
    seconds = runner.ask("stop", session_id=runner.live)
    runner.live = f"s{time.monotonic_ns()}"
    runner.ask("start", container_name="stopped", session_id=runner.live)
    return seconds


def behind_backlog(waiting, scale):
    with (
        tempfile.TemporaryDirectory() as marks,
        open_runner() as idle,
        open_runner("--setup", f"cd {marks}; {SETUP}") as busy,
    ):
        for runner in (idle, busy):
            runner.open_session("idle")
            runner.open_session("stopped")
            runner.live = "stopped"
        busy.send(provisions(busy, RUNNING + waiting))
        status(busy)
        until(lambda: len(list(Path(marks).iterdir())) == RUNNING)
        for command, count in ((status, 1000 * scale), (stop, 500)):
            # In turns, so that a busy moment falls on both alike.
            pairs = [(command(busy), command(idle)) for _ in range(count)]
            backlog = f"{waiting:,} waiting and {RUNNING} running provisions"
            work = f"`{command.__name__}` behind {backlog}"
            yield against_idle(work, *zip(*pairs, strict=True), "an idle runner")


def against_idle(work, busy, idle, idle_name):
    """Compare two lists of seconds at p50 and p99."""
    ours, peer = (quantiles(each, n=100)[49::49] for each in (busy, idle))
    ratios = [mine / theirs for mine, theirs in zip(ours, peer, strict=True)]
    return Figure(
        work,
        percentiles(*ours),
        f"{idle_name}: {percentiles(*peer)}",
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        "at most 1.5",
        max(ratios) <= 1.5,
    )


def percentiles(p50, p99):
    return f"p50 {p50 * 1000:.2f} ms, p99 {p99 * 1000:.2f} ms"


def behind_burst(count, *, batch=False, serial=False):
    """Seconds for a `status` sent right behind provisions. These have no set-up, so they end."""
    with open_runner(batch=batch, serial=serial) as runner:
        frames = [*provisions(runner, count), runner.frame("status")]
        return runner.until_statuses([b"[%b]" % b",".join(frames)] if batch else frames)


def contrast():
    count = 1000 + RUNNING
    peer = behind_burst(count, batch=True, serial=True)
    serial = f"a serial dispatcher: {peer * 1000:,.0f} ms"
    for batch, how in ((True, "in one batch"), (False, "one a message")):
        ours = behind_burst(count, batch=batch)
        work = f"`status` sent at once with {count:,} provisions of empty folders, {how}"
        yield Figure(work, f"{ours * 1000:,.0f} ms", serial, f"{ours / peer:.2f}", "", None)


@contextmanager
def open_supervisord():
    """Gives a function that times one `getProcessInfo`, on a Unix socket that is kept open."""
    from supervisor.xmlrpc import SupervisorTransport

    def ask():
        began = time.perf_counter()
        proxy.supervisor.getProcessInfo("idle")
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conf").write_text(SUPERVISORD)
        argv = [sys.executable, "-m", "supervisor.supervisord", "-c", f"{folder}/conf"]

        def connect():
            transport = SupervisorTransport(None, None, f"unix://{folder}/socket")
            attempt = ServerProxy("http://localhost", transport)
            with suppress(OSError):
                attempt.supervisor.getState()
                return [attempt]

        with subprocess.Popen(argv, cwd=folder) as child:
            try:
                [proxy] = until(connect)
                yield ask
            finally:
                child.terminate()


def round_trip(count):
    work, target = "one `status` round trip, median", "at most 1"
    with open_runner() as runner:
        runner.open_session("idle")
        if importlib.util.find_spec("supervisor") is None:
            ours = median(status(runner) for _ in range(count))
            return Figure(
                work, f"{ours * 1e3:.2f} ms", "supervisord: not measured", "", target, None
            )
        with open_supervisord() as ask:
            pairs = [(status(runner), ask()) for _ in range(count)]
    ours, peer = map(median, zip(*pairs, strict=True))
    theirs = f"supervisord's `getProcessInfo`: {peer * 1e3:.2f} ms"
    return Figure(work, f"{ours * 1e3:.2f} ms", theirs, f"{ours / peer:.2f}", target, ours <= peer)


def measure(scale):
    waiting = min(1000 * scale, MOST_WAITING)
    return [*behind_backlog(waiting, scale), *contrast(), round_trip(300 * scale)]
