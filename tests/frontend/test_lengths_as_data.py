"""Lengths, positions and coordinates that come as data: right where legal, and else an error."""

import numpy as np
import pytest
from onnx_support import Builder, assert_agrees

from tunebook import TunebookError


def given(g, name, values, dtype="int64"):
    return g.input(*np.shape(values), dtype=dtype, values=values, name=name)


def assert_raises_for(compiled, g, wrong):
    """``wrong`` lists an input's name, its values, and what the error must say."""
    for name, values, cause in wrong:
        feeds = g.feeds()
        feeds[name] = np.reshape(values, feeds[name].shape).astype(feeds[name].dtype)
        with pytest.raises(TunebookError, match=cause):
            compiled(feeds)
    compiled(g.feeds())


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_ends_in_zeros_and_a_wrong_length_raises(kind, gates):
    g, states = Builder(), 1 + (kind == "LSTM")
    inputs = [g.input(2, 2, 1), g.weights(1, gates, 1), g.weights(1, gates, 1), ""]
    inputs += [given(g, "lengths", [0, 2], "int32"), *[g.input(1, 2, 1)] * states]
    compiled = assert_agrees(g, g.node(kind, *inputs, outputs=1 + states, hidden_size=1))
    wrong = [("lengths", [n, 1], "sequence_lens is out of range") for n in (-1, 3)]
    assert_raises_for(compiled, g, wrong)


def test_positions_and_lengths_out_of_range_raise():
    g = Builder(24)
    heads, angles = g.input(1, 1, 2, 2), [g.weights(4, 1), g.weights(4, 1)]
    text, table, scale = g.input(1, 2, 2), g.weights(3, 2), g.weights(2)
    ids, ends = given(g, "ids", [[2]], "int32"), given(g, "ends", [1], "int32")
    packed = g.weights(3, 16, dtype="uint8")
    compiled = assert_agrees(
        g,
        g.RotaryEmbedding(heads, *angles, given(g, "places", [[0, 3]])),
        g.ms("RotaryEmbedding", heads, given(g, "first", [2]), *angles),
        g.ms("GatherBlockQuantized", packed, given(g, "rows", [-3]), table, block_size=16),
        g.ms("EmbedLayerNormalization", ids, "", table, table, "", scale, scale, outputs=2)[0],
        g.ms("MultiHeadAttention", text, text, text, "", ends, num_heads=1),
        g.Attention(heads, heads, heads, "", "", "", given(g, "keys", [2])),
        g.TensorScatter(text, g.input(1, 1, 2), given(g, "start", [3]), mode="circular"),
        g.ReverseSequence(table, given(g, "lengths", [0, 3])),
        g.MaxUnpool(g.input(1, 1, 1), given(g, "peak", [[[1]]]), kernel_shape=[2], strides=[2]),
    )
    wrong = {
        "places": [[0, 4], [-1, 0], [2**32, 0]],
        "first": [-1, 3],
        "rows": [3, -4, 2**32],
        "ids": [-1, 3],
        "ends": [-1],
        "keys": [-1, 3],
        "start": [-1],
        "lengths": [[-1, 1], [4, 1]],
        "peak": [-1, 2],
    }
    cases = [(name, values, "out of range") for name, own in wrong.items() for values in own]
    assert_raises_for(compiled, g, cases)


def test_a_region_needs_an_image_and_finite_corners_even_if_it_lies_outside():
    g = Builder()
    box = given(g, "box", [[90, 90, 99, 99]], "float32")
    compiled = assert_agrees(g, g.RoiAlign(g.input(1, 1, 2, 2), box, given(g, "image", [0])))
    wrong = [("image", n, "batch index is out of range") for n in (-1, 1)]
    assert_raises_for(compiled, g, [*wrong, ("box", [0, 0, np.inf, np.nan], "not finite")])


@pytest.mark.parametrize(("new", "last"), [(3, [2, 2]), (1, [4, 2])], ids=["prompt", "token"])
def test_grouped_queries_with_positions_of_their_own(new, last):
    g = Builder()
    inputs = [g.input(2, new, width) for width in (32, 16, 16)] + [g.input(2, 1, 5, 16)] * 2
    inputs += [given(g, "last", last, "int32"), given(g, "total", max(last) + 1, "int32")]
    places = np.array([[5, 2, 9], [1, 7, 3]])[:, :new]
    inputs += [g.weights(20, 8), g.weights(20, 8), given(g, "places", places)]
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
    compiled = assert_agrees(g, g.ms("GroupQueryAttention", *inputs, **settings))
    wrong = [("last", [n, 2], "seqlens_k") for n in (-1, 5, 2**31 - 1)]
    wrong += [("total", 0, "total_sequence_length")]
    wrong += [("places", np.full((2, new), n), "out of range") for n in (-1, 20)]
    assert_raises_for(compiled, g, wrong)


def test_backward_slices_to_the_start():
    g, ends = Builder(), [2**63 - 1, 2**31 - 1, -(2**63), -9, 0]
    x, upcoming = g.input("n", 2), iter(ends)
    end = g.input(1, dtype="int64", values=lambda _: [next(upcoming)])
    slices = [g.Slice(x, [-1], [end], [0], [step]) for end in ends[:3] for step in (-1, -2)]
    slices.append(g.Slice(x, [-1], end, [0], [-1]))
    assert_agrees(g, slices, dims={"n": (1, 9)}, at=[{"n": n} for n in (1, 2, 5, 9, 4)])


def test_blends_of_whole_numbers_are_cut_towards_zero_unless_filtered():
    g = Builder()
    image, signed = g.input(1, 3, 6, 6, dtype="uint8"), g.input(1, 6, 6, 3, dtype="int8")
    assert_agrees(
        g,
        g.Resize(image, "", [1.0, 1, 2, 2], mode="linear"),
        g.Resize(signed, "", "", [1, 9, 7, 3], mode="linear"),
        g.Resize(given(g, "row", [[0, 3, 10]], "uint8"), "", [1.0, 2], mode="linear", antialias=1),
    )


def test_sampling_at_coordinates_that_are_not_finite():
    g = Builder()
    x, odd = g.input(1, 1, 3, 3), [0.2, np.nan, np.inf, 0, -np.inf, np.nan, 0.5]
    grid = given(g, "grid", np.resize(odd, (1, 2, 4, 2)), "float32")
    forms = [("nearest", "reflection", 1), ("linear", "border", 0)]
    assert_agrees(
        g,
        [g.GridSample(x, grid, mode=m, padding_mode=p, align_corners=a) for m, p, a in forms],
        g.DeformConv(
            x, g.weights(1, 1, 1, 1), given(g, "moves", np.resize(odd, (1, 2, 3, 3)), "f")
        ),
    )
