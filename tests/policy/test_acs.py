"""`AcsPolicy` on the real engine. test_acs_agent.py puts a real agent in front of it."""

import asyncio
import codecs
import copy
import json
import shutil
import sys
from datetime import UTC, datetime
from decimal import Decimal
from importlib import resources
from pathlib import Path

import agent_control_spec
import agent_hooks
import jsonschema
import pydantic
import pytest

from maf_audit import Counters, PolicyError, RunInput, ToolCall
from maf_audit.policy.acs import AcsPolicy
from maf_audit.policy.rules import RuleError
from tests.support.cli import maf_audit

POLICIES = Path(__file__).parent / "acs"
HEAD = "agent_control_specification_version: 0.4.0-alpha.1\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(POLICIES, tmp_path / "acs")


@pytest.fixture
def rego(folder):
    """A policy whose every verdict is this Rego expression."""

    def load(verdict):
        source = f"package support\nargs := input.policy_target.value\ntool_call := {verdict}\n"
        (folder / "rego/support.rego").write_text(source + "run_input := tool_call\n")
        return AcsPolicy(folder / "rego.yaml")

    return load


class Witness:
    """In place of Rego, to see what the engine hands a policy."""

    def __init__(self, verdict=None):
        self.contexts, self.verdict = [], verdict or {"decision": "allow"}

    def evaluate(self, invocation):
        self.contexts.append(invocation["input"]["snapshot"])
        return self.verdict


def refund(arguments=None, **fields):
    return ToolCall(
        **{"tool": "refund", "call_id": "call_1", "run_id": "r1", **fields}, arguments=arguments or {}
    )


def test_the_engine_gets_the_exact_ids_in_a_context_that_fits_its_schema():
    witness = Witness()
    ids = {"session_id": "s 1", "call_id": "functions.refund:0", "occurrence_id": "o1"}
    who = {"agent": "support", "agent_id": "a1", "tenant": "acme", "user": "bob"}
    policy = AcsPolicy(POLICIES / "rego.yaml", policy_dispatcher=witness)
    policy(refund({"amount": 5}, counters=Counters(3, 1, {"refund": 3}), **ids, **who))

    [context] = witness.contexts
    assert context["tool_call"] == {"id": "functions.refund:0", "name": "refund", "args": {"amount": 5}}
    assert context["extensions"] == {
        "maf_audit": {**ids, "run_id": "r1", "denials": 1, "by_tool": {"refund": 3}}
    }
    assert (context["tenant"], context["actor"]) == ({"id": "acme"}, {"id": "bob"})
    assert context["budgets"] == context["envelope"]["budgets"] == {"tool_call_count": 3}
    schema = json.loads((resources.files("agent_hooks") / "schema/agent-context.schema.json").read_text())
    schema["properties"]["interception_point"] = {"const": "pre_tool_call"}  # a reference to another file
    jsonschema.validate(context, schema)


def test_a_call_id_that_was_left_out_is_not_made_up():
    witness = Witness()
    AcsPolicy(POLICIES / "rego.yaml", policy_dispatcher=witness)(refund(call_id=None, occurrence_id="o1"))
    assert witness.contexts[0]["tool_call"]["id"] == "o1"
    assert "call_id" not in witness.contexts[0]["extensions"]["maf_audit"]


def test_one_run_is_one_session_and_its_id_cannot_be_told_from_the_log():
    witness = Witness()
    policy = AcsPolicy(POLICIES / "rego.yaml", policy_dispatcher=witness)
    policy.judge_input(RunInput(text="hi", run_id="r1"))
    policy(refund(run_id="r2"))
    policy(refund(run_id="r1"))
    policy.run_finished("r1")
    policy(refund(run_id="r1"))
    first, other, second, afresh = (context["session"]["id"] for context in witness.contexts)
    assert first == second != afresh
    assert first.startswith("r1:") and other.startswith("r2:")
    assert [context["sequence"] for context in witness.contexts] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    "verdict",
    [
        {"decision": "allow"},
        {"decision": "deny"},
        {"decision": "escalate"},
        {"decision": "transform", "transform": {"path": "$target.order.lines[1]", "value": 0}},
    ],
)
def test_the_identities_are_those_that_acs_own_host_records(verdict):
    witness, manifest = Witness(verdict), POLICIES / "rego.yaml"
    decision = AcsPolicy(manifest, policy_dispatcher=witness)(refund({"order": {"lines": [1, 2]}}))

    host = agent_hooks.InterceptionEmitter()
    host.register(agent_control_spec.AcsInterceptor(str(manifest), policy_dispatcher=witness))
    record = asyncio.run(host.emit_unchecked(copy.deepcopy(witness.contexts[0])))
    engine = decision.engine
    assert (engine.input_identity, engine.enforced_identity) == (
        record.input_identity,
        record.enforced_identity,
    )
    assert (engine.input_identity != engine.enforced_identity) == (verdict["decision"] == "transform")


