"""Microsoft's attention operators, which ONNX Runtime's optimisers write."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.caches import Past
from tunebook._compiler.frontend.builder.checks import require, require_within
from tunebook._compiler.frontend.builder.sizes import (
    LARGEST,
    RefusalError,
    Size,
    has_value,
    is_same,
    spell,
)
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tunebook._compiler.frontend.onnx.operators.attention import (
    attend,
    bias_of,
    distances,
    merge_heads,
    rotary_embedding,
    rotated,
    split_heads,
)
from tunebook._compiler.frontend.onnx.operators.quantization import integer_matmul
from tunebook._ir.statements import scalar


def _padding_bias(mask: Tensor, key: Tensor, penalty: float) -> Tensor:
    """Read a mask of ones and zeros, or the end (and the start) of each sequence's true keys."""
    batch, keys = key.shape[0], arrays.arange(key.graph, key.shape[2], mask.dtype)
    if mask.rank == 1:  # as with a slice, an end past the last key stands for all of them
        require_within(mask, 0, LARGEST, "a length in the mask is out of range")
    if mask.rank in (2, 3):
        is_allowed = arrays.unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
    elif mask.rank == 1 and is_same(mask.shape[0], batch):
        is_allowed = keys < arrays.along(mask, 0, 4)
    elif mask.rank == 1 and is_same(mask.shape[0], 2 * batch):
        end, start = (arrays.along(half, 0, 4) for half in arrays.split(mask, 0, [batch, batch]))
        is_allowed = (keys >= start) & (keys < end)
    else:
        raise RefusalError(f"its mask of {spell(mask.shape)} is not supported")
    return bias_of(is_allowed, key.dtype, penalty)


