"""CEL's syntax tree: what an expression reads, and which functions it calls.

The engine hands the tree out only as a serialized `cel.expr.ParsedExpr`, and ships no class to read it.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Node: TypeAlias = Any
"""A message of `_SCHEMA`."""
Path: TypeAlias = tuple[str, ...]
Use: TypeAlias = Literal["value", "has", "equality"]

TYPE_URL = "type.googleapis.com/cel.expr.ParsedExpr"
# The fields that we use of the specification's syntax.proto, by number. Protobuf keeps the rest.
_SCHEMA = {
    "Parsed": {2: "Expr expr"},
    "Expr": {
        3: "Constant constant",
        4: "Variable variable",
        5: "Select select",
        6: "Call call",
        7: "List list",
        8: "Map map",
        9: "Loop loop",
    },
    "Constant": {
        1: "bool null",
        2: "bool truth",
        3: "int64 whole",
        4: "uint64 unsigned",
        5: "double fraction",
        6: "string text",
        7: "bytes binary",
    },
    "Variable": {1: "string name"},
    "Select": {1: "Expr operand", 2: "string field", 3: "bool test_only"},
    "Call": {1: "Expr target", 2: "string function", 3: "repeated Expr args"},
    "List": {1: "repeated Expr items"},
    "Map": {2: "repeated Entry entries"},
    "Entry": {3: "Expr key", 4: "Expr value"},
    "Loop": {
        1: "string item",
        2: "Expr range",
        3: "string accumulator",
        4: "Expr initial",
        5: "Expr condition",
        6: "Expr step",
        7: "Expr result",
    },
}
_NAMESPACES = ("lists", "math", "optional", "strings")
_METHODS = ("contains", "endsWith", "matches", "size", "startsWith")


def _parsed_class() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    kinds = ("string", "bool", "int64", "uint64", "double", "bytes")
    scalars = {kind: getattr(field_type, f"TYPE_{kind.upper()}") for kind in kinds}
    file = descriptor_pb2.FileDescriptorProto(name="syntax.proto")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field = declaration.split()
            message.field.add(
                name=field,
                number=number,
                label=field_type.LABEL_REPEATED if repeated else field_type.LABEL_OPTIONAL,
                type=scalars.get(kind, field_type.TYPE_MESSAGE),
                type_name=None if kind in scalars else f".{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Parsed"))


Parsed = _parsed_class()


class FieldRead(NamedTuple):
    path: Path
    """A variable and a chain of its fields, such as `arguments.order["total"]`."""
    use: Use
    optional: tuple[Path, ...] = ()
    """The beginnings of `path` that end in `.?field` or `[?key]`."""


def reads(node: Node, local: frozenset[str] = frozenset(), use: Use = "value") -> Iterator[FieldRead]:
    """Each use of a variable, except those in `local`, which a macro such as `all` brings."""
    return (read for _, read in reading_nodes(node, local, use))


def reading_nodes(
    node: Node, local: frozenset[str] = frozenset(), use: Use = "value"
) -> Iterator[tuple[Node, FieldRead]]:
    """`reads`, each with its node."""
    read = _chain(node)
    if read:
        if read.path[0] not in local:
            yield node, read._replace(use="has" if node.select.test_only else use)
        return
    inside = local | {node.loop.item, node.loop.accumulator}
    if node.call.function in ("_==_", "_!=_"):
        use = "equality"
    else:
        use = "value"
    for place, child in enumerate(_children(node)):
        # A loop's first two run before it.
        yield from reading_nodes(child, local if place < 2 else inside, use)


def field_path(node: Node) -> Path:
    """What `node` reads, if it does no more than that, as `arguments.order["total"]`. Else empty."""
    read = _chain(node)
    if read and not read.optional and not node.select.test_only:
        return read.path
    return ()


def calls(node: Node) -> Iterator[Node]:
    """Each call and operator, the inner before the outer."""
    for child in _children(node):
        yield from calls(child)
    if node.HasField("call"):
        yield node


def only_tested(node: Node) -> set[str]:
    """The names of the fields whose presence it tests, and which it does not compare with null."""
    tested: set[str] = set()
    compared: set[str] = set()
    nodes = [node]
    for each in nodes:  # the list grows as it is read
        nodes += _children(each)
        function, args = each.call.function, each.call.args
        if each.select.test_only:
            tested.add(each.select.field)
        elif function in ("_[?_]", "_?._"):
            tested.add(args[1].constant.text)
        elif function == "@in":
            tested.add(args[0].constant.text)
        elif function in ("_==_", "_!=_") and any(arg.constant.HasField("null") for arg in args):
            compared.update(read.path[-1] for read in map(_chain, args) if read)
    return tested - compared - {""}


def spelling(node: Node) -> bytes:
    """The same for nodes that were written alike, wherever they stand."""
    bare = type(node)()
    bare.CopyFrom(node)
    bare.DiscardUnknownFields()  # each node's own number among them
    return bytes(bare.SerializeToString(deterministic=True))


def function_name(call: Node) -> str:
    """Such as `size`, `math.abs` or `_+_`."""
    namespace = call.target.variable.name
    # A macro's own variable may be named `lists` too, and then these are its methods.
    qualified = namespace in _NAMESPACES and call.function not in _METHODS
    if qualified:
        return f"{namespace}.{call.function}"
    return str(call.function)


def wrap(node: Node, body: Node) -> None:
    """Change `node` to `let x = node in body`, which CEL writes as a loop over nothing."""
    loop = {"item": "@unused", "range": {"list": {}}, "condition": {"constant": {"truth": False}}}
    let = {"accumulator": "x", "initial": node, "step": {"variable": {"name": "x"}}, "result": body}
    node.CopyFrom(Parsed(expr={"loop": loop | let}).expr)


def keep_only_arguments(node: Node) -> None:
    """Change a call to the list of its arguments."""
    node.CopyFrom(Parsed(expr={"list": {"items": node.call.args}}).expr)


def _chain(node: Node) -> FieldRead | None:
    if node.HasField("variable"):
        return FieldRead((node.variable.name,), "value")
    function, args = node.call.function, node.call.args
    if node.HasField("select"):
        operand, field = node.select.operand, node.select.field
    elif function in ("_[_]", "_[?_]", "_?._") and args[1].constant.HasField("text"):
        operand, field = args[0], args[1].constant.text
    else:
        return None
    before = _chain(operand)
    if before is None:
        return None
    path = (*before.path, field)
    return FieldRead(path, "value", (*before.optional, path) if "?" in function else before.optional)


def _children(node: Node) -> list[Node]:
    if node.HasField("select"):
        return [node.select.operand]
    if node.HasField("call"):
        has_target = node.call.HasField("target") and function_name(node.call) == node.call.function
        if has_target:
            return [node.call.target, *node.call.args]
        return list(node.call.args)
    if node.HasField("loop"):
        return [node.loop.range, node.loop.initial, node.loop.condition, node.loop.step, node.loop.result]
    return [*node.list.items, *(part for entry in node.map.entries for part in (entry.key, entry.value))]
