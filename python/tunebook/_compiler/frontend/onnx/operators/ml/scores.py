"""What the models share: rows of features in, and transformed scores and labels out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError, ShapeError, has_value
from tunebook._compiler.frontend.builder.tensor import Array, Tensor
from tunebook._compiler.frontend.onnx.node import Node, choose
from tunebook._compiler.frontend.onnx.operators.reductions import place_of


def as_rows(x: Tensor, dtype: str = "float32") -> Tensor:
    """Return a matrix with a row for each sample. A vector is one sample."""
    if x.rank not in (1, 2):
        raise ShapeError(f"it needs rows of features, not a tensor of rank {x.rank}")
    return (x if x.rank == 2 else arrays.unsqueeze(x, 0)).astype(dtype)


def affine(x: Tensor, weights: Any, count: int, offsets: Sequence[float] = ()) -> Tensor:
    """Score each row ``count`` times. ``weights`` lists all those of one score, then the next."""
    matrix = np.asarray(weights, x.dtype).reshape(count, -1).T
    scores = arrays.matmul(x, x.graph.constant(matrix))
    return scores + x.graph.constant(offsets, x.dtype) if len(offsets) else scores


def _probit(p: Tensor) -> Tensor:
    """Invert the normal distribution by Winitzki's approximation, as ONNX Runtime does."""
    x, a = 2 * p - 1, 0.147
    log = ((1 - x) * (1 + x)).apply("log")
    middle = 2 / (math.pi * a) + log / 2
    size = (2 * ((middle * middle - log / a).apply("sqrt") - middle).apply("abs")).apply("sqrt")
    return (x < 0).where(-size, size)


def _softmax_of_nonzeros(scores: Tensor) -> Tensor:
    powers = (scores - arrays.reduce("max", scores, [1])).apply("exp")
    powers = (scores.apply("abs") <= 1e-7).where(0, powers)
    return powers / arrays.reduce("sum", powers, [1])


#: In the order of ONNX Runtime's numbers for TreeEnsemble. The standard swaps the second and third.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": lambda scores: scores.apply("sigmoid"),
    "SOFTMAX": arrays.softmax,
    "SOFTMAX_ZERO": _softmax_of_nonzeros,
    "PROBIT": _probit,
}


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Apply a ``post_transform``. Only the probit changes a lone score."""
    apply = choose("post_transform", transform, TRANSFORMS)
    return scores if has_value(scores.shape[1], 1) and transform != "PROBIT" else apply(scores)


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Return the scores of two classes, from the probability or the margin of the second."""
    choose("post_transform", transform, TRANSFORMS)
    if transform == "PROBIT":
        raise RefusalError(
            "its post_transform 'PROBIT' has no meaning for one score of two classes"
        )
    if transform == "LOGISTIC":
        return arrays.concat([-score, score], 1).apply("sigmoid")
    return arrays.concat([1 - score if is_probability else -score, score], 1)


def class_labels(node: Node, name: str) -> Array:
    """Return the labels of a classifier, whose first output is then one of them for each row."""
    if strings := node.attribute("classlabels_strings"):
        if node.wants(0):
            raise RefusalError("its class labels are strings; fit the model on whole numbers")
        return np.arange(len(strings))
    return np.asarray(node.attribute(name, ()), "int64")


def best_label(scores: Tensor, labels: Array) -> Tensor:
    """Return the label of each row's first highest score."""
    if len(labels) < scores.shape[1]:
        raise RefusalError("it has fewer class labels than scores")
    return arrays.take_rows(scores.graph.constant(labels), place_of("max", scores, 1, False))


def either_label(is_second: Tensor, labels: Array) -> Tensor:
    """Return one of two labels for each row of a column of decisions."""
    first, second = (is_second.graph.constant(label, "int64") for label in labels)
    return arrays.reshape(is_second, is_second.shape[:1]).where(second, first)
