"""What travels on the wire: messages, their codec, error codes and limits. No I/O."""
