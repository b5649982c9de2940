"""Google's CEL engine, with our functions: parsing, compiling and running. Its errors quote no value."""

import re
from decimal import Context, Decimal
from operator import itemgetter
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_optional, ext_strings
from google.protobuf import any_pb2
from google.protobuf.message import DecodeError

from maf_audit.policy import places, syntax
from maf_audit.policy.syntax import Node
from maf_audit.policy.values import Unjudgeable
from maf_audit.policy.vocabulary import FIELDS, FREE_FORM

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
TOKEN = re.compile(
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
IN_DECIMALS = {
    "_+_": _DECIMALS.add,
    "_-_": _DECIMALS.subtract,
    "_*_": _DECIMALS.multiply,
    "_/_": _DECIMALS.divide,
}
_COMPUTE = cel.Overload(
    "in_decimals",
    cel.Type.DOUBLE,
    [cel.Type.STRING, cel.Type.DOUBLE, cel.Type.DOUBLE],
    impl=lambda operator, x, y: float(IN_DECIMALS[operator](Decimal(repr(x)), Decimal(repr(y)))),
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
    variables=dict.fromkeys((*FREE_FORM, *FIELDS), cel.Type.DYN),
    extensions=[
        ext_strings.ExtStrings(),
        ext_lists.ExtLists(),
        ext_math.ExtMath(),
        ext_optional.ExtOptional(),
    ],
)


def pass_through(node: Node, adapter: str) -> None:
    """Change `node` to what the expression `adapter` makes of it, under the name `x`."""
    syntax.wrap(node, parse_tree(adapter).expr)


def parse(source: str) -> Node:
    """The syntax tree of valid source, as it was written."""
    return parse_tree(source).expr


def code_in(source: str) -> str:
    """`source` without its comments and quoted text."""
    return TOKEN.sub(lambda t: " " if t[0].startswith("//") or t[0].endswith(("'", '"')) else t[0], source)


def parse_tree(source: str) -> Node:
    try:
        unchecked = _ENGINE.compile(TOKEN.sub(_respelled, source), disable_check=True)
        return syntax.Parsed.FromString(any_pb2.Any.FromString(unchecked.serialize()).value)
    except (RuntimeError, DecodeError) as error:
        if isinstance(error, DecodeError) or "recursion" in str(error).partition("\n")[0]:
            raise ValueError(_TOO_DEEP) from None
        found = re.search(
            r"ERROR: <input>:\d+:(\d+): (?:Syntax error: )?(.*?)(?: expecting .*)?$", str(error), re.M
        )
        if found:
            detail = f" at character {found[1]}: {found[2][:120]}"
        else:
            detail = ""
        stray = next((t[0] for t in TOKEN.finditer(source) if not _is_cel(t[0])), None)
        if stray:
            detail += f". Only text in plain quotes may hold {stray[:60]!r}"
        raise ValueError(f"not valid CEL{detail.replace('<EOF>', 'end of text')}") from None


def _is_cel(token: str) -> bool:
    return token.isascii() or token.startswith("//") or token.endswith(("'", '"'))


def _respelled(token: re.Match[str]) -> str:
    """Two forms that CEL allows and the engine's parser lacks: `existsOne`, and raw text that ends in \\."""
    if token["exists_one"]:
        return "exists_one"
    if token["raw"] and token[0].rstrip("\"'").endswith("\\"):
        return re.sub("[rR]", "", token[0], count=1).replace("\\", "\\\\")
    return token[0]


def compiled(parsed: Node) -> cel.Expression:
    try:
        packed = any_pb2.Any(type_url=syntax.TYPE_URL, value=parsed.SerializeToString())
        return _ENGINE.deserialize(packed.SerializeToString())
    except RuntimeError:  # protobuf limits nesting too
        raise ValueError(_TOO_DEEP) from None


def evaluated(program: cel.Expression, variables: dict[str, Any]) -> Any:
    try:
        result = program.eval(data=variables)
        value = result.plain_value()
        if type(value) is not str or result.type() != cel.Type.ERROR:
            return value
    except Exception as error:
        value = str(error)
    known = (problem for start, problem in _FAILURES.items() if str(value).startswith(start))
    raise Unjudgeable(next(known, "a function cannot take its arguments"))
