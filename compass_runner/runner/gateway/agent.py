"""Wraps an agent, so that it has a gateway for as long as it is launched."""

import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial

from attrs import frozen

from ..._nursery import open_service_nursery
from ...agents.command import WithEnv
from ...agents.interface import (
    GATEWAY_TOKEN_VARIABLE,
    GATEWAY_URL_VARIABLE,
    Agent,
    AgentContext,
    Conversation,
)
from ...engines.interface import OpensPorts
from ...protocol.errors import Code, CompassError
from ...protocol.peers import PEER_TOOLS, QUESTION_TOOLS
from ..uplink import Uplink
from . import http, mcp
from .peer_tools import PeerTools
from .questions import Questions
from .turns import TurnTracker


@frozen
class GatewayAgent:
    """Launches `agent` with a gateway that has these `groups` of tools."""

    agent: Agent
    groups: Collection[str]
    session_id: str
    uplink: Uplink
    # Each call of a tool ends within this many seconds.
    deadline: float

    @asynccontextmanager
    async def launch(self, context: AgentContext) -> AsyncIterator[Conversation]:
        if not isinstance(container := context.container, OpensPorts):
            raise CompassError(
                Code.FAILED_PRECONDITION,
                "this runner's engine cannot open a port in a container, which --max-peers and"
                " --allow-questions need; give its containers a `listen` method",
            )
        turns, tools = TurnTracker(context.recorder), []
        if PEER_TOOLS in self.groups:
            runs_commands = getattr(self.agent, "runs_commands", True)
            peers = PeerTools(self.session_id, context, self.uplink, self.deadline, runs_commands)
            tools += peers.tools()
        if QUESTION_TOOLS in self.groups:
            tools += Questions(turns).tools()
        token = secrets.token_urlsafe(32)
        context.recorder.hide([token])
        answer = partial(mcp.answer, tools, self.deadline, turns)
        async with (
            await container.listen() as listener,
            open_service_nursery(shield=False) as nursery,
        ):
            nursery.start_soon(http.serve, listener, token, answer)
            url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}{http.PATH}"
            env = {GATEWAY_URL_VARIABLE: url, GATEWAY_TOKEN_VARIABLE: token}
            async with self.agent.launch(WithEnv(context, env, None)) as turns.conversation:
                yield turns
