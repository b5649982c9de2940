"""A rule's CEL expression: checked when it is loaded, and given only the values that it reads.

The engine is Google's, run without its type checker, which refuses valid CEL such as `1 < 1.5`. So
names are checked here, on the syntax tree. Importing the engine is slow: import this module lazily.
"""

import datetime
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Context, Decimal
from operator import itemgetter
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_optional, ext_strings
from google.protobuf import any_pb2, duration_pb2, timestamp_pb2, wrappers_pb2
from google.protobuf.message import DecodeError

from maf_audit.evidence.decision import RunInput, ToolCall, ToolResult
from maf_audit.evidence.defaults import without
from maf_audit.policy import places, syntax
from maf_audit.policy.syntax import Node, Path, Read
from maf_audit.policy.values import Converter, Unjudgeable, Wanted, dropped_names
from maf_audit.policy.yaml_reader import unknown

MAX_LENGTH = 8192

_VARIABLES = {
    "tool": ("arguments", "tool", "identity", "counters", "facts", "now", "seen"),
    "input": ("input", "user_message", "identity", "counters", "facts", "now", "seen"),
    "result": ("result", "arguments", "approvers", "tool", "identity", "counters", "facts", "now"),
}
_FIELDS = {
    "identity": ("call_id", "occurrence_id", "session_id", "run_id", "agent", "agent_id", "tenant", "user"),
    "counters": ("calls", "denials", "tool_calls", "by_tool"),
    "tool": (),
    "input": (),
    "user_message": (),
    "now": (),
}
_FREE_FORM = ("arguments", "facts", "seen", "result", "approvers")
_TYPES = (
    *("bool", "bytes", "double", "int", "list", "map", "null_type", "optional_type", "string", "type"),
    *("uint", "google.protobuf.Duration", "google.protobuf.Timestamp"),
)
_TIME_PARTS = (
    *("getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear", "getFullYear", "getMonth"),
    *("getHours", "getMilliseconds", "getMinutes", "getSeconds"),
)
_FUNCTIONS = (
    *("bool", "bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"),
    *("contains", "endsWith", "matches", "size", "startsWith", *_TIME_PARTS),
    *("charAt", "format", "indexOf", "join", "lastIndexOf", "lowerAscii", "replace", "reverse", "split"),
    *("substring", "trim", "upperAscii", "strings.quote"),
    *("url", "getScheme", "getHostname", "getPort", "getEscapedPath", "within"),
    *("distinct", "flatten", "slice", "sort", "lists.range"),
    *("first", "hasValue", "last", "or", "orValue", "unwrapOpt", "value"),
    *("optional.none", "optional.of", "optional.ofNonZeroValue", "optional.unwrap"),
    *("math.abs", "math.ceil", "math.floor", "math.round", "math.sign", "math.sqrt", "math.trunc"),
    *("math.greatest", "math.least", "math.isFinite", "math.isInf", "math.isNaN"),
    *("math.bitAnd", "math.bitNot", "math.bitOr", "math.bitShiftLeft", "math.bitShiftRight", "math.bitXor"),
)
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
_TOO_DEEP = "the expression is nested too deeply: the limit is 32 levels. Split it into rules"
# The engine's own messages quote values, so they are never passed on.
_FAILURES = {
    "NOT_FOUND: Key not found": "it reads a field that is missing",
    "UNKNOWN: Index error": "it reads past the end of a list",
    "UNKNOWN: No matching overloads": "it mixes types that do not go together",
    "INVALID_ARGUMENT: Applying SELECT": "it reads a field of something that is no map",
    "INVALID_ARGUMENT: Invalid map key": "it reads a map with a key that CEL cannot hold",
    "INVALID_ARGUMENT: divide by zero": "it divides by zero",
    **{f"OUT_OF_RANGE: {problem}": problem for problem in (places.UNCLEAR_URL, places.UNCLEAR_PATH)},
    "OUT_OF_RANGE": "a number overflowed",
    "INTERNAL: Iteration budget": "its loops take over 10,000 steps",
    'UNKNOWN: No value with name "not_a_number"': "it compares NaN",
    'UNKNOWN: No value with name "would_round"': "it computes in doubles, which round",
}
_TOKEN = re.compile(
    r"""//[^\n]*
    | [bB]?(?P<raw>[rR]) (?: "{3}.*?"{3} | '{3}.*?'{3} | "[^"]*" | '[^']*' )
    | [bB]? (?: "{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3} | "(?:\\.|[^\\"])*" | '(?:\\.|[^\\'])*' )
    | (?P<exists_one>existsOne)(?=\s*\() | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_IN_DIGITS = cel.Overload(
    "in_digits", cel.Type.STRING, [cel.Type.DOUBLE], impl=lambda x: f"{Decimal(repr(x)):f}".removesuffix(".0")
)
_DECIMALS = Context(prec=60, traps=[])
"""As in doubles, a division by zero gives an infinity."""
_IN_DECIMALS = {
    "_+_": _DECIMALS.add,
    "_-_": _DECIMALS.subtract,
    "_*_": _DECIMALS.multiply,
    "_/_": _DECIMALS.divide,
}
_COMPUTE = cel.Overload(
    "in_decimals",
    cel.Type.DOUBLE,
    [cel.Type.STRING, cel.Type.DOUBLE, cel.Type.DOUBLE],
    impl=lambda operator, x, y: float(_IN_DECIMALS[operator](Decimal(repr(x)), Decimal(repr(y)))),
)
_TEXT = cel.Type.STRING
_PLACES = {
    "url": cel.Overload("url", cel.Type.MAP, [_TEXT], impl=places.url),
    "within": cel.Overload("within", cel.Type.BOOL, [_TEXT, _TEXT], is_member=True, impl=places.within),
    **{
        part: cel.Overload(part, _TEXT, [cel.Type.MAP], is_member=True, impl=itemgetter(key))
        for part, key in places.URL_PARTS.items()
    },
}
_ENGINE = cel.NewEnv(
    functions=[
        cel.FunctionDecl("in_digits", [_IN_DIGITS]),
        cel.FunctionDecl("in_decimals", [_COMPUTE]),
        *(cel.FunctionDecl(name, [overload]) for name, overload in _PLACES.items()),
    ],
    variables=dict.fromkeys((*_FREE_FORM, *_FIELDS), cel.Type.DYN),
    extensions=[
        ext_strings.ExtStrings(),
        ext_lists.ExtLists(),
        ext_math.ExtMath(),
        ext_optional.ExtOptional(),
    ],
)


class Expression:
    """Immutable, and so safe to share between threads. Bad source raises ValueError."""

    def __init__(self, source: str, stage: str) -> None:
        if len(source) > MAX_LENGTH:
            raise ValueError(f"the expression is over {MAX_LENGTH:,} characters long")
        self.has_comment = any(token[0].startswith("//") for token in _TOKEN.finditer(source))
        self.source, self.stage = source, stage
        parsed = self._parsed()
        self.path = syntax.field_path(parsed.expr)
        tokens = (token[0] for token in _TOKEN.finditer(source) if not token[0].startswith("//"))
        self.spelling = ("field", *self.path) if self.path else ("code", *map(_in_single_quotes, tokens))
        """The same for sources that differ only in layout, comments or quotes."""

        reads = [read for read in syntax.reads(parsed.expr) if ".".join(read.path) not in _TYPES]
        self._wanted: dict[str, Wanted] = {}
        for read in reads:
            _check_read(read, stage)
            _want(self._wanted, read.path)
        self.reads = reads
        self._optional = _optional_arguments(reads)
        self._only_tested = syntax.only_tested(parsed.expr) if "arguments" in self._wanted else set()

        calls = list(syntax.calls(parsed.expr))
        for node in calls:
            _check_function(node.call)
            _check_literal(node.call)
        self._may_compute_nan = any(node.call.function in _NAN_SOURCES for node in calls)
        self._rewrite(calls)
        self._program = _program(parsed)

    @property
    def is_constant(self) -> bool:
        return not self._wanted

    def evaluate(self, question: ToolCall | RunInput) -> Any:
        if self._only_tested and isinstance(question, ToolCall) and question._defaults:
            question = _without_null_defaults(question, self._only_tested)
        try:
            variables = {name: _variable(name, wanted, question) for name, wanted in self._wanted.items()}
        except Unjudgeable:
            raise
        except Exception:  # from a type of the application's own, whose message may quote the value
            raise Unjudgeable("it reads a value of a type that CEL cannot hold") from None
        return self.run(variables)

    def run(self, variables: dict[str, Any]) -> Any:
        """`variables` are as `ForEngine` makes them."""
        try:
            return _run(self._program, variables)
        except Unjudgeable:
            # Models send null for an optional argument that they mean to leave out.
            if not [path for path in self._optional if _remove_null(variables, path)]:
                raise
        return _run(self._program, variables)

    def holds(self, question: ToolCall | RunInput) -> bool:
        result = self.evaluate(question)
        if not isinstance(result, bool):
            raise Unjudgeable("it gives neither true nor false")
        return result

    def _parsed(self) -> Node:
        return _parse(self.source)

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
            if operator not in _IN_DECIMALS or any(each.HasField("list") for each in operands):
                super()._rewrite([node])
                continue
            syntax.keep_only_arguments(node)
            pass_through(
                node,
                "type(x[0]) == double || type(x[1]) == double"
                f" ? in_decimals('{operator}', double(x[0]), double(x[1])) : x[0] {operator[1]} x[1]",
            )


def pass_through(node: Node, adapter: str) -> None:
    """Change `node` to what the expression `adapter` makes of it, under the name `x`."""
    syntax.wrap(node, _parse(adapter).expr)


def parse(source: str) -> Node:
    """The syntax tree of valid source, as it was written."""
    return _parse(source).expr


def code_in(source: str) -> str:
    """`source` without its comments and quoted text."""
    return _TOKEN.sub(lambda t: " " if t[0].startswith("//") or t[0].endswith(("'", '"')) else t[0], source)


def _parse(source: str) -> Node:
    try:
        compiled = _ENGINE.compile(_TOKEN.sub(_respelled, source), disable_check=True)
        return syntax.Parsed.FromString(any_pb2.Any.FromString(compiled.serialize()).value)
    except (RuntimeError, DecodeError) as error:
        if isinstance(error, DecodeError) or "recursion" in str(error).partition("\n")[0]:
            raise ValueError(_TOO_DEEP) from None
        found = re.search(
            r"ERROR: <input>:\d+:(\d+): (?:Syntax error: )?(.*?)(?: expecting .*)?$", str(error), re.M
        )
        detail = f" at character {found[1]}: {found[2][:120]}" if found else ""
        if stray := next((t[0] for t in _TOKEN.finditer(source) if not _is_cel(t[0])), None):
            detail += f". Only text in plain quotes may hold {stray[:60]!r}"
        raise ValueError(f"not valid CEL{detail.replace('<EOF>', 'end of text')}") from None


def _in_single_quotes(token: str) -> str:
    return f"'{token[1:-1]}'" if re.fullmatch(r'"[^"\'\\]*"', token) else token


def _is_cel(token: str) -> bool:
    return token.isascii() or token.startswith("//") or token.endswith(("'", '"'))


def _respelled(token: re.Match[str]) -> str:
    """Two forms that CEL allows and the engine's parser lacks: `existsOne`, and raw text that ends in \\."""
    if token["exists_one"]:
        return "exists_one"
    if token["raw"] and token[0].rstrip("\"'").endswith("\\"):
        return re.sub("[rR]", "", token[0], count=1).replace("\\", "\\\\")
    return token[0]


def _program(parsed: Node) -> cel.Expression:
    try:
        packed = any_pb2.Any(type_url=syntax.TYPE_URL, value=parsed.SerializeToString())
        return _ENGINE.deserialize(packed.SerializeToString())
    except RuntimeError:  # protobuf limits nesting too
        raise ValueError(_TOO_DEEP) from None


def _run(program: cel.Expression, variables: dict[str, Any]) -> Any:
    try:
        result = program.eval(data=variables)
        value = result.plain_value()
        if type(value) is not str or result.type() != cel.Type.ERROR:
            return value
    except Exception as error:
        value = str(error)
    known = (problem for start, problem in _FAILURES.items() if str(value).startswith(start))
    raise Unjudgeable(next(known, "a function cannot take its arguments"))


class ForEngine(Converter):
    """The engine cuts Python's text and bytes at a NUL, and refuses its times. Protobuf's arrive whole."""

    def text(self, value: str, depth: int = 0) -> Any:
        if type(value) is not str:
            value = str.__str__(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise Unjudgeable("it reads text that is not valid Unicode") from None
        return wrappers_pb2.StringValue(value=value) if "\0" in value else value

    def key(self, name: object) -> Any:
        if not isinstance(name, int | str) or (isinstance(name, str) and self.text(name) is not name):
            raise Unjudgeable("it reads a map with a key that CEL cannot hold")
        return name

    def beyond_json(self, value: bytes | datetime.datetime | datetime.timedelta) -> Any:
        if isinstance(value, bytes):
            return wrappers_pb2.BytesValue(value=value)
        if isinstance(value, datetime.timedelta):
            duration = duration_pb2.Duration()
            duration.FromTimedelta(value)
            return duration
        timestamp = timestamp_pb2.Timestamp()
        timestamp.FromDatetime(super().beyond_json(value))
        return timestamp


def _variable(name: str, wanted: Wanted, question: ToolCall | RunInput) -> Any:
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
    if name == "identity":
        fields = wanted or _FIELDS[name]
        for field in dropped_names(question):
            if field in fields:
                raise Unjudgeable(f"it reads identity.{field}, which was dropped")
        return ForEngine().convert({field: getattr(question, field, None) for field in fields})
    if name == "facts":
        # A scope's facts override the resolver's, so those hold even if the resolver failed.
        if "facts" in question.dropped and (not wanted or any(map(question._lacks_fact, wanted))):
            raise Unjudgeable("it reads facts, which were dropped")
        return ForEngine().convert(question.facts, wanted)
    if name == "now":
        return ForEngine().convert(question.now)
    if name == "seen":
        return {entry: _remembered(question.seen, entry) for entry in wanted or question.seen}
    if name in ("result", "approvers"):
        assert isinstance(question, ToolResult)
        return ForEngine().convert(getattr(question, name), wanted)
    if isinstance(question, RunInput):
        return ForEngine().text(question.text if name == "input" else question.user_message)
    return ForEngine().convert(question.tool if name == "tool" else question.arguments, wanted)


def _remembered(seen: Mapping[str, Any], entry: str) -> Any:
    try:
        value = seen[entry]
    except KeyError:  # as when a function calls the rules, and so hides them from `Governance`
        raise Unjudgeable(f"it reads seen.{entry}, which nothing keeps") from None
    with suppress(TypeError):  # most lists are of plain text, which needs no walk
        if type(value) is list and "\0" not in "".join(value):
            return value
    return ForEngine().convert(value)


def _want(tree: dict[str, Wanted], path: Path) -> None:
    for name in path[:-1]:
        branch = tree.setdefault(name, {})
        if branch is None:
            return
        tree = branch
    tree[path[-1]] = None


def _optional_arguments(reads: list[Read]) -> list[Path]:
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
    return replace(call, arguments=without(dict(call.arguments), nulls)) if nulls else call


def _remove_null(value: Any, path: Path) -> bool:
    for name in path[:-1]:
        value = value.get(name) if isinstance(value, dict) else None
    if not isinstance(value, dict) or value.get(path[-1], False) is not None:
        return False
    del value[path[-1]]
    return True


def _check_read(read: Read, stage: str) -> None:
    root, *fields = read.path
    if root not in _VARIABLES[stage]:
        if root in _FREE_FORM or root in _FIELDS:
            raise ValueError(f"a rule with stage: {stage} cannot see {root}")
        raise ValueError(
            f"{unknown('variable', root, _VARIABLES[stage])} Text needs CEL's own quotes: \"'text'\""
        )
    if root in _FREE_FORM or not fields:
        return
    if root == "now":
        raise ValueError(f'now has no field {fields[0]!r}. Call a function, as in now.getHours("UTC")')
    if not _FIELDS[root]:
        raise ValueError(f"{root} is text, and has no field {fields[0]!r}")
    if fields[0] not in _FIELDS[root]:
        raise ValueError(unknown(f"field of {root}", fields[0], _FIELDS[root]))
    if len(fields) > (2 if fields[0] == "by_tool" else 1):
        raise ValueError(f"{'.'.join(read.path[:-1])} has no field {fields[-1]!r}")
    if read.use == "has":
        name = ".".join(read.path)
        raise ValueError(
            f"has({name}) is always true. Write {name} {'!= null' if root == 'identity' else '> 0'}"
        )


def _check_function(call: Node) -> None:
    name = syntax.function_name(call)
    if name[0].isalpha() and "@" not in name and name not in _FUNCTIONS:  # the rest are operators and macros
        raise ValueError(unknown("function", name, _FUNCTIONS))


def _check_literal(call: Node) -> None:
    """Try each literal pattern, time, duration and zone now, instead of failing on the first call."""
    if not call.args or not (literal := call.args[-1].constant).HasField("text"):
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
    elif call.function in _TIME_PARTS:
        kind, trial = "time zone, or this machine has no tzdata", "timestamp(0).getHours(input)"
    else:
        return
    try:
        _run(_program(_parse(trial)), {"input": ForEngine().text(literal.text)})
    except Unjudgeable:
        raise ValueError(f"{typed[:60]!r} is not a valid {kind}") from None
