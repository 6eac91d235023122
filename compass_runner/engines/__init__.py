"""Engines make containers: a workspace, a home, and a way to start and end processes."""
