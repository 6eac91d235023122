"""A huge transcript is written, read by `logs` and resumed, while other sessions are stopped.

    python -m tests.bench.big_transcript [--megabytes 500]

Prints each process's peak RSS, and how long `stop` took in each phase. Exits 1 if a process
reached 200 MB. It needs about three times the transcript's size in the temporary folder.
"""

import argparse
import hashlib
import json
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import trio
from attrs import Factory, define

from compass_runner.client import open_client

from ..processes import PATIENCE, open_processes, until

MB = 1000 * 1000
TARGET = 200 * MB
_BETWEEN_STOPS = 0.2


@define
class Phase:
    name: str
    seconds: float = 0
    stops: list[float] = Factory(list)


@define
class Figures:
    phases: list[Phase] = Factory(list)
    peaks: dict[str, int] = Factory(dict)

    def note_peak(self, name, process):
        # Not the rusage of a child, which also counts the parent that it was forked from.
        status = Path(f"/proc/{process.pid}/status").read_text()
        if found := re.search(r"VmHWM:\s*(\d+) kB", status):
            self.peaks[name] = int(found[1]) * 1024


async def output_of(client, session, script):
    turn = await client.prompt(session, script)
    entries = client.transcript(session, follow=True, turn=turn)
    return "".join([e.data["text"] async for e in entries if e.data["type"] == "output"])


async def beside_stops(client, name, work):
    """Run `work`. Meanwhile, again and again, stop another session in the middle of a turn."""
    phase, done = Phase(name), trio.Event()

    async def stop_others():
        while not (done.is_set() and phase.stops):
            other = await client.start("other")
            await client.prompt(other, "sleep 600")
            await trio.sleep(_BETWEEN_STOPS)
            began = trio.current_time()
            await client.stop(other)
            phase.stops.append(trio.current_time() - began)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_others)
        began = trio.current_time()
        await work()
        phase.seconds = trio.current_time() - began
        done.set()
    return phase


def digest_of_output(lines, each_line=lambda: None):
    """The SHA-256 of what the entries hold as output."""
    digest = hashlib.sha256()
    for count, line in enumerate(lines, 1):
        entry = json.loads(line)
        assert entry.get("entry_seq", count) == count
        if entry["type"] == "output":
            digest.update(entry["text"].encode())
        each_line()
    return digest.hexdigest()


async def exercise(processes, size, figures):
    source = trio.Path(processes.folder / "source")
    async with open_client(state_dir=processes.state_dir) as client:
        await client.provision("big")
        await client.provision("other")
        # Random text, which the archive can hardly compress.
        maker = await client.start("big", env={"SOURCE": str(source)})
        make = f'base64 /dev/urandom | head -c {size} | tee "$SOURCE" | sha256sum'
        expected = (await output_of(client, maker, make)).split()[0]
        await client.stop(maker)
        session = await client.start("big", env={"SOURCE": str(source)})

        async def write():
            assert (await client.wait(session, await client.prompt(session, 'cat "$SOURCE"'))).ok

        def read():
            logs = processes.spawn("logs", "--json", session)
            found = digest_of_output(logs.stdout, partial(figures.note_peak, "logs", logs))
            assert logs.wait(PATIENCE) == 0, logs.errors
            assert found == expected, "`logs` did not show what was written"

        def check_history(path):
            with open(path) as history:
                assert digest_of_output(history) == expected, "the history is not whole"

        async def phase(name, work):
            figures.phases.append(await beside_stops(client, name, work))

        await phase("idle", partial(trio.sleep, min(3, size / (50 * MB))))
        await phase("write", write)
        await source.unlink()
        await client.stop(session)
        await phase("read", partial(trio.to_thread.run_sync, read))
        await phase("resume", partial(client.resume, session))
        path = await output_of(client, session, 'printf %s "$COMPASS_RESUME_SESSION_FILE"')
        await trio.to_thread.run_sync(check_history, path)


def measure(processes, megabytes):
    figures = Figures()
    server, runner = processes.serve(), processes.connect()
    until(lambda: "enrolled" in runner.errors)
    trio.run(exercise, processes, megabytes * MB, figures)
    figures.note_peak("serve", server)
    figures.note_peak("connect", runner)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=500)
    if (megabytes := parser.parse_args().megabytes) < 1:
        parser.error("--megabytes must be at least 1")
    with tempfile.TemporaryDirectory() as folder, open_processes(Path(folder)) as processes:
        figures = measure(processes, megabytes)
    print(f"{megabytes} MB of output, whole in `logs` and in the resumed session's history")
    for phase in figures.phases:
        print(
            f"{phase.name:8}{phase.seconds:6.1f} s   {len(phase.stops):4} stops:"
            f" median {statistics.median(phase.stops) * 1000:.0f} ms,"
            f" worst {max(phase.stops) * 1000:.0f} ms"
        )
    for name, peak in figures.peaks.items():
        print(f"{name:8}{peak / MB:6.0f} MB peak RSS{'' if peak < TARGET else ': over the target'}")
    return int(max(figures.peaks.values()) >= TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
