"""Tells from a heading or label whether the text under it is work, or only context.

The whole title must be a known phrase, so "Context menu" and "Risk engine" stay work. Only English
titles are known.
"""

import re

_LONGEST = 100
_QUALIFIER = (
    r"(?:key|main|critical|relevant|related|affected|important|additional|other|further|known|open"
    r"|potential|technical|design|architectur(?:e|al)|implementation|development|project|high level"
    r"|current|existing|new|modified|changed|manual|automated|expected|non functional|functional"
    r"|executive|security|performance|migration|research|proposed|target|the)"
)
_TOPIC = (
    r"(?:context|background|overview|summary|introduction|motivation|rationale|purpose|why"
    r"|problems?(?: statement| scope)?|root causes?|analysis|findings|discoveries|learnings"
    r"|(?:current|desired end|end) (?:state|status|behaviou?r)(?: analysis)?|status|legend"
    r"|(?:non )?goals?|objectives?|(?:(?:out of|not in|in) )?scope|won t (?:do|fix|have)|wontfix"
    r"|(?:what we re |what we are )?not doing|deferred|future(?: \w+)?|follow ups?"
    r"|files?(?: (?:to (?:be )?)?(?:modif|chang|creat|touch|edit|updat|delet|remov|add|read|affect"
    r"|involv|referenc|structur|summar)\w*)?|risks?(?: assessment)?|mitigations?|concerns|caveats"
    r"|decisions?(?: made| log)?|trade ?offs|alternatives(?: considered)?|considerations"
    r"|assumptions|constraints|conventions|principles|guidelines|architecture|tech stack"
    r"|questions|unknowns|edge cases|benefits|impact|outcomes?|references?|resources|links|see also"
    r"|notes?|glossary|appendix|table of contents|dependencies|execution order"
    r"|(?:acceptance|success|exit|completion) (?:criteria|metrics)|definition of done"
    r"|verification(?: plan| steps| checklist| commands)?|validation (?:commands|checklist)"
    r"|test(?:ing)? strategy|rollback(?: plan| strategy)?|post completion|estimated? \w+|timeline)"
)
# It is slow to compile, so `re` does that only when a plan first has a heading.
_CONTEXT = rf"(?:{_QUALIFIER} ){{0,2}}{_TOPIC}"
_EXCLUDED = re.compile(
    r"\b(?:(?:out of|not in) scope|won t|wontfix|not doing|non goals?|deferred|future)\b"
)
_PUT_OFF = re.compile(
    r"[(\[](?:future(?: work)?|later|deferred|postponed|on hold|optional|skip(?:ped)?|cancell?ed"
    r"|out of scope|won.?t (?:do|fix))[)\]]",
    re.IGNORECASE,
)
_WORK = re.compile(r"(?:implementation |proposed |next )?(?:steps|tasks|plan|changes|to ?do)")
_ACTION = re.compile(
    r"(?:(?:\w+ )?set ?up|prep(?:are|aration)?|pre ?(?:requisites?|work|flight)|first|bootstrap"
    r"|before (?:you|we|starting)|install|create|add|remove|delete|rename|move|update|upgrade|write"
    r"|implement|configure|migrate|back ?up|clean ?up)\b"
)
_FINISHED = re.compile(r"(?:recently |already )?(?:completed?|done|finished)(?: \w+)?")
_LABEL = re.compile(r"\*\*[^*]+\*\*:?|__[^_]+__:?|[^:]+:[*_]*")


def is_label(line: str) -> bool:
    """Return whether a line only introduces what follows, as "Risks:" or "**Risks**" does."""
    return len(line) <= _LONGEST and _LABEL.fullmatch(line.strip()) is not None


def is_context(title: str) -> bool:
    """Return whether a title is one such as "Files to modify" or "3. Risks & mitigations"."""
    first, *others = re.split(r" (?:and|or) ", _words(title))
    # The second half may be a bare verb, as in "Files to create or modify".
    return bool(re.fullmatch(_CONTEXT, first)) and all(
        re.fullmatch(_CONTEXT, each) or re.fullmatch(_CONTEXT, f"files {each}") for each in others
    )


def is_excluded(title: str) -> bool:
    """Return whether the title of some context, such as "Out of scope", says not to do it."""
    return _EXCLUDED.search(_words(title)) is not None


def put_off(title: str) -> str | None:
    """Return a title's remark, such as "(future)", which says that it need not be done now."""
    return match[0] if (match := _PUT_OFF.search(title)) else None


def is_work(title: str) -> bool:
    """Return whether a title is one such as "Steps", which holds work even within context."""
    return _WORK.fullmatch(_words(title)) is not None


def is_action(title: str) -> bool:
    """Return whether a title begins like something to do, as "Setup" or "Install Redis" does."""
    return _ACTION.match(_words(title)) is not None


def is_finished(title: str) -> bool:
    """Return whether a title is one such as "Completed"."""
    return _FINISHED.fullmatch(_words(title)) is not None


def _words(title: str) -> str:
    """Return a title in lower case, without its number, its brackets and its punctuation."""
    title = re.sub(r"\([^()]*\)", " ", title[: 2 * _LONGEST].lower())
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"[&/]", " and ", title)))
