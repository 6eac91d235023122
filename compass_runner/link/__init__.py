"""Websockets for both ends: dialling, listening, keepalive, and requests with replies.

A `Transport` carries whole messages. `dial` and `serve_http` make one from a websocket, and
`memory_pair` makes one for tests. A `Link` speaks our protocol over it.
"""
