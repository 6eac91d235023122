"""The tools with which an agent spawns peers. The server decides, and these only relay and wait."""

import base64
import hashlib
import math
import shlex
from collections.abc import Sequence
from typing import Any

import trio
from attrs import evolve

from ...link.calls import new_id
from ...protocol import codec, peers
from ...protocol.errors import Code, CompassError
from ...protocol.fields import NAME, Name, PromptText
from ..sessions import Session
from ..uplink import Uplink
from .mcp import Argument, Json, Tool

# A tool waits for a peer for this part of the deadline. The rest is for a patch, and lets the
# answer reach an agent that gives up after a minute itself.
_PATIENCE = 0.75
# The server waits at most this many seconds for one call, since it cannot be told to stop.
_POLL = 5
_PAUSE_AFTER_REFUSAL = 0.25
# An agent that may not run commands is shown a patch of up to this many bytes. Agents cut off a
# long result of a tool, and Codex shows the model each result twice.
MAX_SHOWN_BYTES = 16_000


def _text(type_: Any, description: str, *, required: bool = True) -> Argument:
    return Argument(type_, {"type": "string", "description": description}, required)


class PeerTools:
    """The tools of one lifetime. The `confined` agents may not run commands."""

    def __init__(
        self, session: Session, confined: Sequence[str], uplink: Uplink, deadline: float
    ) -> None:
        self._me, self._commit = session.id, session.base_commit
        self._container = session.container
        self._ask = uplink.relay
        self._patience, self._margin = _PATIENCE * deadline, deadline / 60
        self._confined = confined
        self._runs_commands = session.agent not in confined
        self._spawning = trio.Lock()
        self._next_spawn = -math.inf
        # This maps the session of a peer to the paths of its last two patches.
        self._patches: dict[str, tuple[str | None, str | None]] = {}

    def tools(self) -> list[Tool]:
        name = {"name": _text(peers.PeerPath, "The peer's name.")}
        seconds = {"type": "number", "description": f"At most {self._patience:g}, the default."}
        return [
            Tool(
                self.spawn_peer,
                "Start another coding agent on a task, side by side with you. It works in its own"
                " copy of the repository as you began with it, and sees neither your conversation"
                " nor your changes. Get its answer and its changes with wait_peer before you end"
                " your turn, because your peers and their files may be deleted then.",
                {
                    "name": _text(Name, f"A name for it: {NAME.expected}."),
                    "prompt": _text(PromptText, "The whole task, with all that it needs to know."),
                    "agent": _text(Name, "Which agent; by default your own.", required=False),
                },
                "The peer may exist. Repeat this very call, which starts no second peer.",
            ),
            Tool(
                self.message_peer,
                "Give a peer a further prompt, after those that it has. It keeps its conversation"
                " and its files. Get the answer with wait_peer.",
                name | {"text": _text(PromptText, "The prompt.")},
                "The peer may still get the message. See wait_peer before you send it again.",
            ),
            Tool(
                self.wait_peer,
                "Wait until a peer is idle, and return its final message and the path of a patch"
                " with its changes. They count only if you apply that patch. If it is still"
                " working when the time is up, call this again.",
                name | {"timeout_seconds": Argument(float, seconds, required=False)},
            ),
            Tool(self.list_peers, "List your live peers, with their states and costs.", {}),
            Tool(
                self.despawn_peer,
                "Stop a peer and any of its own, and delete their files. This frees its place.",
                name,
            ),
        ]

    async def spawn_peer(self, name: str, prompt: str, agent: str | None = None) -> Json:
        if not prompt.strip():
            raise CompassError(Code.INVALID_ARGUMENT, "the prompt is empty")
        if not (self._runs_commands or agent is None or agent in self._confined):
            raise CompassError(
                Code.PERMISSION_DENIED,
                "you may not run commands, so nor may your peers; choose one of the agents"
                f" {', '.join(self._confined)}",
            )
        give_up = trio.current_time() + self._patience
        call = peers.SpawnPeer(self._me, new_id(), name, prompt, agent, self._commit)
        report = await self._ask_to_spawn(call)
        if report.peer.state == "starting":
            report = await self._wait(name, ("starting",), give_up)
        if report.peer.state == "starting":
            raise CompassError(
                Code.ABORTED,
                f"{name} has not started in {self._patience:g} s, as its container is still being"
                " made. It keeps its place and may yet start: use wait_peer, or despawn_peer",
            )
        await self._raise_if_ended(report.peer)
        return _outcome(report) | _notes([] if report.in_git else [_NO_REPOSITORY])

    async def _ask_to_spawn(self, call: peers.SpawnPeer) -> peers.PeerReport:
        """Send one spawn at a time, and pause after a refusal, since each writes to the store."""
        async with self._spawning:
            await trio.sleep_until(self._next_spawn)
            try:
                return await self._ask(call)
            except CompassError:
                self._next_spawn = trio.current_time() + _PAUSE_AFTER_REFUSAL
                raise

    async def message_peer(self, name: str, text: str) -> Json:
        if not text.strip():
            raise CompassError(Code.INVALID_ARGUMENT, "the text is empty")
        await self._ask(peers.MessagePeer(self._me, new_id(), name, text))
        return {"name": name, "state": "working"}

    async def wait_peer(self, name: str, timeout_seconds: float | None = None) -> Json:
        wanted = self._patience if timeout_seconds is None else timeout_seconds
        if wanted < 0:
            raise CompassError(Code.INVALID_ARGUMENT, "timeout_seconds must be 0 or more")
        seconds = min(wanted, self._patience)
        give_up = trio.current_time() + seconds
        report = await self._wait(name, ("starting", "working"), give_up)
        await self._raise_if_ended(report.peer)
        found = _outcome(report)
        if report.peer.state != "idle":
            limit = ", which is the longest wait" if wanted > seconds else ""
            return found | _notes([f"It is not idle after {seconds:g} s{limit}. Call this again."])
        found |= {"final_message": report.final_message, "patch": None}
        if not report.in_git:
            return found | _notes([_NO_REPOSITORY])
        patch, notes = await self._fetch_patch(report.peer)
        return found | patch | _notes(notes)

    async def list_peers(self) -> Json:
        found = await self._ask(peers.ListPeers(self._me))
        return {"peers": [_describe(each) for each in found.peers]}

    async def despawn_peer(self, name: str) -> Json:
        report = await self._wait(name, (), trio.current_time())
        await self._ask(peers.DespawnPeer(self._me, report.peer.session_id))
        return {"name": name, "state": "ended"}

    async def _raise_if_ended(self, peer: peers.PeerInfo) -> None:
        """First wait for its place to be free, as the agent may well spawn another at once."""
        if peer.state == "ended":
            await self._ask(peers.DespawnPeer(self._me, peer.session_id))
            raise CompassError(Code.FAILED_PRECONDITION, f"{peer.name} has ended: {peer.reason}")

    async def _wait(self, name: str, states: tuple[str, ...], give_up: float) -> peers.PeerReport:
        """Return a report once the peer is in none of these states, or else at `give_up`."""
        while True:
            milliseconds = math.ceil(1000 * min(max(give_up - trio.current_time(), 0), _POLL))
            report = await self._ask(peers.WaitPeer(self._me, name, states, milliseconds))
            if report.peer.state not in states or trio.current_time() >= give_up:
                return report

    async def _fetch_patch(self, peer: peers.PeerInfo) -> tuple[Json, list[str]]:
        """Copy the peer's patch into our container. Return the fields that give it, and notes."""
        path, problem = None, "it took too long. Call this again, or have the peer change less"
        # This ends just before the call's own deadline, so that the final message is not lost.
        with trio.move_on_at(trio.current_effective_deadline() - self._margin):
            try:
                first = await self._ask(peers.FetchPatch(self._me, peer.name))
                if first.size == 0:
                    return {}, [
                        *first.notes,
                        *self._note_replaced_patch(peer, None),
                        "It has no changes.",
                    ]
                path, data = await self._copy_patch(peer.name, first)
            except CompassError as error:
                problem = error.message
        if path is None:
            return {}, [f"Its changes could not be read: {problem}"]
        fields = {"patch": path}
        if self._runs_commands:
            how = f"To take its changes, run `git add -A && git apply --3way {shlex.quote(path)}`."
        elif len(data) <= MAX_SHOWN_BYTES:
            # Gemini and opencode cannot read the file, since it is outside the workspace.
            fields["diff"] = data.decode(errors="replace")
            how = "You may not run commands, so to take its changes, make the edits in `diff`."
        else:
            how = (
                "You may not run commands, so to take its changes, read the patch and make its"
                " edits. If you cannot read it, say that this task needs --allow-commands."
            )
        return fields, [*first.notes, *self._note_replaced_patch(peer, path), how]

    def _note_replaced_patch(self, peer: peers.PeerInfo, path: str | None) -> list[str]:
        """Record the peer's present patch, and return the note on the one that it replaces."""
        earlier, present = self._patches.get(peer.session_id, (None, None))
        if path != present:
            earlier = present
            self._patches[peer.session_id] = earlier, path
        if earlier is None:
            return []
        command = f", with `git add -A && git apply -R --3way {shlex.quote(earlier)}`"
        how = command if self._runs_commands else ""
        return [
            f"This replaces its earlier changes. If you have taken those, first undo them{how}."
        ]

    async def _copy_patch(self, name: str, chunk: peers.PatchChunk) -> tuple[str, bytes]:
        # An earlier patch stays, so that it can be reversed.
        file = f"{name.rpartition('/')[2]}-{chunk.sha256[:8]}.patch"
        whole, size = bytearray(), chunk.size
        while data := base64.b64decode(chunk.data):
            whole += data
            if len(whole) >= size:
                break
            chunk = await self._ask(peers.FetchPatch(self._me, name, len(whole)))
        digest = await trio.to_thread.run_sync(hashlib.sha256, whole)
        if digest.hexdigest() != chunk.sha256:
            raise CompassError(Code.ABORTED, "they changed meanwhile; call wait_peer again")
        await self._container.put(file, data := bytes(whole))
        return str(self._container.paths.files / file), data


_NO_REPOSITORY = (
    "The peer has no git clone to work in, so it does not have your changes, and only its final"
    " message comes back."
)


def _describe(peer: peers.PeerInfo) -> Json:
    fields: Json = codec.unstructure(evolve(peer, unread=False))  # That is for people.
    return fields


def _outcome(report: peers.PeerReport) -> Json:
    return _describe(report.peer) | ({"failure": report.failure} if report.failure else {})


def _notes(notes: list[str]) -> Json:
    return {"notes": notes} if notes else {}
