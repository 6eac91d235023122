"""Tells from the disk and the process table which phases the running steps are in."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ..processes import is_running
from .evidence import processes_in
from .workload import Mark

PHASES = ("provision", "turn", "merge", "check", "land", "removal")
# A push that creates a branch has no commit after the colon.
_LANDING = re.compile(r"--force-with-lease=refs/heads/compass/[^:]*:\w")


class PhaseWatcher:
    def __init__(self, folder, state_dir, marks):
        self._folder = folder
        self._state_dir = state_dir
        self._marks = marks
        self._marks_read = 0
        self._last_mark = {}

    def look(self):
        """The phases that some step is in. A step that only waits is in none."""
        self._read_new_marks()
        found = set()
        for container in self._state_dir.glob("runners/*/containers/*"):
            mark = self._last_mark.get(container.name)
            if not (container / "container.json").exists():
                found.add("removal" if mark else "provision")
            elif mark and is_running(mark.pid):
                found.add(mark.command)
        for pid in processes_in(self._folder):
            with suppress(OSError):
                argv = Path(f"/proc/{pid}/cmdline").read_text()
                if _LANDING.search(argv):
                    found.add("land")
                elif argv.startswith("git\0") and self._has_had_its_turn(pid):
                    found.add("merge")
        return found

    def _has_had_its_turn(self, pid):
        return any(part in self._last_mark for part in os.readlink(f"/proc/{pid}/cwd").split("/"))

    def _read_new_marks(self):
        with self._marks.open("rb") as file:
            file.seek(self._marks_read)
            for line in file:
                if line.endswith(b"\n"):
                    self._marks_read += len(line)
                    mark = Mark(*line.decode().split())
                    self._last_mark[mark.container] = mark
