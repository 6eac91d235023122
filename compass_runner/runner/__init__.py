"""The runner: it dials a server, owns containers, and is the truth on what is live."""
