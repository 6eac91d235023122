"""The server's durable state, on SQLite or PostgreSQL.

Queries are plain blocking functions that take a connection. `Store.read` and `Store.write` run
them off the event loop; a write is one transaction.
"""
