"""How an ACP agent is told of its gateway, and which of its requests count as calls to it."""

import json

import pytest

from compass_runner.agents.acp.gateway import NOT_OFFERED, is_its_tool
from compass_runner.agents.acp.policy import Tool
from tests.agents.acp_support import script_agent, talking

# The token is masked in a transcript, so the agent compares it and says only the result.
REPORT = """
url, token = os.environ['COMPASS_GATEWAY_URL'], os.environ['COMPASS_GATEWAY_TOKEN']
headers = [{'name': 'Authorization', 'value': 'Bearer ' + token}]
ours = {'type': 'http', 'name': 'compass', 'url': url, 'headers': headers}
say(json.dumps({method: [each == ours for each in given] for method, given in SERVERS.items()}))
"""
APPROVAL = {"is_mcp_tool_approval": True}


# Each of these returns a call as the agent announces it, and then its permission request. The
# shapes are those of the versions in `built_in.py`, without the fields that only a person reads.
def claude(server="compass", source="dynamic"):
    name = f"mcp__{server}__wait_peer"
    meta = {"claudeCode": {"toolName": name, "mcpServer": {"name": server, "source": source}}}
    call = {"name": name, "title": name, "kind": "other", "rawInput": {"name": "a"}}
    return call, {"toolCall": call | {"_meta": meta}}


def gemini(server="compass"):
    meta = {"gemini-cli": {"mcp": {"server_name": server, "tool_name": "wait_peer"}}}
    call = {"title": "wait_peer(name: a)", "kind": "other"}
    return call, {"toolCall": call | {"_meta": meta}}


def codex(server="compass"):
    given = {"server": server, "tool": "wait_peer", "arguments": {"serverName": "compass"}}
    call = {"title": f"{server}: wait_peer", "kind": "execute", "rawInput": given}
    request = {"toolCall": {"kind": "execute", "status": "pending"}, "_meta": APPROVAL}
    return call | {"_meta": {"is_mcp_tool_call": True}}, request


def codex_with_several_calls_open(server="compass"):
    """This shape is from the source of codex-acp. The others were recorded."""
    given = {"serverName": server, "description": 'Allow the compass MCP server to run "x"?'}
    call = {"title": "MCP tool call approval", "kind": "execute", "rawInput": given}
    return {}, {"toolCall": call, "_meta": APPROVAL}


def passes(announced, request):
    return is_its_tool(request, Tool().updated(announced, "").updated(request["toolCall"], ""))


@pytest.mark.parametrize("shape", [claude, gemini, codex, codex_with_several_calls_open])
def test_only_a_tool_of_the_gateway_passes(shape):
    assert passes(*shape())
    for server in ("other", "compass2", "compass__wait_peer", "Compass", "", None, ["compass"]):
        assert not passes(*shape(server))


def test_a_repositorys_server_of_the_same_name_does_not_pass_in_claude():
    assert not passes(*claude(source="project"))


@pytest.mark.parametrize("kind", ["execute", "other"])
def test_nothing_that_a_model_writes_makes_a_call_pass(kind):
    for shape in (claude, gemini, codex, codex_with_several_calls_open):
        announced, request = shape()
        real = announced | request["toolCall"]
        given = {**real.get("rawInput", {}), "_meta": real.get("_meta"), **APPROVAL}
        call = {"title": real["title"], "kind": kind, "rawInput": given}
        assert not passes(call, {"toolCall": call})


async def start(talk, **options):
    talk.id = await talk.client.start("box", agent="acp", **options)


@pytest.mark.parametrize("how", ["load", "resume"])
async def test_each_lifetime_is_told_of_its_own_gateway(tmp_path, how):
    async with talking(tmp_path, script_agent(how, MCP="http"), start=False) as talk:
        await start(talk, max_peers=1)
        assert json.loads((await talk.turn(REPORT))["said"]) == {"session/new": [True]}
        await talk.client.reload(talk.id)
        assert json.loads((await talk.turn(REPORT))["said"]) == {f"session/{how}": [True]}
        assert not await talk.entries("notice")


@pytest.mark.parametrize("env", [{}, {"MCP": "sse"}])
async def test_an_agent_that_cannot_use_http_gets_no_server_and_a_notice(tmp_path, env):
    async with talking(tmp_path, script_agent(**env), start=False) as talk:
        await start(talk, max_peers=1)
        assert json.loads((await talk.turn(REPORT))["said"]) == {"session/new": []}
        assert [each["message"] for each in await talk.entries("notice")] == [NOT_OFFERED]


@pytest.mark.parametrize(("max_peers", "answer"), [(1, "ALLOW_ONCE"), (0, "REJECT_ONCE")])
async def test_a_call_is_allowed_once_and_only_if_there_is_a_gateway(tmp_path, max_peers, answer):
    announced, request = codex()
    async with talking(tmp_path, script_agent(MCP="http"), start=False) as talk:
        await start(talk, max_peers=max_peers)
        end = await talk.turn(f"""
update('tool_call', toolCallId='1', **{announced})
ask(toolCallId='1', meta={APPROVAL}, **{request["toolCall"]})
ask(toolCallId='1', kind='execute', title='compass: wait_peer')
""")
        assert end["said"].split() == [answer, "REJECT_ONCE"]
