"""How a rules file is read, and what is refused."""

import hashlib
import re

import pytest

from maf_audit import PolicyError, Rules, ToolCall

HEAD = "default: deny\nrules:\n  - id: r\n    tools: t\n    decision: allow\n"
TEXT = HEAD + "    when: arguments.city == 'Zürich'\n"


def load(tmp_path, content):
    path = tmp_path / "policy.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Rules.load(path)


@pytest.mark.parametrize(
    "saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r")]
)
def test_the_version_is_the_same_whichever_editor_saved_the_file(tmp_path, saved):
    rules = load(tmp_path, saved)
    assert rules.text == TEXT
    assert rules.version == "sha256:" + hashlib.sha256(TEXT.encode()).hexdigest()
    assert rules(ToolCall(tool="t", arguments={"city": "Zürich"})).rule == "r"


def test_words_that_yaml_would_turn_into_booleans_or_numbers_stay_text(tmp_path):
    rules = load(
        tmp_path,
        "default: deny\nrules:\n- {id: 007, tools: [on, no], decision: transform,"
        " set: {off: true}, reason: no}",
    )
    decision = rules(ToolCall(tool="on", arguments={}))
    assert (decision.rule, decision.reason, decision.arguments) == ("007", "no", {"off": True})


def test_an_invisible_character_can_be_matched_by_its_escape(tmp_path):
    rules = load(tmp_path, HEAD + "    when: arguments.a == 'a\\u00a0b'")
    assert rules(ToolCall(tool="t", arguments={"a": "a\xa0b"})).rule == "r"


def test_a_decomposed_accent_gets_a_warning_with_its_line(tmp_path, caplog):
    load(tmp_path, TEXT)
    assert not caplog.text
    load(tmp_path, TEXT.replace("ü", "u\u0308"))
    assert re.search(r"policy\.yaml:6: when .*NFC", caplog.text)


