"""Wraps an agent, so that it has a gateway for as long as it is launched."""

import secrets
from collections.abc import AsyncIterator, Mapping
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
from ..sessions import Session
from ..uplink import Uplink
from . import http, mcp
from .peer_tools import PeerTools
from .questions import Questions
from .turns import TurnTracker


@frozen
class GatewayAgent:
    """Launches the session's agent, with the groups of tools that the session has asked for."""

    session: Session
    agents: Mapping[str, Agent]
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
        if PEER_TOOLS in self.session.gateway:
            tools += PeerTools(self.session, self._confined(), self.uplink, self.deadline).tools()
        if QUESTION_TOOLS in self.session.gateway:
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
            agent = self.agents[self.session.agent]
            async with agent.launch(WithEnv(context, env, None)) as turns.conversation:
                yield turns

    def _confined(self) -> list[str]:
        """Return the runner's agents that may not run commands."""
        return [
            name for name, each in self.agents.items() if not getattr(each, "runs_commands", True)
        ]
