"""Turns a Markdown file, or a list of prompts, into a `Plan`. It loads no database library.

`markdown` finds the list items and their order. `fields` reads each item as a step, with `labels`
and `scripts`. `graph` works out what each step waits for, and `reading` calls them in turn.
"""

from .graph import waits_for
from .reading import assign_agents, decode, from_prompts, parse

__all__ = ["assign_agents", "decode", "from_prompts", "parse", "waits_for"]
