"""Colours the code in a page of a diff. The result is text with class names, and never HTML."""

import time
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from attrs import Factory, define
from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

from ...protocol.diffs import DiffLine, LineKind

# A lexer's regular expressions hold the interpreter's lock, so only well-worn ones get an agent's
# text, and only so much of it. Past these limits, code is shown plain.
_LANGUAGES = {
    suffix: name
    for name, suffixes in {
        "bash": ".sh .bash",
        "cpp": ".c .h .cc .cpp .hpp",
        "css": ".css",
        "go": ".go",
        "html": ".html",
        "java": ".java",
        "javascript": ".js .mjs .cjs .jsx",
        "json": ".json",
        "python": ".py .pyi",
        "ruby": ".rb",
        "rust": ".rs",
        "sql": ".sql",
        "toml": ".toml",
        "typescript": ".ts .tsx",
        "yaml": ".yml .yaml",
    }.items()
    for suffix in suffixes.split()
}
_SECONDS = 0.3
_LONGEST_LINE = 300
_CLASSES: dict[Any, str] = {
    token.Comment: "comment",
    token.Keyword: "keyword",
    token.Operator.Word: "keyword",
    token.String: "string",
    token.Number: "number",
    token.Name.Function: "name",
    token.Name.Class: "name",
    token.Name.Tag: "name",
    token.Name.Decorator: "name",
}
_CODE = (LineKind.CONTEXT, LineKind.ADDED, LineKind.REMOVED)


@define
class Line:
    source: DiffLine
    # Each is a class name, which may be empty, and a piece of the text.
    spans: list[tuple[str, str]]


@define
class File:
    path: str
    lines: list[Line] = Factory(list)


def by_file(lines: Sequence[DiffLine]) -> list[File]:
    """Group and colour the lines. This blocks."""
    files: list[File] = []
    for line in lines:
        if line.kind == LineKind.FILE or not files:
            files.append(File(line.text))
        else:
            files[-1].lines.append(Line(line, [("", line.text)]))
    deadline = time.monotonic() + _SECONDS
    for file in files:
        if language := _LANGUAGES.get(PurePosixPath(file.path).suffix):
            for is_code, run in groupby(file.lines, lambda line: line.source.kind in _CODE):
                hunk = [line for line in run if is_code and len(line.source.text) <= _LONGEST_LINE]
                # The old and the new text are lexed apart, as a string may be open in only one.
                for other in (LineKind.ADDED, LineKind.REMOVED):
                    _colour([x for x in hunk if x.source.kind != other], _lexer(language), deadline)
    return files


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language)


def _colour(lines: Sequence[Line], lexer: Lexer, deadline: float) -> None:
    remaining, spans = iter(lines), []
    text = "".join(f"{line.source.text}\n" for line in lines)
    for _, kind, value in lexer.get_tokens_unprocessed(text):
        name = next((name for parent, name in _CLASSES.items() if kind in parent), "")
        *ended, rest = value.split("\n")
        for piece in ended:
            line = next(remaining, None)
            spans.append((name, piece))
            # Whatever a lexer does, the text that is shown stays the text of the diff.
            if line is not None and "".join(piece for _, piece in spans) == line.source.text:
                line.spans = [
                    (n, "".join(p for _, p in run)) for n, run in groupby(spans, lambda s: s[0])
                ]
            spans = []
        spans.append((name, rest))
        if time.monotonic() > deadline:
            return
