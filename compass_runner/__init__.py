"""Run coding agents and commands in containers, concurrently, losing nothing."""
