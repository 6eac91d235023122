"""The web page, rendered on the server.

A `view` is a URL, a template and a function that loads its data. `plans`, `steps` and `fleet`
define them, and `routing` serves them. The browser's script asks the same URL for server-sent
events, and `live` sends the template's `live` block again whenever it has changed. `graph`,
`timeline`, `conversation` and `highlight` work out what to draw, with no I/O.
"""

from .routing import error_page, routes

__all__ = ["error_page", "routes"]
