"""Matrix products."""

import functools
import math
from collections import Counter
from typing import Any

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import ShapeError, has_value
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import converts

#: An operand of an Einsum, with a letter for each of its axes.
Term = tuple[Tensor, list[str]]

matmul = converts("MatMul")(arrays.matmul)


def transposed(x: Tensor, flag: int) -> Tensor:
    return arrays.move_axis(x, -1, -2) if flag and x.rank > 1 else x


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = scaled(matmul(transposed(a, transA), transposed(b, transB)), alpha)
    return product + scaled(c, beta) if c and beta else product


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.is_float else (x.astype("float64") * factor).astype(x.dtype)


def _letters(text: str, rank: int) -> list[str]:
    """Spell out a term. The axes of an ellipsis are numbered from the last, as they broadcast."""
    before, dots, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise ShapeError(f"the term {text!r} does not fit a tensor of rank {rank}")
    return [*before, *(f".{place}" for place in range(hidden, 0, -1)), *after]


def _without_repeats(x: Tensor, letters: list[str]) -> Term:
    """Take the diagonal of axes that share a letter."""
    distinct = list(dict.fromkeys(letters))
    if distinct == letters:
        return x, letters
    shape = [x.shape[letters.index(letter)] for letter in distinct]
    x = x.graph.require_shape(x, [shape[distinct.index(letter)] for letter in letters])

    def element(*index: Any) -> Any:
        return x[tuple(index[distinct.index(letter)] for letter in letters)]

    return x.graph.compute(shape, element, "diagonal"), distinct


def _summed(term: Term, kept: set[str]) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return arrays.reduce("sum", x, axes, keep=False), [own for own in letters if own in kept]


def _contracted(left: Term, right: Term, kept: set[str]) -> Term:
    """Multiply two terms as batched matrices, and sum over the letters that are not kept."""
    (a, first), (b, second) = _summed(left, kept | {*right[1]}), _summed(right, kept | {*left[1]})
    sizes = dict(zip(second, b.shape, strict=True)) | dict(zip(first, a.shape, strict=True))
    batch = [letter for letter in first if letter in second and letter in kept]
    inner = [letter for letter in first if letter in second and letter not in kept]
    rows = [letter for letter in first if letter not in second]
    columns = [letter for letter in second if letter not in first]

    def most(letters: list[str]) -> int:
        return math.prod(a.graph.sizes.bounds(sizes[own])[1] for own in letters)

    # A matmul wants the sum along its left operand's last axis, so a large operand that has it
    # there goes on the left, where it needs no transpose. Constant weights are packed instead.
    is_large = most(second) > 2 * (most(first) + most(batch + rows + columns))
    if is_large and second[-1] in inner and not b.is_constant and most(rows) >= 8:
        return _contracted((b, second), (a, first), kept)

    def as_matrices(x: Tensor, letters: list[str], *groups: list[str]) -> Tensor:
        x = x.graph.require_shape(x, [sizes[letter] for letter in letters])
        moved = arrays.transpose(x, [letters.index(own) for own in batch + groups[0] + groups[1]])
        merged = [x.graph.sizes.product(sizes[letter] for letter in group) for group in groups]
        return arrays.reshape(moved, [*(sizes[letter] for letter in batch), *merged])

    product = matmul(as_matrices(a, first, rows, inner), as_matrices(b, second, inner, columns))
    letters = batch + rows + columns
    return arrays.reshape(product, [sizes[letter] for letter in letters]), letters


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    pairs = zip(operands, given.split(","), strict=True)
    spelled = [(x, _letters(text, x.rank)) for x, text in pairs]
    uses = Counter(letter for _, letters in spelled for letter in letters)
    if not arrow:
        wanted = "..." + "".join(sorted(own for own in uses if uses[own] == 1 and own[0] != "."))
    hidden = sum(letter[0] == "." for letter in uses) * ("..." in wanted)
    result = _letters(wanted, len(wanted.replace("...", "")) + hidden)

    # An axis of size 1 broadcasts, which is the same as not having that axis.
    wide = {
        own
        for x, term in spelled
        for own, n in zip(term, x.shape, strict=True)
        if not has_value(n, 1)
    }
    terms = []
    for x, letters in spelled:
        axes = [
            a for a, own in enumerate(letters) if own not in wide or not has_value(x.shape[a], 1)
        ]
        narrowed = arrays.reshape(x, [x.shape[axis] for axis in axes])
        terms.append(_without_repeats(narrowed, [letters[axis] for axis in axes]))

    def absorb(total: Term, place: int) -> Term:
        later = {letter for _, letters in terms[place + 1 :] for letter in letters}
        return _contracted(total, terms[place], later | {*result})

    x, letters = _summed(functools.reduce(absorb, range(1, len(terms)), terms[0]), {*result})
    return arrays.transpose(x, [letters.index(letter) for letter in result])
