"""A session's gateway: an MCP server on its container's loopback, with tools for its agent.

It is imported only for a session that asks for one, and lasts for one lifetime. Each request is a
task in a nursery of that lifetime, so none outlives the agent that made it. A call is also
cancelled when its client disconnects:

    Lifetime.run
    └── GatewayAgent.launch
        ├── the agent
        └── http.serve
            └── one task for each request: `mcp.answer`, and in it a tool

`bounded-relay`: `mcp.answer` gives each tool a deadline, and turns each failure into a result that
the model reads. Below it, nothing has a timer for the link: a call simply waits for the next one.
"""
