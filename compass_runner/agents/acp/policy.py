"""Decides an agent's permission requests, since no person is there to answer them."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import trio
from attrs import frozen

from ...engines.interface import Container
from .shapes import Json, as_object, as_objects, as_text

_READS = ("read", "search", "think")
_EDITS = ("edit", "delete", "move")
_PATH_KEYS = ("path", "source", "destination")
_STATUSES = {
    **{each: each for each in ("pending", "in_progress", "completed", "failed")},
    "cancelled": "failed",
}
_MAX_PATHS, _MAX_PATH = 64, 4096


@frozen
class Tool:
    """What is known of a tool call. Each message about one carries only what has changed."""

    title: str = ""
    kind: str = "other"
    # It is `None` if there were too many to keep.
    paths: tuple[str, ...] | None = ()
    status: str = "pending"
    # The MCP server that has the tool. Only Codex names it when it announces a call.
    mcp_server: str = ""

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")

    def updated(self, call: Json, title: str) -> "Tool":
        named = [*as_objects(call.get("locations")), *as_objects(call.get("content"))]
        found = [each.get("path") for each in named]
        given = as_object(call.get("rawInput"))
        found += [value for key, value in given.items() if key.lower().endswith(_PATH_KEYS)]
        new = [each for each in found if isinstance(each, str) and each]
        paths = tuple(dict.fromkeys([*(self.paths or ()), *new]))
        fits = len(paths) <= _MAX_PATHS and all(len(each) <= _MAX_PATH for each in paths)
        kind = as_text(call.get("kind"))[:50] or self.kind
        status = _STATUSES.get(as_text(call.get("status")), self.status)
        kept = paths if fits and self.paths is not None else None
        is_mcp = as_object(call.get("_meta")).get("is_mcp_tool_call") is True
        server = as_text(given.get("server"))[:50] if is_mcp else ""
        return Tool(title or self.title, kind, kept, status, server or self.mcp_server)


async def objection(tool: Tool, container: Container) -> str | None:
    """Return why this needs permission to run commands, or `None` if it does not."""
    if tool.kind in _READS:
        return None
    if tool.kind == "execute":
        return "commands are not allowed"
    if tool.kind not in _EDITS or not (paths := tool.paths):
        return "it may reach beyond the workspace, and commands are not allowed"
    seen, real = container.paths.workspace, container.workspace
    return await trio.to_thread.run_sync(
        _outside_workspace, paths, seen, real, abandon_on_cancel=True
    )


def choose(options: object, kinds: Iterable[str]) -> str | None:
    """Return the id of the first option of these kinds. Each agent has ids of its own."""
    for kind in kinds:
        for option in as_objects(options):
            if option.get("kind") == kind and isinstance(name := option.get("optionId"), str):
                return name
    return None


def _outside_workspace(paths: Iterable[str], seen: PurePosixPath, real: Path) -> str | None:
    """Return why these paths may not be edited, or `None` if they may. This blocks.

    The agent has the workspace at `seen`. We have it at `real`, which is where links are followed.
    """
    root = Path(os.path.realpath(real))
    for name in paths:
        path = seen / name
        try:
            here = Path(path) if str(seen) == str(real) else real / path.relative_to(seen)
            inside = Path(os.path.realpath(here)).relative_to(root)
        except (ValueError, OSError):
            inside = None
        if inside is None or name.startswith("~"):
            return "it edits outside the workspace"
        if ".git" in inside.parts:
            return "it edits .git, whose hooks and config run commands"
    return None
