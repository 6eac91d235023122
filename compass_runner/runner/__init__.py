"""The runner, which dials a server, owns containers, and alone knows which sessions are live.

`runner` assembles the parts. A command goes from `handler` to `host`, which uses `provisioner` to
build a container and `launcher` to begin a `lifetime`. What an agent says goes through `spool`.
"""
