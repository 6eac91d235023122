"""The server: what clients can ask, and how that reaches runners.

`server` assembles the parts. `api` is what clients can ask, with no transport; `links`,
`client_handler` and `endpoints` put it on a websocket. `ordering` and `shared_calls` make requests
run in order and once. `router` and `relay` take commands to runners, `runner_handler` answers
their calls, and `liveness` gives up on silent ones. `policy` holds the decisions as pure functions,
and `transactions` applies them to the store.
"""
