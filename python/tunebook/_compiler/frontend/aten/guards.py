"""Turns a program's guards into assertions in its graph.

A guard is a condition on the inputs' sizes under which the program was traced, such as
``n % 4 != 0``. For other sizes the module may have taken another branch. A program keeps its
guards as Python's text, which is all that a ``.pt2`` file has of them.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tunebook._errors import TunebookError

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Pow: operator.pow, ast.USub: operator.neg},
    **{ast.And: operator.and_, ast.Or: operator.or_, ast.Not: torch.sym_not},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_FOLDS = {"max": torch.sym_max, "min": torch.sym_min}
_FOLDS |= {f"torch.sym_{name}": function for name, function in _FOLDS.items()}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc},
    **{"float": torch.sym_float, "torch.sym_float": torch.sym_float, "abs": operator.abs},
}
_SIZE = re.compile(r"(.*)\.size\(\)\[(\d+)\]")


def add_guards(original: Any, decomposed: Any) -> None:
    """Assert the guards of a program in its decomposed form."""
    graph = decomposed.graph

    def add_node(function: Callable[..., Any], *operands: Any) -> Any:
        value = function(*(x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in operands))
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        node = graph.call_function(function, operands)
        node.meta["val"] = value
        return node

    nodes = _Evaluator(original, _inputs(decomposed), add_node)
    with graph.inserting_before(graph.output_node()):
        for guard in _guards(original):
            assertion = nodes.value_of(guard), _failure(guard)
            graph.call_function(torch.ops.aten._assert_scalar.default, assertion)


def require_guards(program: Any, inputs: list[Any]) -> None:
    """Raise where a library would, for these flattened inputs."""
    values = _Evaluator(program, inputs)
    for guard in _guards(program):
        if not values.value_of(guard):
            raise TunebookError(_failure(guard))


def _failure(guard: ast.expr) -> str:
    text = re.sub(r"\bL\['(\w+)'\]", r"\1", ast.unparse(guard))
    return f"the program was exported only for sizes with {text}"


def _inputs(program: Any) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind.name == "USER_INPUT"]


def _guards(program: Any) -> Iterator[ast.expr]:
    symbols = _Evaluator(program, [node.meta.get("val") for node in _inputs(program)])
    for text in dict.fromkeys(program._guards_code):
        try:
            symbols.value_of(guard := ast.parse(text, mode="eval").body)
        except (KeyError, SyntaxError) as error:
            cause = "which tunebook cannot check. Export it for fixed sizes"
            raise TunebookError(f"it was exported only for {text}, {cause}") from error
        if not _only_rules_out_one(guard, symbols):
            yield guard


def _only_rules_out_one(guard: ast.expr, symbols: "_Evaluator") -> bool:
    """Tell whether a guard only says that a dimension is not 1.

    PyTorch traces with sizes of at least 2, so no branch of the module gives such a guard. It comes
    from working out strides, which a library has no use for.
    """
    match guard:
        case ast.Compare(left, [ast.NotEq()], [ast.Constant(1)]):
            size = symbols.value_of(left)
            return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    return False


def _sources(program: Any, inputs: list[Any]) -> dict[str, Any]:
    """Return the flattened inputs by the names that guards may have for them."""
    sources = {f"L['flat_args'][{place}]": value for place, value in enumerate(inputs)}
    ordered, named = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or ()
    arguments = dict(zip(names, ordered, strict=False)) | named
    for path, value in pytree.tree_leaves_with_path(arguments):
        text = f"L{pytree.keystr(path)}"
        sources[text] = value
        # The signature has `*args` as args_0, args_1 and so on.
        sources.setdefault(re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", text), value)
    return sources


class _Evaluator:
    """Works out a guard by ``call``. Raises ``KeyError`` for an operation that it does not know."""

    def __init__(
        self, program: Any, inputs: list[Any], call: Callable[..., Any] = operator.call
    ) -> None:
        self._sources, self._call = _sources(program, inputs), call

    def value_of(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(sign, operand):
                return self._call(_OPERATORS[type(sign)], self.value_of(operand))
            case ast.BinOp(left, arithmetic, right):
                return self._fold(_OPERATORS[type(arithmetic)], [left, right])
            case ast.Compare(left, [comparison], [right]):
                return self._fold(_OPERATORS[type(comparison)], [left, right])
            case ast.BoolOp(joint, operands):
                return self._fold(_OPERATORS[type(joint)], operands)
            case ast.Call(function, operands) if ast.unparse(function) in _FOLDS:
                return self._fold(_FOLDS[ast.unparse(function)], operands)
            case ast.Call(function, [operand]):
                return self._call(_FUNCTIONS[ast.unparse(function)], self.value_of(operand))
        if size := _SIZE.fullmatch(text := ast.unparse(tree)):
            return self._call(torch.ops.aten.sym_size.int, self._sources[size[1]], int(size[2]))
        return self._sources[text]

    def _fold(self, function: Callable[..., Any], operands: list[ast.expr]) -> Any:
        values = map(self.value_of, operands)
        return functools.reduce(functools.partial(self._call, function), values)