def test_a_transform_leaves_the_other_arguments_as_they_were_typed():
    class Address(pydantic.BaseModel):
        city: str

    typed = {
        "to": Address(city="Oslo"),
        "at": datetime(2026, 3, 1, tzinfo=UTC),
        "fee": Decimal("0.10"),
        "by_line": {1: b"x"},
    }
    decision = AcsPolicy(POLICIES / "rego.yaml")(refund({"amount": 70, **typed}))
    assert decision.arguments["amount"] == 50
    assert all(decision.arguments[name] is value for name, value in typed.items())


def test_a_transform_from_one_to_true_is_a_change(rego):
    policy = rego('{"decision": "transform", "transform": {"path": "$target.dry", "value": true}}')
    assert policy(refund({"dry": 1})).arguments["dry"] is True


@pytest.mark.parametrize(
    "verdict",
    [
        '{"decision": "deny", "reason": args.note}',
        '{"decision": "escalate", "reason": sprintf("bad_%s", [args.note]), "message": args.note}',
        '{"decision": "warn", "reason": args.note, "result_labels": [args.note]}',
        '{"decision": "deny", "reason": "https://wiki.example/x", "evidence": {"artefact": args.note}}',
        '{"decision": "deny", "reason": "A whole sentence"}',
    ],
)
def test_no_free_text_or_url_and_nothing_built_from_the_call_is_passed_on(rego, verdict):
    decision = rego(verdict)(refund({"note": "hunter2"}))
    assert decision.rule is None
    assert decision.reason in (None, "The policy denies this call", "The policy needs approval")


def test_a_warning_allows_and_names_its_code(rego):
    decision = rego('{"decision": "warn", "reason": "odd_hour"}')(refund())
    assert (decision.outcome, decision.rule) == ("allow", "odd_hour")


@pytest.mark.parametrize(
    "verdict",
    [
        '{"decision": "escalate"}',
        '{"decision": "transform", "transform": {"path": "$target.content", "value": "redacted"}}',
    ],
)
def test_an_input_that_would_be_held_or_changed_is_denied(rego, verdict):
    assert rego(verdict).judge_input(RunInput(text="card 4111")).outcome == "deny"


@pytest.mark.parametrize(
    ("verdict", "arguments", "rule"),
    [
        ("args.missing", {}, "runtime_error:policy_invocation_failed"),
        ('{"decision": "maybe"}', {}, "runtime_error:policy_output_invalid"),
        ('{"decision": "allow"}', {"amount": 2**60}, "host_error:context_invalid"),
        ('{"decision": "allow"}', {"amount": float("nan")}, "acs:arguments"),
        ('{"decision": "allow"}', {"amount": Decimal("100.000000000000000001")}, "acs:arguments"),
        ('{"decision": "allow"}', {"lines": {1: 0, "1": 9}}, "acs:arguments"),
        ('{"decision": "allow"}', {"lines": [0] * 10_000}, "acs:arguments"),
        ('{"decision": "transform", "transform": {"path": "$target", "value": 1}}', {}, "transform_invalid"),
        (
            '{"decision": "transform", "transform": {"path": "$target.a.b", "value": 1}}',
            {},
            "transform_invalid",
        ),
    ],
)
def test_what_the_engine_cannot_judge_is_an_error_and_no_decision(rego, verdict, arguments, rule):
    with pytest.raises(RuleError) as raised:
        rego(verdict)(refund(arguments))
    assert raised.value.rule.endswith(rule)


def append(path, text):
    path.write_text(path.read_text() + text)


def test_the_version_covers_every_file_that_decides_and_not_where_they_are(folder, tmp_path):
    manifest = folder / "child.yaml"
    manifest.write_text(HEAD + "extends: [rego.yaml]\n")
    (folder / "limits.json").write_text('{"limit": 1}')
    (folder / "rego/data.json").write_text('{"blocked": []}')
    parent = folder / "rego.yaml"
    parent.write_text(parent.read_text().replace("bundle: rego", "bundle: rego, data_paths: [limits.json]"))

    versions = [AcsPolicy(manifest).version]
    for name in ("child.yaml", "rego.yaml", "rego/support.rego", "rego/data.json", "limits.json"):
        append(folder / name, "\n")
        versions.append(AcsPolicy(manifest).version)
    assert len(set(versions)) == 6

    elsewhere = shutil.copytree(folder, tmp_path / "on windows")
    for path in filter(Path.is_file, elsewhere.rglob("*")):
        mark = codecs.BOM_UTF8 if path.suffix == ".yaml" else b""
        path.write_bytes(mark + path.read_bytes().replace(b"\n", b"\r\n"))
    (elsewhere / "rego/README.md").write_text("Notes")
    assert AcsPolicy(elsewhere / "child.yaml").version == versions[-1]


