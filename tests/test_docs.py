"""The references list every command and public name, and every link resolves."""

import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote, urlsplit

import attrs
import click
import pytest
from markdown_it import MarkdownIt

import compass_runner
from compass_runner.cli import program

from .testing.test_public_names import PUBLIC

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
CLI = (DOCS / "cli.md").read_text()
PYTHON = (DOCS / "python.md").read_text()


@cache
def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links(page):
    inline = (child for token in parse(page) for child in token.children or ())
    return [url for each in inline if (url := each.attrs.get("href") or each.attrs.get("src"))]


def anchors(page):
    """Return the anchors that GitHub makes from the page's headings."""
    tokens = parse(page)
    titles = (tokens[at + 1].content for at, it in enumerate(tokens) if it.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= set(links(ROOT / "README.md"))


def test_the_readme_quotes_the_real_code():
    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines())

    quoted = [token.content for token in parse(ROOT / "README.md") if token.info == "python"]
    sources = ["examples/testing/test_rig.py", "compass_runner/core/dispatcher.py"]
    for code, source in zip(quoted, sources, strict=True):
        assert lines(code) in lines((ROOT / source).read_text())


def commands(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def flags_of(command):
    return {flag for each in command.params if isinstance(each, click.Option) for flag in each.opts}


def flags_in(text):
    return set(re.findall(r"`(--?[a-z][a-z-]*)", text))


def option_groups():
    """Read the first table, in which a row with no group belongs to the one above."""
    groups, name = {}, None
    table = CLI.partition("| group |")[2].partition("\n\n")[0]
    for first, options in re.findall(r"^\| (.*?) ?\| (`.*?) \| ", table, re.M):
        name = first or name
        groups.setdefault(name, set()).update(flags_in(options))
    return groups


def test_the_reference_has_the_programs_own_flags():
    assert option_groups()["before a command"] == flags_of(program)


def test_the_reference_gives_each_command_exactly_its_flags():
    groups, everywhere = option_groups(), flags_of(program)
    for name, command in commands(program):
        row, section = rf"^\| `{name}[ `].*$", rf"^### `{name}[ `](?s:.*?)(?=^#)"
        entry = re.search(f"{row}|{section}", CLI, re.M)
        assert entry, f"{name} is not in docs/cli.md"
        shared = (flags for group, flags in groups.items() if group in entry[0])
        assert flags_in(entry[0]).union(*shared) - everywhere == flags_of(command) - everywhere, (
            name
        )


def names_in(text):
    return set(re.findall(r"`(\w+)[`(]", text))


@pytest.mark.parametrize("module", PUBLIC)
def test_the_reference_has_every_public_name(module):
    section = PYTHON.partition(f"\n## `{module}`\n")[2].partition("\n## ")[0]
    assert set(import_module(module).__all__) <= names_in(section)


def test_the_reference_has_every_method_of_the_client_with_its_parameters():
    for name, method in inspect.getmembers(compass_runner.Client, inspect.isfunction):
        if not name.startswith("_"):
            shown = re.search(rf"`{name}\((.*?)\)`", PYTHON)
            assert shown, f"{name} is not in docs/python.md"
            parameters = re.findall(r"(?:^|, )(\w+)", shown[1])
            assert ["self", *parameters] == list(inspect.signature(method).parameters), name


def test_the_reference_has_every_field_of_each_value():
    for name in compass_runner.__all__:
        if attrs.has(value := getattr(compass_runner, name)):
            row = re.search(rf"^\| `{name}` \|.*", PYTHON, re.M)
            assert row and set(attrs.fields_dict(value)) <= names_in(row[0]), name
