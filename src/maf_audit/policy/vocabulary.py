"""The variables, fields and functions that an expression may name."""

from maf_audit.policy import syntax
from maf_audit.policy.syntax import FieldRead, Node
from maf_audit.policy.yaml_reader import unknown

_VARIABLES = {
    "tool": ("arguments", "tool", "identity", "counters", "facts", "now", "seen"),
    "input": ("input", "user_message", "identity", "counters", "facts", "now", "seen"),
    "result": ("result", "arguments", "approvers", "tool", "identity", "counters", "facts", "now"),
}
FIELDS = {
    "identity": ("call_id", "occurrence_id", "session_id", "run_id", "agent", "agent_id", "tenant", "user"),
    "counters": ("calls", "denials", "tool_calls", "by_tool"),
    "tool": (),
    "input": (),
    "user_message": (),
    "now": (),
}
FREE_FORM = ("arguments", "facts", "seen", "result", "approvers")
TYPES = (
    *("bool", "bytes", "double", "int", "list", "map", "null_type", "optional_type", "string", "type"),
    *("uint", "google.protobuf.Duration", "google.protobuf.Timestamp"),
)
TIME_PARTS = (
    *("getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear", "getFullYear", "getMonth"),
    *("getHours", "getMilliseconds", "getMinutes", "getSeconds"),
)
_FUNCTIONS = (
    *("bool", "bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"),
    *("contains", "endsWith", "matches", "size", "startsWith", *TIME_PARTS),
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


def check_read(read: FieldRead, stage: str) -> None:
    root, *fields = read.path
    if root not in _VARIABLES[stage]:
        if root in FREE_FORM or root in FIELDS:
            raise ValueError(f"a rule with stage: {stage} cannot see {root}")
        raise ValueError(
            f"{unknown('variable', root, _VARIABLES[stage])} Text needs CEL's own quotes: \"'text'\""
        )
    if root in FREE_FORM or not fields:
        return
    if root == "now":
        raise ValueError(f'now has no field {fields[0]!r}. Call a function, as in now.getHours("UTC")')
    if not FIELDS[root]:
        raise ValueError(f"{root} is text, and has no field {fields[0]!r}")
    if fields[0] not in FIELDS[root]:
        raise ValueError(unknown(f"field of {root}", fields[0], FIELDS[root]))
    if len(fields) > (2 if fields[0] == "by_tool" else 1):
        raise ValueError(f"{'.'.join(read.path[:-1])} has no field {fields[-1]!r}")
    if read.use == "has":
        name = ".".join(read.path)
        raise ValueError(
            f"has({name}) is always true. Write {name} {'!= null' if root == 'identity' else '> 0'}"
        )


def check_function(call: Node) -> None:
    name = syntax.function_name(call)
    if name == "@in" and syntax.field_path(call.args[1]) == ("seen",):
        raise ValueError("`in seen` does not tell whether an entry is set. Write seen.ID, or `in seen.ID`")
    if name[0].isalpha() and "@" not in name and name not in _FUNCTIONS:  # the rest are operators and macros
        raise ValueError(unknown("function", name, _FUNCTIONS))
