"""The resident memory of a real runner: idle, with idle sessions, and under a run of commands."""

import shutil
from pathlib import Path

from .driver import open_runner
from .harness import Figure

MB, KB = 10**6, 10**3
# Enough to fill the ledger twice, which is bounded but starts empty.
WARM_UP = 70_000
SLICE = 10_000


def quick_folder():
    """On a disk, making and deleting 10,000 containers takes minutes. Files are not resident."""
    shared = Path("/dev/shm")
    return shared if shared.is_dir() and shutil.disk_usage(shared).free > 1000 * MB else None


def sessions(count):
    with open_runner(batch=True, under=quick_folder()) as runner:
        runner.ask("status")
        idle = runner.resident()
        names = [f"s{number}" for number in range(count)]
        began = runner.cpu()
        runner.flood([runner.frame("provision", container_name=name) for name in names])
        runner.flood([runner.frame("start", container_name=n, session_id=n) for n in names])
        cost = (runner.cpu() - began) / count
        each = (runner.resident() - idle) / count
    return [
        Figure(
            "memory of an idle runner", f"{idle / MB:.1f} MB", "", "", "under 50 MB", idle < 50 * MB
        ),
        Figure(
            f"memory of an idle shell session and its container, at {count:,}",
            f"{each / KB:.1f} KB ({cost * 1000:.1f} ms of the event loop to make)",
            "",
            "",
            "under 50 KB",
            each < 50 * KB,
        ),
    ]


def commands(count):
    def sizes(count):
        for _ in range(count // SLICE):
            runner.flood(runner.frames(SLICE, "cancel", session_id="idle"), 64)
            yield runner.resident()

    with open_runner(batch=True) as runner:
        runner.open_session("idle")
        *_, before = sizes(WARM_UP)
        seen = list(sizes(count))
    # The ledger's table is rebuilt now and then, in steps of 2 MB. The peaks tell that from a leak.
    first, second = max(seen[: len(seen) // 2]), max(seen[len(seen) // 2 :])
    later = seen[-1]
    return Figure(
        f"memory after {count:,} more commands",
        f"{later / MB:.1f} MB (peaks of the two halves: {first / MB:.1f}, {second / MB:.1f})",
        f"itself, with a full ledger: {before / MB:.1f} MB",
        f"{later / before:.2f}",
        "flat: at most 1.05",
        later <= 1.05 * before,
    )


def measure(scale):
    return [*sessions(1000 * scale), commands(100_000 * scale)]
