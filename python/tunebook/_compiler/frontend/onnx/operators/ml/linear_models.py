"""Linear classifiers and regressors."""

from collections.abc import Sequence

from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import ML, Node, converts
from tunebook._compiler.frontend.onnx.operators.ml.scores import (
    affine,
    as_rows,
    best_label,
    both_classes,
    class_labels,
    either_label,
    transformed,
)


@converts("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return transformed(affine(as_rows(x), coefficients, targets, intercepts), post_transform)


@converts("LinearClassifier", domain=ML)
def linear_classifier(
    node: Node,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int = 0,  # says how it was trained
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    x, labels = as_rows(x), class_labels(node, "classlabels_ints")
    count = len(intercepts) or len(coefficients) // x.fixed(1, "the number of features")
    scores = affine(x, coefficients, count, intercepts)
    if count > 1:
        return best_label(scores, labels), transformed(scores, post_transform)
    if len(labels) != 2:
        raise RefusalError("it has one score, and so needs two class labels")
    return either_label(scores > 0, labels), both_classes(scores, post_transform, True)
