"""The HTTP API and the web page: two thin adapters on the server's API, on the server's own port.

`app` finds out who is asking, and `connection` has Hypercorn serve that one request. `calls` is
what each handler gets, and `streams` sends server-sent events. `api` is JSON under `/v1`, for
scripts with a token. `pages` is HTML under `/ui`, for browsers with a cookie.

Nothing imports this package until the first such request comes.
"""