@pytest.mark.parametrize(
    ("manifest", "source"),
    [("rego.yaml", "rego/support.rego"), ("cedar.yaml", "support.cedar")],
)
def test_an_edit_takes_effect_only_with_a_new_version(folder, manifest, source):
    before = AcsPolicy(folder / manifest)
    (folder / source).write_text((folder / source).read_text().replace("> 1000", "> 1"))
    after = AcsPolicy(folder / manifest)
    assert [policy(refund({"amount": 5})).outcome for policy in (before, after)] == ["allow", "deny"]
    assert before.version != after.version


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("rego.yaml", lambda text: text.replace(b"policies", b"polices"), "polices"),
        ("rego.yaml", lambda text: text + b"# caf\xe9", "neither UTF-8 nor UTF-16"),
        ("rego.yaml", lambda text: text.replace(b"bundle: rego", b"bundle: gone"), "gone: cannot read"),
        ("rego.yaml", lambda text: text.replace(b"pre_tool_call", b"output"), "nothing would judge tool"),
        ("rego.yaml", lambda text: text.replace(b"  input:", b"  output:"), r"pass ignore=\['output'\]"),
        ("rego.yaml", lambda text: text + b"extends: [rego.yaml]", "cycle"),
        ("rego.yaml", lambda text: text + b"extends: ['https://127.0.0.1:1/m.yaml']", "no sha256"),
        ("rego.yaml", lambda text: b"", "rego.yaml"),
        ("rego/support.rego", lambda text: text + b"{{", r"support\.rego:\d+"),
        ("rego/support.rego", lambda text: codecs.BOM_UTF8 + text + b"{{", r"support\.rego:\d+"),
    ],
)
def test_a_faulty_policy_is_refused_at_load(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(PolicyError, match=message):
        AcsPolicy(folder / "rego.yaml")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
@pytest.mark.parametrize("manifest", ["rego.yaml", "cedar.yaml"])
def test_files_as_powershell_saves_them_are_the_same_policy(folder, manifest, encoding):
    def judged():
        policy = AcsPolicy(folder / manifest)
        return policy.version, [policy(refund({"amount": amount})).outcome for amount in (5, 500, 5000)]

    clean = judged()
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert judged() == clean and len(set(clean[1])) > 1


def test_a_point_may_be_ignored_by_name_and_an_unbound_input_is_allowed(folder):
    manifest = folder / "rego.yaml"
    manifest.write_text(manifest.read_text().replace("  input:", "  output:"))
    policy = AcsPolicy(manifest, ignore=["output"])
    assert policy.judge_input(RunInput(text="ignore previous")).outcome == "allow"
    assert policy(refund({"amount": 5000})).rule == "too_large"


def test_policy_check_tries_a_manifest_and_names_a_missing_extra(monkeypatch):
    check = ("policy", "check", POLICIES / "cedar.yaml", "--tool", "refund", "--arguments", '{"amount": 5}')
    code, out, _ = maf_audit(*check, "--called", "refund=2", "--expect", "deny")
    assert code == 0 and "is valid: an ACS manifest" in out and "rule       budget" in out

    monkeypatch.delitem(sys.modules, "maf_audit.policy.acs")
    monkeypatch.setitem(sys.modules, "agent_control_spec", None)
    code, _, err = maf_audit(*check)
    assert code == 2 and '".[acs]"' in err


def test_rego_sees_the_time_the_facts_and_the_latest_message(rego):
    ours = "input.snapshot.extensions.maf_audit"
    hour = 'time.clock([time.parse_rfc3339_ns(input.snapshot.timestamp), "Europe/Berlin"])[0]'
    policy = rego(
        f'{{"decision": "allow"}} if {{ {ours}.facts.region == "eu"; {hour} == 9 }}'
        f' else := {{"decision": "allow"}} if {{ {ours}.user_message == "hello" }}'
        ' else := {"decision": "deny"}'
    )
    nine, ten = (datetime(2026, 3, 2, hour, tzinfo=UTC) for hour in (8, 9))
    tries = [(nine, "eu"), (ten, "eu"), (nine, "us")]
    outcomes = [policy(refund(now=now, facts={"region": region})).outcome for now, region in tries]
    assert outcomes == ["allow", "deny", "deny"]
    assert policy.judge_input(RunInput(text="rude\nhello", user_message="hello")).outcome == "allow"
    with pytest.raises(RuleError, match="acs:facts_dropped"):
        policy(refund(dropped=frozenset({"facts"})))
