"""The rig's answers to a runner's calls: the simplest store that follows the protocol."""

from collections import defaultdict
from typing import Any

from ..protocol import bundle
from ..protocol.bundle import File
from ..protocol.errors import Code, CompassError

Json = dict[str, Any]
_PAGE = 100


class FakeServer:
    """Has one method for each kind of call, which takes its body and returns its result.

    It trusts the runner, so a wrong bind shows up as a gap in a transcript's numbers.
    """

    def __init__(self) -> None:
        #: The stored entries, by session id and then by number.
        self.entries: dict[str, dict[int, Json]] = defaultdict(dict)
        self.features = ["batch", "secrets", "config"]
        self.secrets: dict[str, str] = {}
        self.secrets_version = 0
        self.config: dict[str, File] = {}
        self.config_version = 0
        self._bases: dict[str, int] = defaultdict(int)
        self._keys: set[str] = set()
        self._known = False

    def enroll(self, body: Json) -> Json:
        known, self._known = self._known, True
        return {"reattached": known, "features": self.features}

    def bind_lifetime(self, body: Json) -> Json:
        self._bases[body["session_id"]] = max(self.entries[body["session_id"]], default=0)
        return {}

    def commit_transcript(self, body: Json) -> Json:
        stored = self.entries[body["session_id"]]
        for entry in body["entries"]:
            if entry["idempotency_key"] not in self._keys:
                seq = self._bases[body["session_id"]] + entry["entry_seq"]
                if seq in stored:
                    raise CompassError(Code.INVALID_ARGUMENT, f"entry {seq} is taken")
                self._keys.add(entry["idempotency_key"])
                stored[seq] = {**entry, "entry_seq": seq}
        return {}

    def fetch_transcript(self, body: Json) -> Json:
        stored = self.entries[body["session_id"]]
        after = body["after_seq"]
        if body.get("from_checkpoint"):
            after = max([after, *(seq - 1 for seq, entry in stored.items() if entry["checkpoint"])])
        rest = [stored[seq] for seq in sorted(stored) if seq > after]
        return {"entries": rest[:_PAGE], "more": len(rest) > _PAGE}

    def fetch_secrets(self, body: Json) -> Json:
        return {"version": self.secrets_version, "secrets": self.secrets}

    def fetch_config(self, body: Json) -> Json:
        if body["have_version"] == self.config_version:
            return {"version": self.config_version}
        return {"version": self.config_version, "archive": bundle.pack(self.config)}
