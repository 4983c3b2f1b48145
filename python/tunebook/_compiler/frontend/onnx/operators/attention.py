"""The standard Attention and RotaryEmbedding, and the parts that Microsoft's forms share."""

import math
from typing import Any

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require_within
from tunebook._compiler.frontend.builder.sizes import ShapeError, Size, has_value, is_same
from tunebook._compiler.frontend.builder.tensor import Graph, Tensor
from tunebook._compiler.frontend.onnx.node import converts, one_of


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From batch x length x hidden to batch x heads x length x size."""
    if heads < 1 or x.rank != 3 or x.fixed(2, "the hidden size") % heads:
        raise ShapeError(f"its input does not split into {heads} heads")
    apart = arrays.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads])
    return arrays.transpose(apart, [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return arrays.reshape(arrays.transpose(x, [0, 2, 1, 3]), [batch, length, heads * size])


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat keys or values, each of which serves a group of heads."""
    batch, own, *rest = x.shape
    if is_same(own, heads):
        return x
    spread = arrays.broadcast_to(arrays.unsqueeze(x, 2), [batch, own, heads // own, *rest])
    return arrays.reshape(spread, [batch, heads, *rest])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: list[Tensor],
    scale: float | None,
    softcap: float = 0,
    may_mask_rows: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Return the result, and the scores when scaled, capped, biased and normalised.

    With ``may_mask_rows``, a query that may see no key gives zeros.
    """
    heads, size = query.shape[1], query.fixed(3, "the size of a head")
    keys = arrays.move_axis(_for_each_head(key, heads), 3, 2)
    scores = arrays.matmul(query, keys) * (1 / math.sqrt(size) if scale is None else scale)
    capped = (scores / softcap).apply("tanh") * softcap if softcap > 0 else scores
    biased = capped + sum(biases[1:], biases[0]) if biases else capped
    weights = arrays.softmax(biased)
    if may_mask_rows:
        weights = weights.apply("isnan").where(0, weights)
    return arrays.matmul(weights, _for_each_head(value, heads)), [scores, capped, biased, weights]


def bias_of(is_allowed: Tensor, dtype: str, penalty: float = -math.inf) -> Tensor:
    return is_allowed.where(is_allowed.graph.constant(0, dtype), penalty)


def distances(graph: Graph, queries: Size, keys: Size, past: Any) -> Tensor:
    """Return how far each key lies before each query, if ``past`` keys precede the first query."""
    places: Tensor = arrays.unsqueeze(arrays.arange(graph, queries), 1) + past
    return places - arrays.arange(graph, keys)


@converts("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    valid_keys: Tensor | None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,  # float32 at the least
) -> tuple[Tensor, ...]:
    graph, dtype, is_flat = query.graph, query.dtype, query.rank == 3
    if is_flat:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    past: Any = past_key.shape[2] if past_key else 0
    if past_key and past_value:
        key, value = arrays.concat([past_key, key], 2), arrays.concat([past_value, value], 2)

    biases, total = [], key.shape[2]
    if mask:
        bias = bias_of(mask, dtype) if mask.dtype == "bool" else mask.astype(dtype)
        is_short = graph.sizes.proves(mask.shape[-1] < total) and not has_value(mask.shape[-1], 1)
        biases.append(
            arrays.pad(bias, [(0, total - mask.shape[-1])], -math.inf) if is_short else bias
        )
    if valid_keys:
        require_within(valid_keys, 0, total, "a count of keys in nonpad_kv_seqlen is out of range")
        valid = arrays.along(valid_keys, 0, 4)
        biases.append(bias_of(arrays.arange(graph, total) < valid, dtype))
        past = valid - query.shape[2]
    behind = distances(graph, query.shape[2], total, past)
    if is_causal or right_window_size >= 0:
        biases.append(bias_of(behind >= (0 if is_causal else -right_window_size), dtype))
    if left_window_size >= 0:
        biases.append(bias_of(behind <= left_window_size, dtype))
    may_mask_rows = bool(mask or valid_keys) or left_window_size >= 0
    y, stages = attend(query, key, value, biases, scale, softcap, may_mask_rows)
    stage = stages[one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)]
    return merge_heads(y) if is_flat else y, key, value, stage


def rotated(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """Rotate pairs of each head's first entries, by angles given as batch x length x pairs."""
    cos, sin, pairs = arrays.unsqueeze(cos, 1), arrays.unsqueeze(sin, 1), cos.shape[-1]
    if x.graph.sizes.proves(2 * pairs > x.shape[3]):
        raise ShapeError("it has more angles than a head has pairs")
    step, offset = (2, 1) if is_interleaved else (1, pairs)
    a, b = (arrays.strided(x, 3, start, pairs, step) for start in (0, offset))
    parts = [a * cos - b * sin, a * sin + b * cos]
    if is_interleaved:
        parts = [arrays.reshape(arrays.stack(parts, 4), [*x.shape[:3], 2 * pairs])]
    return arrays.concat([*parts, arrays.strided(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3)


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if positions:
        cos, sin = arrays.take_rows(cos, positions), arrays.take_rows(sin, positions)
    cos, sin = (x.graph.require_shape(t, [*t.shape[:2], pairs]) for t in (cos, sin))
    y = rotated(heads, cos, sin, bool(interleaved))
    return merge_heads(y) if x.rank == 3 else y
