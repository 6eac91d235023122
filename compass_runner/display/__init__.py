"""Puts steps, events and entries into words, for the command line and the web page. No I/O."""
