"""Everything that runs git: mirrors, the workspaces of containers, and landing work."""