def _multi_head(
    node: Node,
    heads: Sequence[Tensor],
    past: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and the keys and values with their past."""
    query, key, value = heads
    if past:
        key, value = arrays.concat([past[0], key], 2), arrays.concat([past[1], value], 2)
    penalty = node.attribute("mask_filter_value", -10000.0)
    biases = [bias] if bias else []
    if mask:
        biases.append(_padding_bias(mask, key, penalty))
    if node.attribute("unidirectional") and not has_value(query.shape[2], 1):
        behind = distances(key.graph, query.shape[2], key.shape[2], past[0].shape[2] if past else 0)
        biases.append(bias_of(behind >= 0, key.dtype))
    y, _ = attend(query, key, value, biases, node.attribute("scale") or None)
    return merge_heads(y), key, value


def _self_attention(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    node.only(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    widths = node.attribute("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    count = node.attribute("num_heads", 0)
    heads = [split_heads(part, count) for part in arrays.split(projected, 2, widths)]
    earlier = [arrays.pick(past, 0, 0), arrays.pick(past, 0, 1)] if past else []
    y, key, value = _multi_head(node, heads, earlier, mask, bias)
    return y, arrays.stack([key, value]) if node.wants(1) else None


@converts("Attention", domain=MICROSOFT)
def attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    projected = arrays.matmul(x, weights)
    return _self_attention(node, projected + bias if bias else projected, mask, past, score_bias)


@converts("QAttention", domain=MICROSOFT)
def quantized_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None,
    zero: Tensor | None,
    weight_zero: Tensor | None,
    past: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    sums = integer_matmul(x, weights, zero, weight_zero).astype(scale.dtype)
    return _self_attention(node, sums * (scale * weight_scale) + bias, mask, past, None)


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    score_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    *,
    num_heads: int,
) -> tuple[Tensor, Tensor, Tensor]:
    def unpacked(x: Tensor) -> list[Tensor]:
        parts = (arrays.pick(x, 3, place) for place in range(x.shape[3]))
        return [arrays.reshape(part, [*x.shape[:2], x.shape[2] * x.shape[4]]) for part in parts]

    given = [x for x in (query, key, value) if x]
    parts = [part for x in given for part in (unpacked(x) if x.rank == 5 else [x])]
    if len(parts) != 3:
        raise RefusalError("it lacks its keys or its values")
    if bias:
        # Keys and values that come in heads were projected earlier, and have their bias.
        hidden = parts[0].shape[2]
        shares = arrays.split(bias, 0, [hidden, hidden, bias.shape[0] - 2 * hidden])
        parts = [x + own if x.rank == 3 else x for x, own in zip(parts, shares, strict=True)]
    heads = [split_heads(x, num_heads) if x.rank == 3 else x for x in parts]
    past = [past_key, past_value] if past_key and past_value else []
    return _multi_head(node, heads, past, mask, score_bias)


def _with_past(new: Tensor, past: Tensor | None, starts: Tensor, length: Any) -> Tensor:
    """Return a cache in which each sequence's new entries follow its own past ones."""

    def element(row: Any, head: Any, place: Any, entry: Any) -> Any:
        step, value = place - starts[row], scalar(0, new.dtype)
        if past and not has_value(past.shape[2], 0):
            is_old = tirx.all(step < 0, place < past.shape[2])
            value = tirx.if_then_else(is_old, past[row, head, place, entry], value)
        is_new = tirx.all(step >= 0, step < new.shape[2])
        return tirx.if_then_else(is_new, new[row, head, step, entry], value)

    return new.graph.compute(arrays.replaced(new.shape, 2, length), element, "cache")


def _given_places(positions: Tensor, counted: Tensor, is_first: Tensor) -> Tensor:
    """A first prompt counts on from the first of its positions, and ignores the others."""
    first = arrays.pick(arrays.reshape(positions, [-1]), 0, 0)
    if is_first.is_constant and is_first.array:
        return counted + first
    return is_first.where(counted + first, arrays.strided(positions, 1, 0, counted.shape[1]))


def _lengths(
    last_places: Tensor, total_length: Tensor, batch: Size, length: Size, kept: Size, is_kept: bool
) -> tuple[Tensor, Tensor, Size]:
    """Return where each sequence goes on, whether this is a first prompt, and the cache's size.

    With ``is_kept`` the cache stays in place, so the new entries must follow all of the past.
    """
    graph = last_places.graph
    (total,) = graph.read_sizes(total_length)
    # A first prompt starts at zero in every sequence, however it is padded.
    is_first = graph.known(total).equals(length)
    ends = arrays.reshape(last_places, [batch]).astype("int64") + 1
    starts = is_first.where(0, ends - length)
    room = graph.size(kept + length if is_kept else graph.sizes.larger(total, kept))
    # Every sequence must fit the cache, and have all its earlier keys in the past.
    is_valid = (
        (ends >= 1) & (ends <= room) & (starts >= (kept if is_kept else 0)) & (starts <= kept)
    )
    is_valid &= graph.known(total) >= length
    require(is_valid, "seqlens_k or total_sequence_length is out of range for the cache")
    return starts, is_first, room


def _angles(
    cos: Tensor,
    sin: Tensor,
    starts: Tensor,
    length: Size,
    positions: Tensor | None,
    is_first: Tensor,
) -> tuple[Tensor, Tensor]:
    places = arrays.unsqueeze(starts, 1) + arrays.arange(starts.graph, length)
    if positions:
        places = _given_places(positions, places, is_first)
    return arrays.take_rows(cos, places), arrays.take_rows(sin, places)


def _causal_bias(starts: Tensor, length: Size, room: Size, window: int, dtype: str) -> Tensor:
    behind = distances(starts.graph, length, room, arrays.along(starts, 0, 4))
    return bias_of((behind >= 0) & (behind < window) if window > 0 else behind >= 0, dtype)


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    score_bias: Tensor | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    node.only(causal=1, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
    node.only(k_quant_type="NONE", v_quant_type="NONE")
    if node.attribute("smooth_softmax") == 1:
        raise RefusalError("its smooth_softmax is not supported")
    graph, (batch, length, _) = query.graph, query.shape
    if key and value:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = arrays.split(split_heads(query, sum(counts)), 1, counts)

    is_kept = isinstance(past_key, Past) and isinstance(past_value, Past)
    kept = past_key.shape[2] if past_key else 0
    # All layers have the same lengths, so what follows from those is worked out once.
    starts, is_first, room = graph.once(
        _lengths, last_places, total_length, batch, length, kept, is_kept
    )
    if do_rotary:
        if cos is None or sin is None:
            raise RefusalError("it rotates, but has no tables of angles")
        angles = graph.once(_angles, cos, sin, starts, length, positions, is_first)
        query, key = (rotated(x, *angles, bool(rotary_interleaved)) for x in (query, key))
    if past_key and past_value and is_kept:
        key, value = arrays.concat([past_key, key], 2), arrays.concat([past_value, value], 2)
    else:
        key = _with_past(key, past_key, starts, room)
        value = _with_past(value, past_value, starts, room)

    biases = [graph.once(_causal_bias, starts, length, room, local_window_size, key.dtype)]
    if score_bias:
        biases.append(
            arrays.pad(score_bias, [(0, graph.sizes.simplify(room - score_bias.shape[3]))])
        )
    y, _ = attend(query, key, value, biases, scale or None, softcap)
    return merge_heads(y), key, value


@converts("RotaryEmbedding", domain=MICROSOFT)
def fused_rotary_embedding(
    node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    node.only(is_packed_batching=0, scale=1.0)
    if positions.rank < 2:  # the place of the first token
        steps = arrays.arange(x.graph, x.shape[-2])
        positions = arrays.unsqueeze(steps + arrays.reshape(positions, []), 0)
    settings = node.settings(rotary_embedding)
    settings["num_heads"] = settings["num_heads"] or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(x, cos, sin, positions, **settings)
