"""Tells an ACP agent of its session's gateway, and recognizes the calls that it makes to it.

ACP has no field that says which MCP server a tool belongs to. A title does not show it, because
the model writes the title of a command, and of a question in Claude. So a call is recognized by
what each agent puts in `_meta`, which no model can write. opencode is set not to ask at all.
"""

from collections.abc import Mapping

from ..interface import GATEWAY_NAME, GATEWAY_TOKEN_VARIABLE, GATEWAY_URL_VARIABLE
from .policy import Tool
from .shapes import Json, as_object

NOT_OFFERED = (
    "the agent cannot use an MCP server over HTTP, so it has no tools for peers or questions;"
    f" only its commands can reach them, at ${GATEWAY_URL_VARIABLE}"
)


def as_mcp_server(env: Mapping[str, str]) -> Json | None:
    """Return the gateway as an item of `mcpServers`, or None if the session has none."""
    if not ((url := env.get(GATEWAY_URL_VARIABLE)) and (token := env.get(GATEWAY_TOKEN_VARIABLE))):
        return None
    headers = [{"name": "Authorization", "value": f"Bearer {token}"}]
    return {"type": "http", "name": GATEWAY_NAME, "url": url, "headers": headers}


def is_its_tool(request: Json, tool: Tool) -> bool:
    """Return whether a permission request is for a tool of the gateway, which the user allowed.

    `tool` is all that is known of the request's tool call.
    """
    call = as_object(request.get("toolCall"))
    if as_object(request.get("_meta")).get("is_mcp_tool_approval") is True:
        # Codex refers to a call that it has announced. If several calls to one server are open,
        # it cannot tell which it asks about, and names the server instead.
        server = tool.mcp_server or as_object(call.get("rawInput")).get("serverName")
        return server == GATEWAY_NAME
    match call.get("_meta"):
        # Claude calls a server dynamic if it came in `mcpServers`, and not from a repository.
        case {"claudeCode": {"mcpServer": {"name": name, "source": "dynamic"}}}:
            return bool(name == GATEWAY_NAME)
        case {"gemini-cli": {"mcp": {"server_name": name}}}:
            return bool(name == GATEWAY_NAME)
    return False
