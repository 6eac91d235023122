"""One module for each command or group of commands. Each parses, calls the client and prints."""
