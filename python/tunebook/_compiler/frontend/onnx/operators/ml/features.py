"""Operators that prepare features: scalers, imputers, encoders and selectors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Array, Tensor
from tunebook._compiler.frontend.onnx.node import ML, Node, choose, converts
from tunebook._compiler.frontend.onnx.operators import reductions
from tunebook._compiler.passes.check_indices import with_safe_indices
from tunebook._ir.statements import Variable, loops, store


@converts("ZipMap", domain=ML)
def zip_map(
    scores: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Tensor:
    """The scores stay an array, with a column for each label."""
    count = len(classlabels_int64s or classlabels_strings)
    rows = scores if scores.rank > 1 else arrays.unsqueeze(scores, 0)
    return scores.graph.require_shape(rows, [rows.shape[0], count])


@converts("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.is_float else x.astype("float32")
    shift, factor = (x.graph.constant(values, x.dtype) for values in (offset, scale))
    return x.graph.require_shape((x - shift) * factor, x.shape).astype("float32")


@converts("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.astype("float32")
    p = choose("norm", norm, {"MAX": 0, "L1": 1, "L2": 2})
    size = reductions.norm(p, x, [-1]) if p else arrays.reduce("max", x, [-1])
    return x / size.equals(0).where(1, size)


@converts("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = imputed_value_floats if x.is_float else imputed_value_int64s
    missing = replaced_value_float if x.is_float else replaced_value_int64
    if not values:
        raise RefusalError(f"it has no values to impute for {x.dtype}")
    is_missing = x.apply("isnan") if math.isnan(missing) else x.equals(missing)
    return x.graph.require_shape(is_missing.where(x.graph.constant(values, x.dtype), x), x.shape)


@converts("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.is_float else x.astype("float64")) > threshold).astype(x.dtype)


@converts("ArrayFeatureExtractor", domain=ML)
def feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    rows = x if x.rank > 1 else arrays.unsqueeze(x, 0)
    return arrays.take(rows, arrays.reshape(indices, [-1]), -1, counts_from_end=False)


@converts("FeatureVectorizer", domain=ML)
def feature_vectorizer(*parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each part is cut, or padded with zeros, to its stated number of columns."""
    columns = []
    for part, count in zip(parts, inputdimensions, strict=True):
        rows = part.shape[0] if part.rank > 1 else 1
        width = part.graph.sizes.product(part.shape[part.rank > 1 :])
        flat = arrays.reshape(part, [rows, width]).astype("float32")
        columns.append(arrays.pad(flat, [(0, count - width)]))
    return arrays.concat(columns, 1)


@converts("OneHotEncoder", domain=ML)
def one_hot_encoder(node: Node, x: Tensor, *, zeros: int = 1) -> Tensor:
    categories = _listed(node, "cats")
    if x.is_float:  # a float that no integer holds must stay in no category
        x = (x.apply("abs") < 2.0**62).where(x, 2.0**62)
    is_hot = arrays.unsqueeze(x.astype("int64"), -1).equals(x.graph.constant(categories))
    if not zeros:
        require(arrays.reduce("max", is_hot, [-1]), "a OneHotEncoder got an unknown category")
    return is_hot.astype("float32")


def _listed(node: Node, name: str) -> Array:
    """Read a list that is given under one of several attributes, by its type."""
    if (tensor := node.attribute(f"{name}_tensor")) is not None:
        return np.asarray(tensor.array).reshape(-1)
    for suffix, dtype in ("int64s", "int64"), ("floats", "float32"):
        if values := node.attribute(f"{name}_{suffix}"):
            return np.asarray(values, dtype)
    raise RefusalError("it works on strings, which are not supported")


@converts("LabelEncoder", domain=ML)
def label_encoder(
    node: Node,
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",  # goes with values that are strings
    default_tensor: Tensor | None = None,
) -> Tensor:
    graph, keys, values = x.graph, _listed(node, "keys").astype(x.dtype), _listed(node, "values")
    if len(keys) != len(values):
        raise RefusalError("it needs as many values as keys")
    default = default_float if values.dtype.kind == "f" else default_int64
    default = default_tensor.array.item() if default_tensor else default
    keys, places = np.unique(keys, return_index=True)  # a NaN comes last
    values = values[places]
    if_nan = values[-1] if np.isnan(keys[-1]) else default
    # With a power of two, the search needs no test of its place, and encoders share a kernel.
    steps = (len(keys) - 1).bit_length()
    padding = 0, 2**steps - len(keys)
    key_table, value_table = (graph.constant(np.pad(a, padding, "edge")) for a in (keys, values))
    fallback = graph.constant([default, if_nan], value_table.dtype)

    def write(result: Any) -> None:
        with loops(x.shape) as at:
            place = Variable(0)
            for step in reversed(range(steps)):
                further = place.value + 2**step
                place.set(tirx.Select(key_table[further] <= x[at], further, place.value))
            other = fallback[tirx.isnan(x[at]).astype("int64") if x.is_float else 0]
            is_found = key_table[place.value] == x[at]
            store(result, at, tirx.Select(is_found, value_table[place.value], other))

    results = [(x.shape, value_table.dtype)]
    return sequential(graph, results, write, "encode_labels", with_safe_indices)[0]
