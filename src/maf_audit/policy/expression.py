"""One CEL expression: checked when it is loaded, and given only the values that it reads."""

import difflib
import re
from collections.abc import Collection, Iterator
from typing import Any

import cel

from maf_audit.evidence.decision import RunInput, ToolCall
from maf_audit.policy.values import Unjudgeable, Wanted, to_cel

MAX_LENGTH = 8192
"""The evaluator recurses once for each operator, on the native stack."""

VARIABLES = {
    "tool": ("arguments", "tool", "identity", "counters"),
    "input": ("input", "identity", "counters"),
}
_RUN_IDENTITY = ("session_id", "run_id", "agent", "agent_id", "tenant", "user")
_FIELDS = {
    "identity": ("call_id", "occurrence_id", *_RUN_IDENTITY),
    "counters": ("calls", "denials", "tool_calls", "by_tool"),
    "tool": (),
    "input": (),
}
_TYPES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint")
_MACROS = ("all", "exists", "exists_one", "existsOne", "filter", "map")
_FUNCTIONS = (
    *("bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"),
    *("contains", "endsWith", "matches", "size", "startsWith"),
    *("getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear", "getFullYear", "getMonth"),
    *("getHours", "getMilliseconds", "getMinutes", "getSeconds"),
)
# The library's own messages quote values, so they are never passed on.
_FAILURES: dict[type[BaseException], str] = {
    KeyError: "it reads a field that is missing",
    IndexError: "it reads past the end of a list",
    TypeError: "it mixes types that do not go together",
    OverflowError: "a number overflowed",
    ZeroDivisionError: "it divides by zero",
}

