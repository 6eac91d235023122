"""Makes text fit to be sent or stored as UTF-8."""


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with "?". JSON and file names allow them, and UTF-8 does not."""
    return text if text.isascii() else text.encode(errors="replace").decode()
