"""What a session's gateway asks of the server about its peers. All need the `gateway` feature.

Each call names the session that makes it. Any of them may be sent again, on another link or to
another server, and then has no second effect.
"""

import re
from typing import Annotated

from attrs import field, frozen

from .fields import Count, Done, Id, Name, PromptText, Range, Request, Text
from .workspaces import Commit

# These are the groups of tools that `start` and `begin` can ask a gateway to have.
PEER_TOOLS, QUESTION_TOOLS = "peers", "questions"
# A `turn_end` has the question that its agent asked under this name.
QUESTION_FIELD = "question_for_person"
# The name of each peer's container begins with this.
PEER_CONTAINER = "peer-"
MAX_PEERS, MAX_PEER_DEPTH = 64, 4

MaxPeers = Annotated[int, Range(0, MAX_PEERS)]
PeerDepth = Annotated[int, Range(1, MAX_PEER_DEPTH)]
PeerPath = Annotated[
    str,
    Text("a peer's name, or `a/b` for a peer of a peer", re.compile(r"[A-Za-z0-9_./-]{1,255}")),
]


@frozen(kw_only=True)
class PeerInfo:
    """An agent that another has spawned. `state` is `starting`, `working`, `idle` or `ended`."""

    # A peer of the peer `a` has a name such as `a/b`.
    name: str
    state: str
    agent: str
    session_id: str
    runner_id: str
    # This is what its agent has reported, if anything.
    cost: float | None = None
    currency: str | None = None
    # These are the things that it asked to do and was refused, such as reaching a host.
    denied: tuple[str, ...] = ()
    # This is true from the start of a turn until an ancestor has read its result or despawned it.
    unread: bool = False
    # This says why it has ended.
    reason: str | None = None


@frozen(kw_only=True)
class PeerReport:
    peer: PeerInfo
    # This is true if its workspace is a clone, from which a patch can be made.
    in_git: bool
    # Once it is idle, these are what it said last, and why its last turn failed if it did.
    final_message: str | None = None
    failure: str | None = None


@frozen
class PeerList:
    peers: tuple[PeerInfo, ...]


@frozen
class PatchChunk:
    # This is in base64. It is empty at the end of the patch.
    data: str = field(repr=False)
    # These two describe the whole patch.
    size: Count
    sha256: Id
    # These sentences name what the patch does not hold. Only the first chunk has them.
    notes: tuple[str, ...] = ()


@frozen
class ReadPatch(Request[PatchChunk]):
    """Read a part of a patch with a clone's changes. An `offset` of 0 makes the patch anew."""

    kind = "read_patch"
    container_name: Name
    offset: Count = 0


@frozen
class SpawnPeer(Request[PeerReport]):
    """Have a peer placed and started. It is answered before the peer's container is made."""

    kind = "spawn_peer"
    session_id: Name
    # Calls with the same key spawn one peer.
    key: Name
    name: Name
    prompt: PromptText = field(repr=False)
    # By default, it is the caller's own agent.
    agent: Name | None = None
    # If the caller has a clone, it began here. A patch from any other commit could lose a change.
    commit: Commit | None = None


@frozen
class MessagePeer(Request[Done]):
    """Queue a turn for a peer, and first resume it if it is idle."""

    kind = "message_peer"
    session_id: Name
    # Calls with the same key make one turn.
    key: Name
    name: PeerPath
    text: PromptText = field(repr=False)


@frozen
class WaitPeer(Request[PeerReport]):
    """Report on a peer once its state is none of `states`, or else after `milliseconds`."""

    kind = "wait_peer"
    session_id: Name
    name: PeerPath
    states: tuple[Name, ...]
    milliseconds: Annotated[int, Range(0, 20_000)]


@frozen
class ListPeers(Request[PeerList]):
    """List the caller's live peers, and theirs."""

    kind = "list_peers"
    session_id: Name


@frozen
class DespawnPeer(Request[Done]):
    """End a peer and its descendants. It is answered once they are removed."""

    kind = "despawn_peer"
    session_id: Name
    # This is the `session_id` of the peer, since its name may be another's by now.
    peer_id: Name


@frozen
class FetchPatch(Request[PatchChunk]):
    """Have the server pass a `read_patch` on to a peer's runner."""

    kind = "fetch_patch"
    session_id: Name
    name: PeerPath
    offset: Count = 0


PeerCall = SpawnPeer | MessagePeer | WaitPeer | ListPeers | DespawnPeer | FetchPatch
