"""A rule's CEL expression: checked when it is loaded, and given only the values that it reads.

The engine is Google's, run without its type checker, which refuses valid CEL such as `1 < 1.5`. So
names are checked here, on the syntax tree. Importing the engine is slow: import this module lazily.
"""

import re
from dataclasses import replace
from typing import Any

from maf_audit.evidence.decision import RunInput, ToolCall
from maf_audit.evidence.defaults import without
from maf_audit.policy import syntax
from maf_audit.policy.engine import IN_DECIMALS, TOKEN, compiled, evaluated, parse_tree, pass_through
from maf_audit.policy.syntax import FieldRead, Node, Path
from maf_audit.policy.values import Unjudgeable, Wanted
from maf_audit.policy.variables import ForEngine, variable
from maf_audit.policy.vocabulary import TIME_PARTS, TYPES, check_function, check_read

MAX_LENGTH = 8192
_NAN_SOURCES = ("_+_", "_-_", "_*_", "_/_", "double", "sqrt")
_NOT_NAN = "x == x ? x : not_a_number"
_ADAPTERS = {
    # The engine says that NaN is neither over nor under a limit, so a deny would not match. Fail instead.
    **dict.fromkeys(("_<_", "_<=_", "_>_", "_>=_"), _NOT_NAN),
    # RFC 3339 lets a space stand for the T.
    "timestamp": "type(x) == string ? x.replace(' ', 'T', 1) : x",
    # The engine would write an amount of 1234567.5 as 1.2345675e+06.
    "string": "type(x) == double ? in_digits(x) : x",
}


class Expression:
    """Immutable, and so safe to share between threads. Bad source raises ValueError."""

    def __init__(self, source: str, stage: str) -> None:
        if len(source) > MAX_LENGTH:
            raise ValueError(f"the expression is over {MAX_LENGTH:,} characters long")
        self.has_comment = any(token[0].startswith("//") for token in TOKEN.finditer(source))
        self.source, self.stage = source, stage
        parsed = self._parsed()
        self.path = syntax.field_path(parsed.expr)
        tokens = (token[0] for token in TOKEN.finditer(source) if not token[0].startswith("//"))
        self.spelling = ("field", *self.path) if self.path else ("code", *map(_in_single_quotes, tokens))
        """The same for sources that differ only in layout, comments or quotes."""

        reads = [read for read in syntax.reads(parsed.expr) if ".".join(read.path) not in TYPES]
        self._wanted: dict[str, Wanted] = {}
        for read in reads:
            check_read(read, stage)
            _want(self._wanted, read.path)
        self.reads = reads
        self._optional = _optional_arguments(reads)
        if "arguments" in self._wanted:
            self._only_tested = syntax.only_tested(parsed.expr)
        else:
            self._only_tested = set()

        calls = list(syntax.calls(parsed.expr))
        for node in calls:
            check_function(node.call)
            _check_literal(node.call)
        self._may_compute_nan = any(node.call.function in _NAN_SOURCES for node in calls)
        self._rewrite(calls)
        self._program = compiled(parsed)

    @property
    def is_constant(self) -> bool:
        return not self._wanted

    def evaluate(self, question: ToolCall | RunInput) -> Any:
        if self._only_tested and isinstance(question, ToolCall) and question._defaults:
            question = _without_null_defaults(question, self._only_tested)
        try:
            variables = {name: variable(name, wanted, question) for name, wanted in self._wanted.items()}
        except Unjudgeable:
            raise
        except Exception:  # from a type of the application's own, whose message may quote the value
            raise Unjudgeable("it reads a value of a type that CEL cannot hold") from None
        return self.run(variables)

    def run(self, variables: dict[str, Any]) -> Any:
        """`variables` are as `ForEngine` makes them."""
        try:
            return evaluated(self._program, variables)
        except Unjudgeable:
            # Models send null for an optional argument that they mean to leave out.
            if not [path for path in self._optional if _remove_null(variables, path)]:
                raise
        return evaluated(self._program, variables)

    def holds(self, question: ToolCall | RunInput) -> bool:
        result = self.evaluate(question)
        if not isinstance(result, bool):
            raise Unjudgeable("it gives neither true nor false")
        return result

    def _parsed(self) -> Node:
        return parse_tree(self.source)

    def _rewrite(self, calls: list[Node]) -> None:
        """Pass each argument that needs it through one of `_ADAPTERS`."""
        for node in calls:
            adapter = _ADAPTERS.get(node.call.function)
            if adapter and (self._may_compute_nan or adapter != _NOT_NAN):
                for argument in node.call.args:
                    pass_through(argument, adapter)


