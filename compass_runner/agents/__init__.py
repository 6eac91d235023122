"""An agent holds one conversation inside a container. `interface` says how to write one."""
