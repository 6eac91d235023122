"""Engines make containers: a workspace, a home, and a way to start and end processes.

`interface` defines what a runner needs from one. `process` and `podman` are the two built-in
engines. Both keep a container's files in a `folder`, and find its processes by their `tags`.
"""