def test_a_comment_may_follow_a_condition_or_a_reason(tmp_path):
    rules = load(tmp_path, HEAD + "    when: tool == 't' # why\n    reason: It's fine  # why\n")
    assert rules(ToolCall(tool="t", arguments={})).reason == "It's fine"


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("", 1, "empty"),
        ("- a", 1, "must be a map"),
        ("default:deny", 1, "space after"),
        ("rules: []", 1, "default is missing"),
        ("default: no", 1, "unknown default 'no'"),
        ("default: Deny", 1, "Did you mean deny?"),
        ("default: transform", 1, "unknown default"),
        ("default: deny\nrules:\n", 2, "must be a list"),
        ("default: deny\ndefault: allow", 2, "given twice"),
        ("default: deny\n---\ndefault: allow", 2, "one YAML document"),
        ("default: deny\nrules:\n\t- id: r", 3, "tab"),
        ("default: deny\n\x1b", 2, "U+001B"),
        ("default: " + "[" * 100_000, 1, "nested too deeply"),
        (HEAD + "    wen: 'false'", 6, "Did you mean when?"),
        (HEAD + "    decision: deny", 6, "given twice"),
        (HEAD + "  - {id: r, tools: t, decision: deny}", 6, "earlier rule has the id r"),
        (HEAD + "  - {id: default, tools: t, decision: deny}", 6, "not default"),
        (HEAD + "  - {tools: t, decision: deny}", 6, "no id"),
        (HEAD + "  - {id: s, tools: t}", 6, "no decision"),
        (HEAD + "  - {id: s, decision: deny}", 6, "no tools"),
        (HEAD + "  - {id: s, tools: [], decision: deny}", 6, "tools is empty"),
        (HEAD + "  - {id: s, tools: t, decision: transform}", 6, "needs set"),
        (HEAD + "  - {id: s, stage: input, decision: require_approval}", 6, "Use one of: allow, deny"),
        (HEAD + "  - {id: s, stage: input, decision: deny, when: tool == 'a'}", 6, "cannot see tool"),
        (HEAD + "    stage: input", 4, "has no tools"),
        (HEAD + "    set: {a: '1'}", 6, "only with decision: transform"),
        (HEAD.replace("allow", "transform") + "    set: {a: safe}", 6, "CEL's own quotes"),
        (HEAD.replace("allow", "transform") + "    set: {a: 2026-01-01}", 6, "subtraction"),
        (HEAD.replace("tools: t", "tools: a, b"), 4, "[one, two]"),
        (HEAD.replace("tools: t", "tools: \u201ct\u201d"), 4, "no tool name"),
        (HEAD.replace("tools: t", "tools: '!t'"), 4, "no tool name"),
        (HEAD.replace("tools: t", "tools: *"), 4, "alias"),
        (HEAD.replace("tools: t", "tools: *_file"), 4, "alias"),
        (HEAD.replace("tools: t", "tools: &shared t"), 4, "alias"),
        (HEAD + "    when:", 6, "when is empty"),
        (HEAD + "    when: no", 6, "unknown variable 'no'"),
        (HEAD + "    when: 1 + 1", 6, "neither true nor false"),
        (HEAD + "    when: !arguments.ok", 6, "as a tag"),
        (HEAD + "    when: ! arguments.ok", 6, "as a tag"),
        (HEAD + '    when: !tool.contains("a")', 6, "as a tag"),
        (HEAD + '    when: tool.contains("a #b")', 6, "cuts when short"),
        (HEAD + "    reason: See ticket #12", 6, "cuts reason short"),
        (HEAD + "    when: arguments.a ? true : false", 6, "under |"),
        (HEAD + "    when: >\n      arguments.a // why\n      && arguments.b", 6, "would hide the rest"),
        (HEAD + "    when: arguments.a = 1", 6, "not valid CEL"),
        (HEAD + "    when: arguments.a and arguments.b", 6, "not valid CEL"),
        (HEAD + "    when: tool == \u201ct\u201d", 6, "plain quotes may hold '\u201c'"),
        (HEAD + "    when: arguments.größe > 1", 6, "plain quotes may hold 'größe'"),
        ("```yaml\n" + HEAD + "```", 1, "Markdown fence"),
        (HEAD + "    when: argument.a", 6, "Did you mean arguments?"),
        (HEAD + "    when: input == 'a'", 6, "cannot see input"),
        (HEAD + "    when: tool.startswith('a')", 6, "Did you mean startsWith?"),
        (HEAD + "    when: tool.name == 'a'", 6, "tool is text"),
        (HEAD + "    when: identity.usr == 'a'", 6, "Did you mean user?"),
        (HEAD + "    when: counters['call'] < 5", 6, "Did you mean calls?"),
        (HEAD + "    when: identity.user.name == 'a'", 6, "has no field 'name'"),
        (HEAD + "    when: has(identity.user)", 6, "identity.user != null"),
        (HEAD + "    when: has(counters.by_tool.t)", 6, "counters.by_tool.t > 0"),
        (HEAD + "    when: tool.matches('(')", 6, "not a valid regular expression"),
        (HEAD + "    when: arguments.a < timestamp('2026-01-01')", 6, "not a valid timestamp"),
        (HEAD + "    when: " + "1+" * 5000 + "1 > 0", 6, "characters long"),
        (HEAD + "    when: tool.contains('a\xa0b')", 6, "invisible character. Retype it, or write \\u00a0"),
        (HEAD + "    when: tool == 'a\u200b'", 6, "\\u200b"),
        (HEAD.replace(": deny", ":\xa0deny"), 1, "no-break"),
        (TEXT.encode("cp1252"), 6, "not UTF-8"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_fault_is_refused_with_its_file_and_line(tmp_path, content, line, message):
    with pytest.raises(PolicyError, match=rf"policy\.yaml:{line}: .*{re.escape(message)}"):
        load(tmp_path, content)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_the_same_policy_unless_it_is_cut(tmp_path, encoding):
    assert load(tmp_path, TEXT.encode(encoding)).version == load(tmp_path, TEXT).version
    with pytest.raises(PolicyError, match="cut or damaged"):
        load(tmp_path, TEXT.encode(encoding)[:-1])


def test_a_file_that_is_missing_or_too_large_is_refused(tmp_path):
    with pytest.raises(PolicyError, match=r"nowhere\.yaml: cannot read"):
        Rules.load(tmp_path / "nowhere.yaml")
    full = "default: deny\n".ljust(256 * 1024, "#")
    assert load(tmp_path, full).text == full
    with pytest.raises(PolicyError, match="256 KiB"):
        load(tmp_path, full + "#")
