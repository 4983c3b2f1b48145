"""Builds today's IR from the node table that an older TVM saved.

Types have moved between namespaces and kept their fields, so only the last part of a name counts.
"""

import base64
from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir, s_tir, tirx

_BINARY = (
    *("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max"),
    *("EQ", "NE", "LT", "LE", "GT", "GE", "And", "Or"),
)
# Nodes whose constructors take their fields as they are, in this order.
_PLAIN = {
    **dict.fromkeys(_BINARY, ("a", "b")),
    "Not": ("a",),
    "Select": ("condition", "true_value", "false_value"),
    "Let": ("var", "value", "body"),
    "Bind": ("var", "value"),
    "Shuffle": ("vectors", "indices"),
    "BufferRegion": ("buffer", "region"),
    "IfThenElse": ("condition", "then_case", "else_case"),
    "While": ("condition", "body"),
    "Evaluate": ("value",),
    "IndexMap": ("initial_indices", "final_indices", "inverse_index_map"),
}
# Calls that have since become nodes of their own.
_OPERATORS = {
    "shift_left": "LShift",
    "shift_right": "RShift",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "bitwise_not": "BitwiseNot",
}
_SCALARS = ("bool", "int", "float")


def rebuild(table: dict[str, Any]) -> Any:
    """Return the object at the root of a table: a module, an index map or an expression."""
    return _Table(table).object(table["root_index"] if "root_index" in table else table["root"])


class _Node:
    def __init__(self, table: "_Table", node: dict[str, Any]) -> None:
        self._table, self.raw = table, node
        self.kind = str(node.get("type_key", node.get("type"))).rpartition(".")[2]
        fields = node.get("attrs", node.get("data"))
        self._fields: dict[str, Any] = fields if isinstance(fields, dict) else {}

    def __contains__(self, field: str) -> bool:
        return field in self._fields

    def __getitem__(self, field: str) -> Any:
        """Return the object that a field refers to."""
        return self._table.object(self._fields[field])

    def get(self, field: str) -> Any:
        return self[field] if field in self._fields else None

    def child(self, field: str) -> "_Node":
        return self._table.node(self._fields[field])

    def inline(self, field: str) -> Any:
        """Return a field that holds its value itself. Old tables write even numbers as text."""
        return self._fields[field]

    @property
    def dtype(self) -> str:
        if "dtype" not in self:
            return self.child("ty").dtype
        dtype = self.inline("dtype")
        return self.child("dtype").dtype if isinstance(dtype, int) else str(dtype)

    def pairs(self) -> list[tuple["_Node | str", int]]:
        """Return the entries of a map: each key, and the index of its value."""
        data = self.raw.get("data", [])
        if "keys" in self.raw:
            return list(zip(self.raw["keys"], data, strict=True))
        return [(self._table.node(k), v) for k, v in zip(data[::2], data[1::2], strict=True)]


class _Table:
    def __init__(self, table: dict[str, Any]) -> None:
        self._nodes = [_Node(self, node) for node in table["nodes"]]
        #: A variable or a buffer must be one object wherever it is used.
        self._built: dict[_Node, Any] = {}

    def node(self, index: int | str) -> _Node:
        return self._nodes[int(index)]

    def object(self, index: int | str) -> Any:
        return self._of(self.node(index))

    def _of(self, node: _Node) -> Any:
        if node not in self._built:
            self._built[node] = self._build(node)
        return self._built[node]

    def _build(self, node: _Node) -> Any:
        raw, kind = node.raw, node.kind
        if kind in ("", "None"):
            return None
        if kind in _SCALARS:
            return raw["data"]
        if kind in ("String", "Op"):
            encoded = base64.b64decode(raw.get("repr_b64", "")).decode()
            return raw.get("repr_str", raw.get("data", encoded))
        if kind == "Array":
            return [self.object(index) for index in raw.get("data", [])]
        if kind == "Map":
            return {_key(self._name(k)): _plain(self.object(v)) for k, v in node.pairs()}
        if kind in _PLAIN:
            return getattr(tirx, kind)(*map(node.get, _PLAIN[kind]))
        if kind in ("IRModule", "PrimFunc"):
            return self._module(node) if kind == "IRModule" else self._function(node)
        if kind.removeprefix("S") in ("Block", "BlockRealize"):
            kind = kind.removeprefix("S")
        if kind not in _BUILDERS:
            raise ValueError(f"today's IR has nothing that stands for its {kind}")
        return _BUILDERS[kind](node)

    def _name(self, key: _Node | str) -> str:
        if isinstance(key, str):
            return key
        return str(key["name_hint"] if key.kind == "GlobalVar" else self._of(key))

    def _module(self, node: _Node) -> tvm.IRModule:
        functions = node.child("functions").pairs()
        return tvm.IRModule({self._name(name): self.object(index) for name, index in functions})

    def _function(self, node: _Node) -> tirx.PrimFunc:
        # A tensor parameter used to be a handle, with its buffer in a map beside it.
        buffers = dict(node.child("buffer_map").pairs()) if "buffer_map" in node else {}
        indices = node.child("params").raw.get("data", [])
        params = [self.object(buffers.get(self.node(index), index)) for index in indices]
        func = tirx.PrimFunc(params, node["body"], ir.TupleType([]))
        return func.with_attr((node["attrs"] or {}) | {"s_tir": True})


