"""CEL means what its specification says, and the engine's traps let nothing past a rule."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from maf_audit import PolicyError, Rules, RunInput, ToolCall
from maf_audit.policy.rules import RuleError
from tests.policy.test_rules import call, denying, holds

NOON = datetime(2026, 7, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ("size(arguments.x) == 6", "Müller"),
        ("arguments.x.getHours('Europe/Berlin') == 14", NOON),
        ("timestamp(arguments.x).getHours() == 3", "2026-01-01T05:00:00+02:00"),
        ("type(arguments.x) == google.protobuf.Timestamp", NOON),
        ("arguments.x == timestamp('2026-07-01 12:00:00Z')", NOON),
        ("timestamp(arguments.x).getHours() == 12", "2026-07-01 12:00:00Z"),
        ("string(arguments.x) == '1234567.5' && string(2.0) == '2'", 1234567.5),
        ("arguments.x.all(x, x + 1 > x && string(x) == '1')", [1]),
        ("1 < 1.5 && arguments.x < 1.5", 1),
        ("arguments.x.lowerAscii().split(',') == ['a', 'b']", "A,B"),
        ("arguments.x.sort().slice(0, 1) == [1] && arguments.x.sortBy(n, -n)[0] == 3", [3, 1]),
        ("math.abs(arguments.x) == 2 && math.greatest(arguments.x, 1) == 1", -2),
        ("arguments.?y.orValue(7) == 7 && arguments[?'x'].optMap(n, n + 1).value() == 2", 1),
        ("arguments.x.existsOne(n, n == 1) && arguments.x.exists_one(n, n == 2)", [1, 2]),
        ("arguments.x.all(tool, tool.name == 'a') && tool == 't'", [{"name": "a"}]),
        ("arguments.x.all(math, math.size() == 1)", [[0]]),
        (r"arguments.x.matches(r'^M\u00fc\p{L}+$')", "Müller"),
        (r"arguments.x.endsWith(r'\')", "a\\"),
    ],
)
def test_the_specification_and_its_extensions_hold(condition, value):
    assert holds(condition, call(x=value))


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("arguments.x < duration('1month')", "'1month' is not a valid duration"),
        ("arguments.x.getHours('Europe/Berln') < 18", "not a valid time zone"),
        ("matches(tool, '(?=a)')", "not a valid regular expression"),
        ("tool.lowerascii() == 'a'", "Did you mean lowerAscii?"),
        ("math.absolute(arguments.x) > 1", "Did you mean math.abs?"),
        ("frobnicate(tool)", "Use one of: bool, bytes"),
        ("[1].all(n, n > 0) && n > 0", "unknown variable 'n'"),
        ("identity.?usr.hasValue()", "Did you mean user?"),
        ("1 + " * 40 + "1 > 0", "32 levels"),
    ],
)
def test_a_mistake_is_refused_at_load(condition, message):
    with pytest.raises(PolicyError, match="<policy>:6: when: ") as raised:
        denying(condition)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ("arguments.x != 'bob' && arguments.x.endsWith('eve')", "bob\0eve"),
        ("arguments.x.to[0].contains('eve')", {"to": ["bob\0eve"]}),
        ("size(arguments.x) == 3", b"a\0b"),
    ],
)
def test_text_is_judged_whole_past_a_nul(condition, value):
    assert holds(condition, call(x=value))


def test_a_nul_hides_nothing_in_an_input_or_in_a_key():
    rules = Rules("default: allow\nrules: [{id: r, stage: input, when: input.contains('x'), decision: deny}]")
    assert rules.judge_input(RunInput(text="a\0x")).outcome == "deny"
    with pytest.raises(RuleError, match="key"):
        denying("arguments.x.all(key, key == 'bob')")(call(x={"bob\0eve": 1}))


@pytest.mark.parametrize(
    "value",
    ["a\0b", b"a\0b", NOON.replace(year=1, microsecond=1), timedelta(days=-3, microseconds=5), [2**63]],
)
def test_a_transform_copies_a_value_exactly(value):
    rules = Rules("default: deny\nrules: [{id: r, tools: t, decision: transform, set: {y: arguments.x}}]")
    copied = rules(call(x=value)).arguments["y"]
    assert (copied, type(copied)) == (value, type(value))


@pytest.mark.parametrize(
    ("condition", "fine", "nan"),
    [
        ("double(arguments.x) > 100", "101", "nan"),
        ("0.5 <= arguments.x / arguments.x", 2.0, 0.0),
        ("math.abs(math.sqrt(arguments.x)) >= 1.0", 4.0, -1.0),
        ("[arguments.x].exists(n, n * 10.0 - n * 10.0 < 1.0)", 1.0, 1e308),
        ("[double(arguments.x)].exists(n, n > 100)", "101", "nan"),
    ],
)
def test_a_computed_nan_fails_where_it_would_slip_past_a_limit(condition, fine, nan):
    assert holds(condition, call(x=fine))
    with pytest.raises(RuleError, match="NaN"):
        holds(condition, call(x=nan))


def test_loops_are_bounded():
    with pytest.raises(RuleError, match="10,000 steps"):
        holds("arguments.x.all(a, arguments.x.all(b, a + b >= 0))", call(x=list(range(200))))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("has(arguments.x) && arguments.x > 50", False),
        ("!has(arguments.x) || arguments.x.startsWith('a')", True),
        ("has(arguments.x) && has(arguments.x.y)", False),
        ("has(arguments.o.x) && 'a' in arguments.o.x", False),
        ("arguments.?x.orValue(0) > 50", False),
        # These have an answer with the null in place, and keep it.
        ("has(arguments.x)", True),
        ("has(arguments.x) && (arguments.x == null || arguments.x > 50)", True),
        ("has(arguments.x) && arguments.x == null && (!has(arguments.o.x) || arguments.o.x > 5)", True),
    ],
)
def test_a_null_that_a_condition_tests_for_and_cannot_use_counts_as_left_out(condition, expected):
    question = call(x=None, o={"x": None})
    assert holds(condition, question) is expected
    assert question.arguments == {"x": None, "o": {"x": None}}


@pytest.mark.parametrize("condition", ["arguments.x > 50", "has(arguments.x) && arguments.text > 50"])
def test_a_null_excuses_no_other_failure(condition):
    with pytest.raises(RuleError):
        holds(condition, call(x=None, text="a"))


@pytest.mark.parametrize(("limit", "rule"), [(None, "search"), (10, "search"), (500, "cap-search")])
def test_the_example_in_the_docs_takes_an_optional_argument(limit, rule):
    page = (Path(__file__).parents[2] / "docs/policy.md").read_text()
    rules = Rules(page.split("<<'END'\n")[1].split("END\n")[0])
    assert rules(call("search", limit=limit)).rule == rule


@pytest.mark.parametrize("field", ["user", "tenant", "agent"])
def test_a_condition_that_reads_a_dropped_name_fails(field):
    question = ToolCall(tool="t", arguments={}, dropped=frozenset({field, "session_id"}))
    for condition in (f"identity.{field} == 'eve'", f"identity['{field}' + ''] == 'eve'"):
        with pytest.raises(RuleError, match=f"identity.{field}, which was dropped"):
            holds(condition, question)
    assert holds("identity.session_id == null && tool == 't'", question)


def test_the_engine_is_imported_only_for_a_condition():
    program = """
import sys
from maf_audit import Rules, combine
combine(Rules("default: deny\\nrules: [{id: r, tools: t, decision: allow}]"))
assert "cel_expr_python" not in sys.modules
Rules("default: deny\\nrules: [{id: r, tools: t, when: tool == 't', decision: allow}]")
assert "cel_expr_python" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
