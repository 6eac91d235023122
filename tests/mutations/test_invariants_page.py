"""`docs/invariants.md` and the mutations keep in step."""

import ast
import re

import pytest

from .catalog import ROOT, load

DOCS = ROOT / "docs"
PAGE = (DOCS / "invariants.md").read_text()
SECTIONS = dict(re.findall(r"^### `([a-z-]+)`\n(.*?)(?=^#)", PAGE, re.MULTILINE | re.DOTALL))
MUTATIONS = load()


def test_the_page_and_the_mutations_have_the_same_invariants():
    assert set(SECTIONS) == {each.invariant for each in MUTATIONS}
    assert len(SECTIONS) == 27


@pytest.mark.parametrize("invariant", SECTIONS)
def test_each_test_on_the_page_has_a_mutation_of_its_invariant(invariant):
    text = SECTIONS[invariant]
    assert re.findall(r"\*\*(.+?):\*\*", text) == ["Rule", "Without it", "Code", "Tests"]
    named = {f"{file}::{test}" for test, file in re.findall(r"\[`(test_\w+)`]\(\.\./(.+?)\)", text)}
    assert named
    assert named <= {m.test.partition("[")[0] for m in MUTATIONS if m.invariant == invariant}


def test_links_lead_to_files_that_define_what_they_name():
    for label, target in re.findall(r"\[([^]]+)]\((.+?)\)", PAGE):
        assert (DOCS / target.partition("#")[0]).exists(), target  # test_docs checks anchors.
        if target.endswith(".py"):
            scope = ast.parse((DOCS / target).read_text())
            for name in label.strip("`").split("."):
                defined = {each.name: each for each in scope.body if hasattr(each, "name")}
                assert name in defined, f"{target} does not define {label}"
                scope = defined[name]
