"""The references on policies and settings list what the code accepts, no more and no less."""

import re

import pytest

from maf_audit.policy import cases, limits, remember, rules, vocabulary
from tests.manual.test_reference import ROOT, names, table


@pytest.mark.parametrize(
    ("heading", "accepted"),
    [
        ("Key of a rule", rules._KEYS),
        ("Key of a limit", limits.KEYS),
        ("Key of an entry", remember.KEYS),
        ("Key of a case", cases._CASE),
        ("Variable", [name for stage in vocabulary._VARIABLES.values() for name in stage]),
    ],
)
def test_the_names_in_a_policy(heading, accepted):
    assert names(table("reference/policy.md", heading)) == set(accepted)


@pytest.mark.parametrize("variable", ["identity", "counters"])
def test_the_fields_of_a_variable(variable):
    [value] = [value for name, value in table("reference/policy.md", "Variable") if name == f"`{variable}`"]
    first_sentence = value.split(". ")[0]
    assert re.findall(r"`(\w+)[.`]", first_sentence) == list(vocabulary.FIELDS[variable])


def test_the_environment_variables():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/maf_audit/**/*.py"))
    assert names(table("reference/settings.md", "Variable")) == set(re.findall(r"MAF_AUDIT_\w+", source))
