"""Tells an ACP agent of its session's gateway, and recognizes the calls that it makes to it."""

import re
from collections.abc import Mapping

from ..interface import GATEWAY_NAME, GATEWAY_TOKEN_VARIABLE, GATEWAY_URL_VARIABLE
from .policy import Tool
from .shapes import Json

NOT_OFFERED = (
    "the agent cannot use an MCP server over HTTP, so it has no tools for peers or questions;"
    f" only its commands can reach them, at ${GATEWAY_URL_VARIABLE}"
)
_TOOL = "(?:(?:spawn|message|wait|despawn)_peer|list_peers|ask_person)"
_TITLE = re.compile(rf"mcp__{GATEWAY_NAME}__{_TOOL}")


def as_mcp_server(env: Mapping[str, str]) -> Json | None:
    """Return the gateway as an item of `mcpServers`, or None if the session has none."""
    if not ((url := env.get(GATEWAY_URL_VARIABLE)) and (token := env.get(GATEWAY_TOKEN_VARIABLE))):
        return None
    headers = [{"name": "Authorization", "value": f"Bearer {token}"}]
    return {"type": "http", "name": GATEWAY_NAME, "url": url, "headers": headers}


def is_its_tool(tool: Tool) -> bool:
    """Return whether this is a call to the gateway, which the user has allowed already."""
    return tool.kind == "other" and bool(_TITLE.fullmatch(tool.title))
