"""The mutations still fit the code, and the check accepts nothing but a real failure."""

import pytest
from attrs import evolve

from .catalog import ROOT, CheckFailed, Mutation, load
from .trial import check

LEDGER_TEST = "tests/core/test_ledger.py::test_an_id_with_another_command_is_refused"
SAMPLE = Mutation(
    group="sample",
    invariant="execute-once",
    file="compass_runner/core/ledger.py",
    old="earlier.fingerprint != fingerprint",
    new="False",
    test="tests/runner/test_dispatch.py::test_execute_once_refuses_an_id_with_another_body",
)


@pytest.mark.parametrize("mutation", load(), ids=lambda each: each.invariant)
def test_a_mutation_still_applies(mutation):
    assert mutation.mutated_source(ROOT) != (ROOT / mutation.file).read_text()
    test_file = ROOT / mutation.test.partition("::")[0]
    assert f"def {mutation.test_name.partition('[')[0]}(" in test_file.read_text()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"old": "nowhere"}, "occurs 0 times"),
        ({"old": "fingerprint"}, "not once"),
        ({"new": "("}, "does not compile"),
        pytest.param({"new": SAMPLE.old}, "passes without", marks=pytest.mark.slow),
        pytest.param(
            # The runner would turn the NameError into a result, so this test calls the ledger.
            {"new": "misspelt", "test": LEDGER_TEST},
            "not a failure",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"old": "import trio", "new": "import missing"},
            "could not run",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mutation_that_proves_nothing_is_refused(change, why):
    with pytest.raises(CheckFailed, match=why):
        check(evolve(SAMPLE, **change), ROOT, unmutated=[])


def test_the_test_must_pass_with_no_mutation():
    with pytest.raises(CheckFailed, match="skipped with no mutation"):
        check(SAMPLE, ROOT, [{"test": SAMPLE.test, "outcome": "skipped", "why": ""}])
