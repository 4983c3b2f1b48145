"""Dimensions that are named by a formula of others, such as ``past + 1``."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@functools.lru_cache(1024)
def _parsed(name: str) -> ast.expr | None:
    try:
        tree = ast.parse(name.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    nodes = list(ast.walk(tree))
    is_whole = all(type(n.value) is int for n in nodes if isinstance(n, ast.Constant))
    allowed = (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_ARITHMETIC)
    is_arithmetic = isinstance(tree, ast.BinOp) and all(isinstance(n, allowed) for n in nodes)
    return tree if is_arithmetic and is_whole else None


def is_formula(name: str) -> bool:
    return _parsed(name) is not None


def terms_of(name: str) -> list[str]:
    """Return the dimensions that a name is a formula of, or else the name itself."""
    tree = _parsed(name)
    return [n.id for n in ast.walk(tree) if isinstance(n, ast.Name)] if tree else [name]


def value_of(name: str, size_of: Callable[[str], Any]) -> Any:
    """Work out a formula, given the size of each of its terms."""

    def value(tree: Any) -> Any:
        if isinstance(tree, ast.BinOp):
            return _ARITHMETIC[type(tree.op)](value(tree.left), value(tree.right))
        return size_of(tree.id) if isinstance(tree, ast.Name) else tree.value

    return value(_parsed(name))


def with_formulas(sizes: dict[str, int]) -> dict[str, int]:
    """Return these sizes, with each formula worked out from its terms where all are among them."""
    derived = (n for n in filter(is_formula, sizes) if all(term in sizes for term in terms_of(n)))
    return sizes | {name: value_of(name, sizes.__getitem__) for name in derived}
