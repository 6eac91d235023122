"""One websocket, the same at both ends: dial, listen, keepalive, one writer, calls."""
