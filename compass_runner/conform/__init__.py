"""A black-box check of any runner against the protocol.

It speaks plain JSON, so that a mistake in our own message classes cannot hide on both ends.
"""
