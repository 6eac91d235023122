"""Agents hold one conversation inside a container."""
