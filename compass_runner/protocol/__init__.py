"""What travels on the wire: messages, their codec, error codes and limits.

Nothing in this package does I/O, so both ends and their tests share it.
"""
