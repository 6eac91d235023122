"""The server's durable state, on SQLite or PostgreSQL: its schema, migrations and queries.

Queries are plain blocking functions that take a connection. `Store.read` and `Store.write` run them
off the event loop, and a write is stored either whole or not at all.
"""
