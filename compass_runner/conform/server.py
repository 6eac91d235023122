"""The server that the runner under test dials. It answers calls and notes all that it sees."""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import trio

from ..link.errors import LinkError
from ..link.listen import HttpRequest, Upgrade
from ..link.transport import Transport
from . import shapes
from .shapes import Json, clip, mismatch, parse
from .transcript import Transcript

_FRAME_CHARACTERS = 400
_FRAMES_KEPT = 200
_FAULTS_KEPT = 10


class CommitFault(Enum):
    """A fault that a rule can inject into a commit."""

    UNAVAILABLE = auto()
    INTERNAL = auto()
    LOST_COMMIT = auto()
    LOST_ACK = auto()


class ProbeServer:
    """Serves the runner's links, and holds what the rules inspect and the faults they inject."""

    def __init__(self, faults: dict[str, str]) -> None:
        # This maps each problem in a frame that no rule was waiting for to an example of it.
        self.faults = faults
        self.frames: deque[str] = deque(maxlen=_FRAMES_KEPT)
        self.request: HttpRequest | None = None
        self.links = 0
        # These are the newest enroll frame, and the number of the link that it came on.
        self.enroll: Json = {}
        self.enrolled = 0
        # This has a key for the id of each command that a rule has sent.
        self.answers: dict[str, Json | None] = {}
        self.transcripts: defaultdict[str, Transcript] = defaultdict(Transcript)
        # For each session, these hold the faults for its next commits, the acknowledgements that
        # are held back, and whether to refuse its binds.
        self.commit_faults: dict[str, list[CommitFault]] = {}
        self.withheld: dict[str, list[Json]] = {}
        self.unbindable: set[str] = set()
        self._link: Transport | None = None
        self._sending = trio.Lock()
        self._changed = trio.Event()

    async def until(self, ready: Callable[[], object]) -> None:
        """Wait until `ready()` is true. It is asked again after each message and each new link."""
        while not ready():
            await self._changed.wait()

    async def route(self, request: HttpRequest) -> Upgrade:
        """Accept any path and token, so that a wrong one breaks only a single rule."""
        self.request = request
        return Upgrade(self._serve)

    async def send(self, message: object) -> None:
        """Send a string as it is, and anything else as JSON. With no link, it is lost."""
        text = message if isinstance(message, str) else json.dumps(message)
        async with self._sending:
            if self._link is not None:
                self._note(f"< {text}")
                with suppress(LinkError, trio.EndOfChannel):
                    await self._link.send([text])

    async def cut(self) -> None:
        """Close the current link, if there is one, with code 1011."""
        async with self._sending:
            link, self._link = self._link, None
        if link is not None:
            self._note("- the server drops the link")
            await link.close(1011, "dropped on purpose")

    def _note(self, line: str) -> None:
        self.frames.append(clip(line, _FRAME_CHARACTERS))

    def _fault(self, problem: str, frame: object) -> None:
        if len(self.faults) < _FAULTS_KEPT:
            self.faults.setdefault(problem, f"> {clip(json.dumps(frame), _FRAME_CHARACTERS)}")

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def _serve(self, link: Transport) -> None:
        self._link = link
        self.links += 1
        self._wake()
        with suppress(LinkError, trio.EndOfChannel):
            while True:
                message = await link.receive()
                if self._link is not link:
                    return
                await self._take_message(message)
                self._wake()
        if self._link is link:
            self._link = None
            self._note("- the runner ends the link")

    async def _take_message(self, message: str | bytes) -> None:
        self._note(f"> {message!s}")
        parsed = parse(message)
        if isinstance(parsed, list):
            self._fault("an array was sent, though `batch` was not agreed", parsed)
        for frame in parsed if isinstance(parsed, list) else [parsed]:
            if not isinstance(frame, dict):
                self._fault("a message must be text that holds a JSON object", str(message))
            elif "request_id" in frame:
                self._take_result(frame)
            elif problem := mismatch(frame.get("call_id"), shapes.ID, "call_id"):
                self._fault(problem, frame)
            elif "enroll" in frame:
                reply = {"reattached": self.enrolled > 0, "features": []}
                await self.send({"call_id": frame["call_id"], "enroll": reply})
                self.enroll, self.enrolled = frame, self.links
            elif reply := await self._answer(frame):
                await self.send({"call_id": frame["call_id"], **reply})

    def _take_result(self, frame: Json) -> None:
        request = frame["request_id"]
        if not isinstance(request, str) or request not in self.answers:
            self._fault("a result must repeat the id of a command", frame)
            return
        if "error" in frame and (problem := mismatch(frame["error"], shapes.ERROR, "error")):
            self._fault(problem, frame)
        self.answers[request] = frame

    async def _answer(self, call: Json) -> Json:
        """Return the reply without its id, or an empty dict if none is to be sent now."""
        if self.enrolled != self.links:
            self._fault("the first call on a link must be enroll", call)
        kinds = [kind for kind in shapes.CALLS if kind in call]
        if len(kinds) != 1:
            self._fault("a call must have exactly one of the kinds that need no feature", call)
            return _error("UNIMPLEMENTED", "no such call was agreed")
        kind, body = kinds[0], call[kinds[0]]
        problem = mismatch(body, shapes.CALLS[kind], kind)
        if problem is None and kind == "commit_transcript":
            problems = (shapes.entry_mismatch(entry["entry_json"]) for entry in body["entries"])
            problem = next(filter(None, problems), None)
        if problem is not None:
            self._fault(problem, call)
            return _error("INVALID_ARGUMENT", problem)

        session = body["session_id"]
        if kind == "commit_transcript":
            return await self._commit(call["call_id"], session, body["entries"])
        if kind == "fetch_transcript":
            return {kind: self.transcripts[session].fetch(body["after_seq"])}
        if session in self.unbindable:
            return _error("PERMISSION_DENIED", "refused on purpose")
        self.transcripts[session].bind()
        return {kind: {}}

    async def _commit(self, call_id: str, session: str, entries: list[Json]) -> Json:
        fault = self.commit_faults[session].pop(0) if self.commit_faults.get(session) else None
        if fault in (CommitFault.UNAVAILABLE, CommitFault.INTERNAL):
            return _error(fault.name, "failed on purpose")
        if fault is not CommitFault.LOST_COMMIT:
            self.transcripts[session].commit(entries)
        if fault is not None:
            await self.cut()
        elif session in self.withheld:
            self.withheld[session].append({"call_id": call_id, "commit_transcript": {}})
        else:
            return {"commit_transcript": {}}
        return {}


def _error(code: str, message: str) -> Json:
    return {"error": {"code": code, "message": message}}
