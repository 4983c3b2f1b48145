"""Support vector machines."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Array, Tensor
from tunebook._compiler.frontend.onnx.node import ML, Node, converts, one_of
from tunebook._compiler.frontend.onnx.operators.elementwise import power
from tunebook._compiler.frontend.onnx.operators.ml.scores import (
    affine,
    as_rows,
    best_label,
    both_classes,
    class_labels,
    transformed,
)
from tunebook._ir.statements import (
    Variable,
    as_expr,
    loop,
    loops,
    repeat_while,
    scratch,
    store,
    when,
)

# As in libsvm: when the search for probabilities ends, and how far they keep from 0 and 1.
_MOST_ROUNDS, _TOLERANCE, _MARGIN = 100, 0.005, 1e-7


def _similarities(node: Node, x: Tensor, count: int) -> Tensor:
    """Return the kernel function of each row and each of ``count`` support vectors."""
    vectors = np.asarray(node.attribute("support_vectors", ()), "float32").reshape(count, -1)
    gamma, offset, degree = node.attribute("kernel_params") or (0, 0, 0)
    kinds = "LINEAR", "POLY", "RBF", "SIGMOID"
    kind = one_of("kernel_type", node.attribute("kernel_type", "LINEAR"), *kinds)
    if kind == "RBF":
        gaps = arrays.unsqueeze(x, 1) - x.graph.constant(vectors)
        return (arrays.reduce("sum", gaps * gaps, [2], keep=False) * -gamma).apply("exp")
    products = affine(x, vectors, count)
    if kind == "LINEAR":
        return products
    scaled = products * gamma + offset
    return scaled.apply("tanh") if kind == "SIGMOID" else power(scaled, x.graph.constant(degree))


@converts("SVMRegressor", domain=ML)
def svm_regressor(
    node: Node,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    one_class: int = 0,
) -> Tensor:
    node.only(post_transform="NONE")
    x = _similarities(node, as_rows(x), n_supports) if n_supports else as_rows(x)
    score = affine(x, coefficients, 1, rho[:1])
    return (score > 0).where(1, -1) if one_class else score


@converts("SVMClassifier", domain=ML)
def svm_classifier(
    node: Node,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a classifier, and the class with the most votes wins."""
    graph, labels, count = x.graph, class_labels(node, "classlabels_ints"), len(vectors_per_class)
    if count < 2:
        raise RefusalError("it has no support vectors for two classes")
    owners = np.repeat(np.arange(count), vectors_per_class)
    rows = np.reshape(coefficients, (count - 1, len(owners)))
    pairs = np.array(list(itertools.combinations(range(count), 2)))
    weights = [rows[j - 1] * (owners == i) + rows[i] * (owners == j) for i, j in pairs]
    margins = affine(_similarities(node, as_rows(x), len(owners)), weights, len(pairs), rho)
    firsts, seconds = np.eye(count)[:, pairs[:, 0]], np.eye(count)[:, pairs[:, 1]]
    votes = affine((margins > 0).astype("float32"), firsts - seconds, count, seconds.sum(1))
    if prob_a:
        slopes, offsets = (graph.constant(values, "float32") for values in (prob_a, prob_b))
        wins = (-(margins * slopes + offsets)).apply("sigmoid").clip(_MARGIN, 1 - _MARGIN)
        scores = transformed(_coupled(wins, pairs, count), post_transform)
    elif count == 2:
        scores = both_classes(margins, post_transform, post_transform != "NONE")
    else:
        scores = transformed(margins, post_transform)
    return best_label(votes, labels), scores


def _coupled(wins: Tensor, pairs: Array, count: int) -> Tensor:
    """Find each class's probability from those of the pairs, by Wu, Lin and Weng's second method.

    It minimises ``p Q p`` over probabilities that sum to 1, one class at a time.
    """
    graph, dtype = wins.graph, wins.dtype
    classes = graph.constant(pairs, "int64")

    def fill(q: Any, row: Any) -> None:
        with loops([count, count]) as at:
            store(q, at, 0)
        with loop(len(pairs)) as pair:
            i, j, won = classes[pair, 0], classes[pair, 1], wins[row, pair]
            store(q, (i, i), q[i, i] + (1 - won) * (1 - won))
            store(q, (j, j), q[j, j] + won * won)
            store(q, (i, j), won * (won - 1))
            store(q, (j, i), won * (won - 1))

    def write(p: Any) -> None:
        with loop(wins.shape[0]) as row:
            q, qp = scratch([count, count], dtype), scratch([count], dtype)
            fill(q, row)
            with loop(count) as i:
                store(p, (row, i), 1 / count)
            rounds_left = Variable(_MOST_ROUNDS)
            with repeat_while(rounds_left.value > 0):
                pqp, error = Variable(0, dtype), Variable(0, dtype)
                with loop(count) as i:
                    store(qp, i, 0)
                    with loop(count) as j:
                        store(qp, i, qp[i] + q[i, j] * p[row, j])
                    pqp.set(pqp.value + p[row, i] * qp[i])
                with loop(count) as i:
                    error.set(tirx.max(error.value, tirx.abs(qp[i] - pqp.value)))
                is_close = error.value < _TOLERANCE / count
                rounds_left.set(tirx.Select(is_close, as_expr(-1), rounds_left.value - 1))
                with when(rounds_left.value >= 0), loop(count) as i:
                    change = Variable((pqp.value - qp[i]) / q[i, i], dtype).value
                    store(p, (row, i), p[row, i] + change)
                    moved = pqp.value + change * (change * q[i, i] + 2 * qp[i])
                    pqp.set(moved / (1 + change) / (1 + change))
                    with loop(count) as j:
                        store(qp, j, (qp[j] + change * q[i, j]) / (1 + change))
                        store(p, (row, j), p[row, j] / (1 + change))

    return sequential(graph, [([wins.shape[0], count], dtype)], write, "couple_pairs")[0]