_TOKEN = re.compile(
    r"""//[^\n]*
    | [bB]?[rR] (?: "{3}.*?"{3} | '{3}.*?'{3} | "[^"]*" | '[^']*' )
    | [bB]? (?: "{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3} | "(?:\\.|[^\\"])*" | '(?:\\.|[^\\'])*' )
    | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_PLAIN_KEY = re.compile(r"""(["'])[^"'\\]+\1""")


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """Say that `name` is not among `known`, and what may have been meant."""
    close = difflib.get_close_matches(name.lower(), known, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."
    return f"unknown {kind} {name[:60]!r}. {advice}"


class Expression:
    """Immutable, and so safe to share between threads. Bad source raises ValueError."""

    def __init__(self, source: str, stage: str) -> None:
        if len(source) > MAX_LENGTH:
            raise ValueError(f"the expression is over {MAX_LENGTH:,} characters long")
        self._program = _compile(source)
        every = _TOKEN.findall(source)
        tokens = [token for token in every if not token.startswith("//")]
        self.has_comment = len(tokens) < len(every)
        _check_names(self._program, tokens, stage)
        _check_literals(tokens)
        self._wanted: dict[str, Wanted] = {}
        for path, tested in _paths(tokens, VARIABLES[stage]):
            _check_path(path, tested)
            _want(self._wanted, path)

    @property
    def is_constant(self) -> bool:
        return not self._wanted

    def evaluate(self, question: ToolCall | RunInput) -> Any:
        try:
            variables = {name: _variable(name, wanted, question) for name, wanted in self._wanted.items()}
            return self._program.execute(variables)
        except (Unjudgeable, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            raise Unjudgeable(_FAILURES.get(type(error), "a function cannot take its arguments")) from None

    def holds(self, question: ToolCall | RunInput) -> bool:
        result = self.evaluate(question)
        if not isinstance(result, bool):
            raise Unjudgeable("it gives neither true nor false")
        return result


def _variable(name: str, wanted: Wanted, question: ToolCall | RunInput) -> Any:
    if name == "identity":
        return {field: getattr(question, field, None) for field in wanted or _FIELDS[name]}
    if name == "counters":
        counters = question.counters
        named = wanted.get("by_tool", {}) if wanted else None
        return {
            "calls": counters.calls,
            "denials": counters.denials,
            "tool_calls": counters.by_tool.get(question.tool, 0) if isinstance(question, ToolCall) else 0,
            "by_tool": (
                {tool: count for tool, count in counters.by_tool.items() if count}
                if named is None
                else {tool: counters.by_tool.get(tool, 0) for tool in named}
            ),
        }
    if isinstance(question, RunInput):
        return question.text
    return question.tool if name == "tool" else to_cel(question.arguments, wanted)


def _compile(source: str) -> cel.Program:
    try:
        return cel.compile(source)
    except ValueError as error:
        found = re.search(
            r"ERROR: <input>:\d+:(\d+): (?:Syntax error: )?(.*?)(?: expecting .*)?$", str(error), re.M
        )
        detail = f" at character {found[1]}: {found[2][:120]}" if found else ""
        raise ValueError(f"not valid CEL{detail.replace('<EOF>', 'end of text')}") from None


def _check_names(program: cel.Program, tokens: list[str], stage: str) -> None:
    bound = {
        tokens[at + 2] for at in range(len(tokens) - 2) if tokens[at] in _MACROS and tokens[at + 1] == "("
    }
    for name in program.variables():
        if name in (*VARIABLES[stage], *_TYPES, *bound):
            continue
        if any(name in names for names in VARIABLES.values()):
            raise ValueError(f"a rule with stage: {stage} cannot see {name}")
        raise ValueError(
            f"{unknown('variable', name, VARIABLES[stage])} Text needs CEL's own quotes: \"'text'\""
        )
    for name in program.functions():
        if name[0].isalpha() and name not in _FUNCTIONS:
            raise ValueError(unknown("function", name, _FUNCTIONS))


def _check_literals(tokens: list[str]) -> None:
    """Try each literal pattern, time and duration now, instead of failing on the first call."""
    for name, opening, literal, closing in zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False):
        if (
            name in ("matches", "timestamp", "duration")
            and opening + closing == "()"
            and literal[-1] in "\"'"
        ):
            try:
                cel.evaluate(f"''.matches({literal})" if name == "matches" else f"{name}({literal})")
            except Exception:
                kind = "regular expression" if name == "matches" else name
                raise ValueError(f"{literal[:60]} is not a valid {kind}") from None


def _paths(tokens: list[str], roots: Collection[str]) -> Iterator[tuple[list[str], bool]]:
    """Each chain of fields, such as `arguments.order["total"]`, and whether `has()` tests it."""
    padded = ["", "", *tokens, "", "", ""]
    for start, root in enumerate(padded):
        if root not in roots or padded[start - 1] == ".":
            continue
        path, at = [root], start + 1
        while True:
            mark, name, after = padded[at : at + 3]
            if mark == "." and after != "(":
                path.append(name)
                at += 2
            elif mark == "[" and after == "]" and _PLAIN_KEY.fullmatch(name):
                path.append(name[1:-1])
                at += 3
            else:
                break
        yield path, padded[start - 2 : start] == ["has", "("]


def _check_path(path: list[str], tested: bool) -> None:
    root, *fields = path
    if root == "arguments" or not fields:
        return
    if not _FIELDS[root]:
        raise ValueError(f"{root} is text, and has no field {fields[0]!r}")
    if fields[0] not in _FIELDS[root]:
        raise ValueError(unknown(f"field of {root}", fields[0], _FIELDS[root]))
    if len(fields) > (2 if fields[0] == "by_tool" else 1):
        raise ValueError(f"{'.'.join(path[:-1])} has no field {fields[-1]!r}")
    if tested:
        name = ".".join(path)
        raise ValueError(
            f"has({name}) is always true. Write {name} {'!= null' if root == 'identity' else '> 0'}"
        )


def _want(tree: dict[str, Wanted], path: list[str]) -> None:
    for name in path[:-1]:
        branch = tree.setdefault(name, {})
        if branch is None:
            return
        tree = branch
    tree[path[-1]] = None