class Amount(Expression):
    """A limit's `sum`. It computes with numbers as they print: in doubles, 1.10 * 3 is over 3.30."""

    def _rewrite(self, calls: list[Node]) -> None:
        for node in calls:
            operator, operands = node.call.function, node.call.args
            # Macros such as `map` build their result by adding lists.
            if operator not in IN_DECIMALS or any(each.HasField("list") for each in operands):
                super()._rewrite([node])
                continue
            syntax.keep_only_arguments(node)
            pass_through(
                node,
                "type(x[0]) == double || type(x[1]) == double"
                f" ? in_decimals('{operator}', double(x[0]), double(x[1])) : x[0] {operator[1]} x[1]",
            )


def _in_single_quotes(token: str) -> str:
    if re.fullmatch(r'"[^"\'\\]*"', token):
        return f"'{token[1:-1]}'"
    return token


def _want(tree: dict[str, Wanted], path: Path) -> None:
    for name in path[:-1]:
        branch = tree.setdefault(name, {})
        if branch is None:
            return
        tree = branch
    tree[path[-1]] = None


def _optional_arguments(reads: list[FieldRead]) -> list[Path]:
    """The arguments that the expression tests for, and then uses in a way that null may not survive."""
    used = {
        read.path[:length] for read in reads for length in range(2, len(read.path) + (read.use == "value"))
    }
    tested = {read.path for read in reads if read.use == "has"} | {p for read in reads for p in read.optional}
    return sorted(path for path in tested & used if path[0] == "arguments")


def _without_null_defaults(call: ToolCall, names: set[str]) -> ToolCall:
    """A default of None is how Python says "left out", so it must not pass a test for being there."""
    nulls = [each for each in call._defaults if each.value is None and each.path[-1] in names]
    nulls = [each for each in nulls if each.is_in(call.arguments)]  # another policy may have set it
    if nulls:
        return replace(call, arguments=without(dict(call.arguments), nulls))
    return call


def _remove_null(value: Any, path: Path) -> bool:
    for name in path[:-1]:
        if isinstance(value, dict):
            value = value.get(name)
        else:
            value = None
    if not isinstance(value, dict) or value.get(path[-1], False) is not None:
        return False
    del value[path[-1]]
    return True


def _check_literal(call: Node) -> None:
    """Try each literal pattern, time, duration and zone now, instead of failing on the first call."""
    if not call.args:
        return
    literal = call.args[-1].constant
    if not literal.HasField("text"):
        return
    typed = literal.text
    if call.function == "matches":
        kind, trial = "regular expression", "''.matches(input)"
        # RE2 spells the escape for a character, \u00fc elsewhere, as \x{00fc}.
        escape = r"\\(?:u\{([0-9a-fA-F]+)\}|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)"
        literal.text = re.sub(escape, lambda m: f"\\x{{{m[m.lastindex]}}}" if m.lastindex else m[0], typed)
    elif call.function == "timestamp":
        kind, trial = "timestamp", "timestamp(input.replace(' ', 'T', 1))"
    elif call.function == "url":
        kind, trial = "URL", "url(input)"
    elif call.function == "within":
        kind, trial = "folder. Write it with /, as in /srv/data", "input.within(input)"
    elif call.function == "duration":
        kind, trial = "duration. Its units are h, m, s, ms, us and ns", "duration(input)"
    elif call.function in TIME_PARTS:
        kind, trial = "time zone, or this machine has no tzdata", "timestamp(0).getHours(input)"
    else:
        return
    try:
        evaluated(compiled(parse_tree(trial)), {"input": ForEngine().text(literal.text)})
    except Unjudgeable:
        raise ValueError(f"{typed[:60]!r} is not a valid {kind}") from None
