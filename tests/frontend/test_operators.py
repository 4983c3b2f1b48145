"""Forms of operators that ONNX's own cases leave out, each against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import Builder, assert_agrees

import tunebook

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.2]}),
        ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
        ("GRU", {"direction": "reverse", "clip": 0.4}),
        ("LSTM", {"direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1, "clip": 0.6}),
    ],
)
def test_recurrent_layers_with_lengths_and_first_states(kind, settings):
    g, hidden, gates = Builder(), 19, GATES[kind]
    ways = 2 if settings.get("direction") == "bidirectional" else 1
    shapes = [(gates * hidden, 5), (gates * hidden, hidden), (2 * gates * hidden,)]
    inputs = [g.input("steps", 3, 5), *(g.weights(ways, *shape) for shape in shapes)]
    inputs += [g.input(3, dtype="int32", values=[4, 1, 3]), g.input(ways, 3, hidden)]
    inputs += [g.input(ways, 3, hidden), g.weights(ways, 3 * hidden)] * (kind == "LSTM")
    outputs = g.node(kind, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=hidden, **settings)
    assert_agrees(g, outputs, dims={"steps": (1, 9)}, at=[{"steps": 4}, {"steps": 7}])


def test_a_recurrent_layer_that_is_large_enough_for_threads():
    g = Builder()
    weights = g.weights(1, 512, 8), g.weights(1, 512, 128, scale=0.1)
    assert_agrees(g, g.LSTM(g.input(6, 4, 8), *weights, hidden_size=128))


@pytest.mark.parametrize("kind", GATES)
def test_directions_too_large_to_run_together_keep_their_own_lengths_and_states(kind):
    g, hidden = Builder(), 260
    rows = GATES[kind] * hidden
    inputs = [g.input(5, 2, 3), g.weights(2, rows, 3), g.weights(2, rows, hidden, scale=0.05)]
    inputs += [g.weights(2, 2 * rows), g.input(2, dtype="int32", values=[5, 2])]
    settings = {"hidden_size": hidden, "direction": "bidirectional"}
    outputs = g.node(kind, *inputs, g.input(2, 2, hidden), outputs=2 + (kind == "LSTM"), **settings)
    assert_agrees(g, outputs)


def test_transposed_convolutions():
    g = Builder()
    image, line = g.input(2, 4, 5, 6), g.input(1, 4, 7)
    assert_agrees(
        g,
        g.ConvTranspose(image, g.weights(4, 3, 4, 4), g.weights(3), strides=[2, 2], pads=[1] * 4),
        g.ConvTranspose(
            image,
            g.weights(4, 3, 3, 2),
            strides=[3, 2],
            dilations=[2, 1],
            group=2,
            pads=[4, 0, 1, 1],
            output_padding=[2, 1],
        ),
        g.ConvTranspose(image, g.weights(4, 1, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
        g.ConvTranspose(image, g.weights(4, 2, 1, 1), strides=[2, 3]),
        g.ConvTranspose(line, g.weights(4, 2, 16), strides=[8], pads=[4, 4]),
        g.ConvTranspose(line, g.weights(4, 2, 3), strides=[2], output_shape=[14]),
    )


def test_resizing():
    g = Builder()
    x = g.input(1, 2, 15, 9)
    modes = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
    assert_agrees(
        g,
        [
            g.Resize(x, "", [1, 1, 0.6, 1.7], mode=mode, coordinate_transformation_mode=transform)
            for mode, transform in zip(
                ("linear", "nearest", "cubic", "nearest"), modes, strict=True
            )
        ],
        g.Resize(x, "", [1.0, 1, 2, 3]),
        g.Resize(x, "", "", [4, 3], axes=[2, 3], mode="cubic", antialias=1, exclude_outside=1),
        g.Resize(x, "", g.input(4, values=[1, 1, 2, 0.5]), mode="linear"),
    )


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_the_forms_of_old_opsets(opset):
    g = Builder(opset)
    x, scales = g.input(1, 2, 4, 6), [1, 1, 2.0, 1.5]
    if opset == 7:
        resized = g.Upsample(x, scales=scales, mode="linear")
    else:
        resized = g.node("Upsample" if opset == 9 else "Resize", x, scales)
    assert_agrees(
        g,
        resized,
        g.Softmax(x, axis=2),
        g.Clip(x, min=-0.2),
        g.Pad(x, pads=[0, 0, 1, -1, 0, 0, 2, 0], value=3.0),
        g.Split(x, axis=3, split=[1, 5], outputs=2),
        g.Slice(x, starts=[-3], ends=[99], axes=[2]) if opset < 10 else g.Slice(x, [1], [3], [3]),
    )


def test_an_opset_before_7_is_upgraded():
    g = Builder(6)
    model = g.model(g.Add(g.input(2, 3), g.constant([1.0, 2, 3]), broadcast=1))
    (y,) = tunebook.compile(model, check=False)(np.ones((2, 3), "float32")).values()
    assert y.tolist() == [[2, 3, 4]] * 2


def test_gathers_scatters_and_regions():
    g = Builder()
    x, places = g.input(4, 5, 3), g.input(2, 2, dtype="int64", values=[[1, -1], [-4, 2]])
    along = g.indices(4, 2, 3, below=5)
    regions = g.input(3, 4, values=[[0, 0, 9, 9], [2.5, 1, 4, 7], [-3, 5, 20, 6]])
    images, which = g.input(2, 3, 6, 6), g.indices(3, below=2)
    cells = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    assert_agrees(
        g,
        g.GatherND(x, places),
        g.GatherND(x, g.indices(4, 2, 1, below=5), batch_dims=1),
        g.ScatterND(x, places, g.input(2, 3), reduction="max"),
        g.ScatterElements(x, along, g.input(4, 2, 3), axis=1, reduction="add"),
        g.RoiAlign(images, regions, which, **cells),
        g.RoiAlign(images, regions, which, mode="max", sampling_ratio=2, **cells),
    )


def test_sorting_and_sizes_that_depend_on_the_data():
    g = Builder()
    x = g.input(3, 40)
    coarse = g.Round(g.Mul(x, 4.0))
    found = g.NonZero(g.Greater(x, 0.5))
    rows = g.Gather(g.weights(40, 24), g.Gather(found, 1))
    assert_agrees(
        g,
        g.TopK(coarse, [17], outputs=2),
        g.Unique(coarse, sorted=0, outputs=4),
        g.Relu(g.MatMul(rows, g.weights(24, 16))),
        g.NonZero(g.Greater(x, 5.0)),
        g.Reshape(x, g.input(3, dtype="int64", values=[0, -1, 8])),
        g.Slice(x, g.input(1, dtype="int64", values=[-7]), [99], [1]),
    )


def test_fourier_transforms():
    g = Builder()
    signal, pairs = g.input(2, 50, 1), g.input(2, 12, 2)
    assert_agrees(
        g,
        g.DFT(pairs),
        g.DFT(pairs, 16, inverse=1),
        g.DFT(signal, onesided=1),
        g.STFT(signal, 7, g.weights(16)),
    )


def test_einsum():
    g = Builder()
    a, b, c = g.input(2, 3, 4), g.input(1, 4, 5), g.input(5, 5)
    equations = {"...ij,...jk": (a, b), "bij,ajk,kl->lb": (a, b, c), "ii,i->": (c, g.input(5))}
    assert_agrees(g, [g.Einsum(*xs, equation=text) for text, xs in equations.items()])


def test_scalars_and_empty_tensors():
    g = Builder()
    x, none = g.input(3, 4), g.input(3, 0)
    mean = g.ReduceMean(x, keepdims=0)
    assert_agrees(
        g,
        g.Add(mean, g.input()),
        g.Concat(none, x, g.Slice(x, [2], [2], [1]), axis=1),
        g.MatMul(none, g.weights(0, 5)),
        g.Relu(none),
        g.ReduceSum(none, [1]),
    )


def test_a_float16_sum_is_made_in_float32():
    g = Builder()
    x = g.input(2, 4096, dtype="float16", values=np.ones)
    ones = g.constant(np.ones((4096, 16), "float16"))
    compiled = assert_agrees(g, g.MatMul(x, ones), g.ReduceSum(x, [1]), tolerance=1e-3)
    assert all((y == 4096).all() for y in compiled(g.feeds()).values())


def test_quantising_and_dequantising():
    g = Builder()
    x, nibbles = g.input(4, 64), g.rng.integers(-8, 8, (64, 6)).astype(ml_dtypes.int4)
    scales, zeros = g.constant([0.01, 0.02, 0.005, 0.1]), g.constant([0, 9, -9, 100], "int8")
    narrow = g.QuantizeLinear(x, 0.1, g.constant(np.array(1, ml_dtypes.int4)))
    blocks = g.DequantizeLinear(g.constant(nibbles), g.weights(4, 6), axis=0, block_size=16)
    assert_agrees(
        g,
        g.QuantizeLinear(x, scales, zeros, axis=0),
        g.QuantizeLinear([0.5, 1.5, 2.5, -0.5, 300], g.input(values=1)),
        g.DequantizeLinear(narrow, 0.1),
        g.MatMul(x, blocks),
        g.DynamicQuantizeLinear(x, outputs=3),
    )


def test_quantised_operators_are_within_one_step():
    g = Builder(17)

    def operand(*shape):
        return g.input(*shape, dtype="uint8"), 0.02, g.constant(121, "uint8")

    def weights(*shape, channels):
        scales = g.constant(g.rng.uniform(0.001, 0.004, channels), "float32")
        return g.weights(*shape, dtype="int8"), scales, g.constant([0] * channels, "int8")

    result, image, rows = (0.05, g.constant(130, "uint8")), operand(1, 8, 6, 6), operand(5, 24)
    bias = g.weights(8, dtype="int32")
    assert_agrees(
        g,
        g.QLinearConv(*image, *weights(8, 8, 3, 3, channels=8), *result, bias, pads=[1] * 4),
        g.QLinearConv(*image, *weights(8, 1, 3, 3, channels=8), *result, group=8, strides=[2, 2]),
        g.QLinearMatMul(*rows, *weights(24, 8, channels=8), *result),
        g.ms("QGemm", *rows, *weights(8, 24, channels=8), bias, *result, transB=1),
        g.ms("QLinearAdd", *rows, *operand(24), *result),
        g.ms("QLinearMul", *rows, *operand(5, 1), *result),
        g.ms("QLinearSigmoid", *rows, *result),
        g.ms("QLinearLeakyRelu", *rows, *result, alpha=0.1),
        g.ms("QLinearSoftmax", *rows, 1 / 256, g.constant(0, "uint8"), opset=13),
        g.ms("QLinearAveragePool", *image, *result, kernel_shape=[3, 3], pads=[1] * 4),
        g.ms("QLinearGlobalAveragePool", *image, *result),
        g.ms("QLinearConcat", *result, *rows, *operand(2, 24), axis=0),
        g.ms("DynamicQuantizeMatMul", g.input(5, 24), *weights(24, 8, channels=8), g.weights(8)),
        steps=1,
    )


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_weights_in_blocks(bits, has_zeros):
    g, depth, columns, blocks = Builder(), 80, 24, 3
    packed = g.weights(columns, blocks, 32 * bits // 8, dtype="uint8")
    zeros = g.weights(columns, -(-blocks * bits // 8), dtype="uint8") if has_zeros else ""
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    operands = g.input(2, 3, depth), packed, g.weights(columns, blocks), zeros, ""
    table = g.weights(9, 64 * bits // 8, dtype="uint8")
    lookup = table, g.indices(2, 3, below=9), g.weights(9, 2)
    assert_agrees(
        g,
        g.ms("MatMulNBits", *operands, g.weights(columns), **sizes),
        g.ms("GatherBlockQuantized", *lookup, bits=bits, block_size=32),
    )


def test_microsofts_fused_operators():
    g = Builder()
    x, skip, vector = g.input(2, 5, 16), g.input(2, 5, 16), lambda: g.weights(16)
    mask = g.input(2, 5, dtype="int32", values=[[1] * 5, [1, 1, 0, 0, 0]])
    ids = g.indices(2, 5, below=9, dtype="int32"), g.indices(2, 5, below=2, dtype="int32")
    tables = g.weights(9, 16), g.weights(7, 16), g.weights(2, 16)
    layer = g.ms("SkipLayerNormalization", x, skip, vector(), vector(), vector(), outputs=4)
    simple = g.ms("SkipSimplifiedLayerNormalization", x, skip, vector(), outputs=4)
    image = g.input(1, 3, 5, 5)
    assert_agrees(
        g,
        [layer[0], layer[3], simple[0], simple[3], g.SimplifiedLayerNormalization(x, vector())],
        g.ms("EmbedLayerNormalization", *ids, *tables, vector(), vector(), mask, outputs=2),
        [g.ms(name, x, vector()) for name in ("BiasGelu", "FastGelu")],
        [g.ms(name, x) for name in ("Gelu", "QuickGelu")],
        g.ms("FusedMatMul", x, skip, transB=1, alpha=0.5),
        g.ms("FusedGemm", g.input(3, 16), g.weights(16, 4), g.weights(4), activation="Relu"),
        g.ms(
            "FusedConv", image, g.weights(4, 3, 3, 3), activation="Clip", activation_params=[0.0, 1]
        ),
    )


def test_microsofts_attention():
    g, heads = Builder(), {"num_heads": 2}
    x, weights, bias = g.input(2, 4, 16), g.weights(16, 48), g.weights(48)
    lengths = g.input(2, dtype="int32", values=[4, 2])
    mask = g.input(2, 7, dtype="int32", values=[[1] * 7, [0, 0] + [1] * 5])
    others, past = (g.input(2, 4, 16), g.input(2, 4, 16)), [g.input(2, 2, 3, 8) for _ in "kv"]
    angles = g.weights(9, 4), g.weights(9, 4)
    causal = {"unidirectional": 1, **heads}
    assert_agrees(
        g,
        g.ms("Attention", x, weights, bias, lengths, "", g.input(1, 2, 4, 4), **heads),
        g.ms("Attention", x, weights, bias, mask, g.input(2, 2, 2, 3, 8), outputs=2, **causal),
        g.ms("MultiHeadAttention", x, *others, bias, mask, "", *past, outputs=3, **causal),
        g.ms("MultiHeadAttention", x, *past, scale=0.7, **heads),
        g.ms("RotaryEmbedding", x, g.indices(2, 4, below=9), *angles, interleaved=1),
        g.ms("RotaryEmbedding", x, [3], *angles),
    )


@pytest.mark.parametrize("settings", [{"do_rotary": 1}, {"local_window_size": 3, "softcap": 2.0}])
def test_grouped_queries_from_the_prompt_on(settings):
    g = Builder()
    heads = g.input(1, "new", 64), g.input(1, "new", 32), g.input(1, "new", 32)
    past, mask = [g.input(1, 2, "past", 16) for _ in "kv"], g.input(1, "past + new")
    total = g.Cast(g.Gather(g.Shape(mask), 1), to=6)
    last = g.Reshape(g.Sub(total, g.constant(1, "int32")), [1])
    angles = [g.weights(20, 8), g.weights(20, 8)] * settings.get("do_rotary", 0)
    settings |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    outputs = g.ms("GroupQueryAttention", *heads, *past, last, total, *angles, **settings)
    sizes = [{"past": 0, "new": 5}, {"past": 5, "new": 1}, {"past": 6, "new": 3}]
    assert_agrees(g, outputs, dims={"past": (0, 10), "new": (1, 8)}, at=sizes)


def test_random_tensors_have_the_right_moments_and_differ_between_runs():
    g = Builder()
    x = g.input(20000)
    drawn = g.RandomNormalLike(x, mean=3.0, scale=2.0), g.RandomUniform(shape=[20000], low=-1.0)
    compiled = tunebook.compile(g.model(drawn, g.RandomUniformLike(x, seed=1.0)), check=False)
    first, second = (list(compiled(g.feeds()).values()) for _ in range(2))
    moments = [f(y) for y in first[:2] for f in (np.mean, np.std)]
    np.testing.assert_allclose(moments, [3, 2, 0, 3**-0.5], atol=0.1)
    assert abs(np.corrcoef(first[0], first[1])[0, 1]) < 0.05
    assert [np.array_equal(a, b) for a, b in zip(first, second, strict=True)] == [
        False,
        False,
        True,
    ]


def test_a_local_function_may_have_a_standard_name_and_take_attributes():
    g = Builder()
    inner = helper.make_node("LeakyRelu", ["a"], ["b"])
    inner.attribute.append(helper.make_attribute_ref("alpha", 1))
    inner.attribute[0].ref_attr_name = "slope"
    opsets = [helper.make_opsetid("", g.opset)]
    g.functions.append(
        helper.make_function("mine", "Relu", ["a"], ["b"], [inner], opsets, ["slope"])
    )
    assert_agrees(g, g.Relu(g.input(3, 4), domain="mine", slope=0.5))


def test_sequences_of_known_length():
    g = Builder()
    x = g.input(6, 4)
    parts = g.SequenceInsert(g.SplitToSequence(x, 2), g.Neg(x), 1)
    assert_agrees(g, g.ConcatFromSequence(g.SequenceErase(parts), axis=0), g.SequenceAt(parts, -1))


def test_the_first_few_of_some_places_index_the_rows_that_are_left():
    g = Builder()
    rows = g.Compress(g.input(40, 4), g.input(40, dtype="bool"), axis=0)
    places = g.Reshape(g.NonZero(g.Greater(g.ReduceMax(rows, [1], keepdims=0), 0.5)), [-1])
    assert_agrees(g, g.Gather(rows, g.Slice(places, [0], [5])))


def test_remainders_of_floats_and_floats_that_do_not_fit_their_new_type():
    g = Builder()
    x = g.Mul(g.input(5, 40), 300.0)
    assert_agrees(g, g.Mod(x, g.input(40), fmod=1), g.Cast(x, to=onnx.TensorProto.UINT8))