def _key(name: str) -> str:
    return f"tirx.{name.removeprefix('tir.')}" if name.startswith("tir.") else name


def _plain(value: Any) -> Any:
    """Attributes and annotations now hold plain numbers."""
    if isinstance(value, tirx.IntImm):
        return bool(value.value) if str(value.ty.dtype) == "bool" else int(value.value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _variable(node: _Node) -> Any:
    if "ty" in node and node.child("ty").kind == "BufferType":  # how 0.26 saves a buffer
        return _buffer(node["name"], node.child("ty"), node.child("ty"))
    return tirx.Var(node["name" if "name" in node else "name_hint"], node.dtype)


def _buffer(name: str, node: _Node, pointer: _Node) -> Any:
    if node.get("axis_separators"):
        raise ValueError("today's IR has no axis separators")
    offset, factor = node["elem_offset"], int(node.inline("offset_factor"))
    return tirx.decl_buffer(
        node["shape"],
        node.dtype,
        name,
        strides=node["strides"],
        elem_offset=None if isinstance(offset, tirx.IntImm) and not offset.value else offset,
        scope=(pointer.get("storage_scope") or "global"),
        offset_factor=factor if factor > 1 else 0,
        layout=None,
    )


def _call(node: _Node) -> Any:
    name = node["op"].rpartition(".")[2]
    if name in _OPERATORS:
        return getattr(tirx, _OPERATORS[name])(*node["args"])
    for space in ("tirx", "prim", "ir.prim", "s_tir"):
        if f"{space}.{name}" in _known_operators():
            return ir.Call(f"{space}.{name}", node["args"], ret_ty=node.dtype)
    raise ValueError(f"today's TVM has no operator {node['op']}")


def _known_operators() -> set[str]:
    return set(map(str, ir.Op.list_op_names()))


def _loop(node: _Node) -> Any:
    fields = node["loop_var"], node["min"], node["extent"], int(node.inline("kind")), node["body"]
    return tirx.For(*fields, node["thread_binding"], node["annotations"], node.get("step"))


def _block(node: _Node) -> Any:
    fields = ("iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers")
    return s_tir.SBlock(*map(node.get, (*fields, "match_buffers", "annotations")))


def _lanes(node: _Node) -> Any:
    """The count of lanes became an expression in 0.16."""
    return int(node.dtype.partition("x")[2].partition("x")[0])


def _sequence(*statements: Any) -> Any:
    flat = [s for one in statements for s in (one.seq if isinstance(one, tirx.SeqStmt) else [one])]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0]


_BUILDERS: dict[str, Callable[[_Node], Any]] = {
    "DictAttrs": lambda n: n["__dict__"],
    "IntImm": lambda n: tirx.IntImm(n.dtype, int(n.inline("value"))),
    "FloatImm": lambda n: tirx.FloatImm(n.dtype, float(n.inline("value"))),
    "StringImm": lambda n: ir.StringImm(n["value"]),
    "Var": _variable,
    "SizeVar": _variable,
    "Cast": lambda n: tirx.Cast(n.dtype, n["value"]),
    "Ramp": lambda n: tirx.Ramp(n["base"], n["stride"], _lanes(n)),
    "Broadcast": lambda n: tirx.Broadcast(n["value"], _lanes(n)),
    "Call": _call,
    "Range": lambda n: ir.Range.from_min_extent(n["min"], n["extent"]),
    "IterVar": lambda n: tirx.IterVar(
        n["dom"], n["var"], int(n.inline("iter_type")), n["thread_tag"]
    ),
    "Buffer": lambda n: _buffer(n["name"], n, n.child("data").child("type_annotation")),
    "BufferLoad": lambda n: tirx.BufferLoad(n["buffer"], n["indices"]),
    "BufferStore": lambda n: tirx.BufferStore(n["buffer"], n["value"], n["indices"]),
    "MatchBufferRegion": lambda n: s_tir.MatchBufferRegion(n["buffer"], n["source"]),
    "LetStmt": lambda n: _sequence(tirx.Bind(n["var"], n["value"]), n["body"]),
    "SeqStmt": lambda n: _sequence(*n["seq"]),
    "For": _loop,
    "Block": _block,
    "BlockRealize": lambda n: s_tir.SBlockRealize(n["iter_values"], n["predicate"], n["block"]),
}
