"""Asks markdown-it where the blocks of a Markdown text begin and end."""

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block
from markdown_it.token import Token


def find_blocks(text: str, max_nesting: int) -> list[Token]:
    parser = MarkdownIt("commonmark", {"maxNesting": max_nesting}).disable(["inline", "reference"])
    parser.block.ruler.at("html_block", _comment, {"alt": ["paragraph", "blockquote"]})
    return parser.parse(text)


def _comment(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Treat only comments as HTML, since a tag such as <details> would hide the list under it."""
    begins = state.bMarks[start] + state.tShift[start]
    return state.src.startswith("<!--", begins) and html_block(state, start, end, silent)
