"""A server and two runners on real sockets, processes and git, and the official MCP client."""

import json
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import httpx2
import mcp
import trio
from mcp.client.streamable_http import streamable_http_client

from compass_runner import open_client, open_runner
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.protocol.plans import PlanOptions
from compass_runner.store.tokens import Identity

from ..cli.repos import make_repository
from ..plans.stack import clone_of
from .puppet import Puppet


class Site:
    def __init__(self, folder):
        self.folder, self.puppet, self.runners = folder, Puppet(), {}
        self.repo = make_repository(folder / "repo")

    async def submit(self, markdown="- Lead\n", continued=False, **options):
        options = {"agent": "puppet", "workspace": clone_of(self.repo), **options}
        info = await self.client.submit_plan(
            "p.md",
            markdown=markdown,
            options=PlanOptions(**options),
            origin="p",
            continued=continued,
        )
        self.plan, self._before = info.plan_id, info.first_event - 1

    async def event(self, kind):
        with trio.fail_after(30):
            async with aclosing(
                self.client.plan_events(self.plan, after=self._before, follow=True)
            ) as events:
                async for event in events:
                    if event.kind == kind:
                        return event
        raise AssertionError(f"the plan ended with no {kind}")

    async def finish(self):
        """The plan's only step, once the plan has ended and left no container."""
        await self.event("plan.ended")
        assert [each.statistics().containers for each in self.runners.values()] == [0, 0]
        [step] = await self.client.plan_steps(self.plan)
        return step


@asynccontextmanager
async def open_site(folder, db=None):
    """Steps go to the runner `one`, which then has no room, so that their peers go to `two`."""
    site = Site(folder)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        hosted = await enter(host_server(ServerOptions(state_dir=folder / "state", db=db)))
        site.client = await enter(open_client(hosted.url, hosted.endpoints.invite(Identity())))
        for name, places in (("one", 1), ("two", 3)):
            site.runners[name] = await enter(
                open_runner(
                    hosted.url,
                    hosted.endpoints.invite(Identity(runner_id=name)),
                    state_dir=folder / name,
                    agents={"puppet": site.puppet} | ({"lead": site.puppet} if places == 1 else {}),
                    runner_id=name,
                    max_sessions=places,
                    stop_grace=1,
                )
            )
        yield site


class Tools:
    def __init__(self, client):
        self.client = client

    async def ok(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text


@asynccontextmanager
async def official_client(turn):
    headers = {"Authorization": f"Bearer {turn.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=70, verify=False) as http,
        mcp.Client(streamable_http_client(turn.url, http_client=http)) as client,
    ):
        yield Tools(client)
