"""Small random graphs agree with ONNX Runtime, with the rewrites and without.

To add a pattern, write a function under ``@layer``. It gets the graph, the value so far and a
``random.Random``, and returns the name of the next value, or None if it does not suit this one.
For a longer search: ``RANDOM_GRAPHS=500 pytest tests/frontend/test_random_graphs.py``.
"""

import math
import os
import random
from dataclasses import dataclass
from unittest import mock

import onnx
from hypothesis import given, note, settings
from hypothesis import strategies as st
from onnx_support import Builder, assert_agrees, session

from tunebook._dispatch.graph_choices import GraphChoices

EXAMPLES = int(os.environ.get("RANDOM_GRAPHS", 6))
RANGES = {"batch": (1, 4), "height": (5, 21), "width": (6, 19)}
LAYERS = {}


@dataclass
class Value:
    name: str
    #: The sizes, with None for one that varies, and the least that each can be.
    shape: tuple
    least: tuple
    #: The value before this one.
    earlier: "Value | None"

    @property
    def rank(self):
        return len(self.shape)

    @property
    def channels(self):
        """The size of axis 1, if it is fixed and has a batch before it and an image after it."""
        return self.shape[1] if 3 <= self.rank <= 5 else None

    @property
    def is_small(self):
        return math.prod(size or 20 for size in self.shape) < 20_000


def layer(make):
    LAYERS[make.__name__] = make
    return make


def window(x, r):
    sizes = [r.choice([n for n in (1, 2, 3, 3) if n <= least]) for least in x.least[2:]]
    return {
        "kernel_shape": sizes,
        "strides": [r.choice([1, 1, 2]) for _ in sizes],
        "pads": [r.randrange(size) for size in sizes * 2],
    }


@layer
def convolution(g, x, r):
    if x.channels:
        groups, settings = r.choice([1, 1, x.channels]), window(x, r)
        filters = groups * r.choice([1, 2] if groups > 1 else [1, 3, 8, 16, 20])
        shape = filters, x.channels // groups, *settings["kernel_shape"]
        weights = g.weights(*shape, scale=2 / math.sqrt(math.prod(shape[1:])))
        bias = g.weights(filters) if r.random() < 0.7 else ""
        return g.Conv(x.name, weights, bias, group=groups, **settings)
    return None


@layer
def transposed_convolution(g, x, r):
    if x.channels and x.is_small:
        size, steps = r.choice([2, 3]), [r.choice([1, 2])] * (x.rank - 2)
        weights = g.weights(x.channels, r.choice([2, 8]), *[size] * len(steps), scale=0.3)
        return g.ConvTranspose(x.name, weights, strides=steps)
    return None


@layer
def pooling(g, x, r):
    return x.channels and g.node(r.choice(["MaxPool", "AveragePool"]), x.name, **window(x, r))


@layer
def squeeze_and_excite(g, x, r):
    pooled = x.channels and g.node(r.choice(["GlobalAveragePool", "GlobalMaxPool"]), x.name)
    return pooled and g.Mul(x.name, g.Sigmoid(pooled))


@layer
def resize(g, x, r):
    if x.rank == 4 and x.is_small:
        scales = [1.0, 1.0, *(r.choice([2.0, 1.5] + [0.5] * (n > 3)) for n in x.least[2:])]
        return g.Resize(x.name, "", scales, mode=r.choice(["nearest", "linear"]))
    return None


@layer
def activation(g, x, r):
    return g.node(r.choice(["Relu", "Tanh", "Gelu", "HardSwish", "LeakyRelu", "Elu"]), x.name)


@layer
def broadcast(g, x, r):
    shape = [size if size and r.random() < 0.5 else 1 for size in x.shape[r.randint(0, x.rank) :]]
    operands = r.sample([x.name, g.weights(*shape, scale=1)], 2)
    return g.node(r.choice(["Add", "Sub", "Mul", "Max"]), *operands)


@layer
def residual(g, x, r):
    is_alike = x.earlier and x.earlier.shape == x.shape and all(x.shape)
    return g.node(r.choice(["Add", "Sum"]), x.name, x.earlier.name if is_alike else g.Tanh(x.name))


@layer
def channel_normalization(g, x, r):
    if not x.channels:
        return None
    scale, bias, mean = (g.weights(x.channels, scale=1) for _ in range(3))
    if r.random() < 0.5:
        return g.InstanceNormalization(x.name, scale, bias, epsilon=0.01)
    return g.BatchNormalization(x.name, scale, bias, mean, [0.7] * x.channels)


@layer
def layer_normalization(g, x, r):
    shape = x.shape[(axis := r.randrange(x.rank)) :]
    if all(shape):
        weights = g.weights(*shape, scale=1), g.weights(*shape)
        return g.LayerNormalization(x.name, *weights, axis=axis, epsilon=0.01)
    return None


@layer
def softmax(g, x, r):
    return g.Mul(g.node(r.choice(["Softmax", "LogSoftmax"]), x.name, axis=r.randrange(x.rank)), 3.0)


@layer
def reduction(g, x, r):
    axes = r.sample(range(x.rank), r.randint(1, min(x.rank, 2)))
    kind, keep = r.choice(["ReduceMean", "ReduceMax", "ReduceL2"]), len(axes) == x.rank
    if keep or r.random() < 0.5:
        return g.Add(x.name, g.node(kind, x.name, axes))
    return g.node(kind, x.name, axes, keepdims=0)


@layer
def dense(g, x, r):
    depth, width = x.shape[-1], r.choice([1, 5, 16, 24])
    if depth and (x.rank > 1 or width > 1):
        product = g.MatMul(x.name, g.weights(depth, width, scale=2 / math.sqrt(depth)))
        return g.Add(product, g.weights(width))
    return None


@layer
def attention(g, x, r):
    if x.rank >= 2 and (x.shape[-2] or x.least[-2]) < 30 and x.is_small:
        keys = g.Transpose(x.name, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return g.MatMul(g.Softmax(g.Mul(g.MatMul(g.Tanh(x.name), keys), 0.1)), x.name)
    return None


@layer
def transpose(g, x, r):
    return g.Transpose(x.name, perm=r.sample(range(x.rank), x.rank))


@layer
def merge_axes(g, x, r):
    if x.rank < 2:
        return None
    axis = r.randrange(x.rank - 1)
    before, after = g.Shape(x.name, end=axis), g.Shape(x.name, start=axis + 2)
    return g.Reshape(x.name, g.Concat(before, [-1], after, axis=0))


@layer
def split_axis(g, x, r):
    axis = r.randrange(x.rank)
    if x.rank < 6:
        factor = next(n for n in (3, 2, 1) if (x.shape[axis] or 1) % n == 0)
        rest = g.Div(g.Gather(shape := g.Shape(x.name), [axis]), [factor])
        before, after = g.Slice(shape, [0], [axis]), g.Slice(shape, [axis + 1], [9])
        return g.Reshape(x.name, g.Concat(before, [factor], rest, after, axis=0))
    return None


@layer
def concatenate(g, x, r):
    return x.is_small and g.Concat(x.name, g.Neg(x.name), axis=r.randrange(-x.rank, x.rank))


@layer
def gate(g, x, r):
    axes = [axis for axis, size in enumerate(x.shape) if size and size % 2 == 0]
    if axes:
        first, second = g.Split(x.name, outputs=2, num_outputs=2, axis=r.choice(axes))
        return g.Mul(first, g.Sigmoid(second))
    return None


@layer
def slice_of(g, x, r):
    axis = r.randrange(x.rank)
    start, end, step = r.choice([(1, 2**31, 1), (0, -1, 2), (-1, -(2**31), -1)])
    return x.least[axis] > 1 and g.Slice(x.name, [start], [end], [axis], [step])


@layer
def pad(g, x, r):
    widths = [r.randrange(min(size, 2)) for size in x.least * 2]
    return x.is_small and g.Pad(x.name, widths, mode=r.choice(["constant", "reflect", "edge"]))


@layer
def copies_before_a_convolution(g, x, r):
    if x.rank != 4 or not x.is_small or not x.channels:
        return None
    wide = g.Conv(x.name, g.weights(32, x.channels, 1, 1))
    joined = g.Concat(g.Slice(wide, [r.choice([0, 5, 16])], [99], [1]), g.Tanh(wide), axis=1)
    joined = (
        g.Slice(joined, [-48], [99], [1])
        if r.random() < 0.5
        else g.Concat(wide, g.Slice(wide, [16], [32], [1]), axis=1)
    )
    copied = r.choice(
        [g.Pad(joined, [0, 0, 1, 2, 0, 0, 0, 1]), g.Resize(joined, "", [1.0, 1, 2, 2]), joined]
    )
    return g.Conv(
        copied, g.weights(16, 48, 3, 3, scale=0.1), pads=[1] * 4, strides=[r.choice([1, 2])] * 2
    )


@layer
def norm_as_a_chain(g, x, r):
    centred = g.Sub(x.name, g.ReduceMean(x.name, [-1])) if r.random() < 0.5 else x.name
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 0.01)))


@layer
def projected_heads(g, x, r):
    if x.rank != 3 or not x.shape[-1]:
        return None

    def heads(*order):
        projected = g.MatMul(x.name, g.weights(x.shape[-1], 12, scale=1 / math.sqrt(x.shape[-1])))
        return g.Transpose(g.Reshape(projected, [0, 0, 2, 6]), perm=order)

    return g.MatMul(g.Softmax(g.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1))), heads(0, 2, 1, 3))


def build(sizes, channels, steps, ranges):
    """Return a graph that begins with a convolution, and its output."""
    g = Builder()
    ends = [{name: pick(limits) for name, limits in ranges.items()} for pick in (min, max)]

    def measured(name, earlier):
        reference = session(g.model(name))
        low, high = (reference.run(None, g.feeds(**sizes))[0].shape for sizes in ends)
        shape = tuple(a if a == b else None for a, b in zip(low, high, strict=True))
        return Value(name, shape, low, earlier)

    x = measured(g.input(sizes[0], channels, *sizes[1:]), None)
    for name, seed in steps:
        if result := LAYERS[name](g, x, random.Random(seed)):
            x = measured(result, x)
    note(onnx.printer.to_text(onnx.helper.make_graph(g.nodes, "nodes", [], [])))
    return g, x.name


@st.composite
def graphs(draw, is_ranged=False):
    """Draw a graph, its output, and the options of ``assert_agrees`` that give its sizes."""
    seeds = st.integers(0, 2**16)
    steps = [("convolution", draw(seeds))]
    names = st.sampled_from([*LAYERS, *["convolution"] * 3])
    steps += draw(st.lists(st.tuples(names, seeds), min_size=4, max_size=10))
    axes = list(RANGES)[: draw(st.sampled_from([3, 3, 2]))]
    ranged = draw(st.lists(st.sampled_from(axes), min_size=1, unique=True)) if is_ranged else []
    sizes = [name if name in ranged else draw(st.integers(*RANGES[name])) for name in axes]
    ranges = {name: RANGES[name] for name in ranged}
    points = st.fixed_dictionaries({name: st.integers(*ends) for name, ends in ranges.items()})
    at = draw(st.lists(points, min_size=3, max_size=3)) if is_ranged else [{}]
    channels = draw(st.sampled_from([3, 1, 8, 16]))
    return *build(sizes, channels, steps, ranges), {"dims": ranges, "at": at}


def any_options(seed):
    """Have each choice about the graph made at random, as measuring might make it."""
    r = random.Random(seed)
    return mock.patch.object(
        GraphChoices, "__call__", lambda _, q: q.default if q.layer else r.choice(list(q.costs))
    )


@settings(max_examples=EXAMPLES)
@given(graphs(), st.integers(0, 99))
def test_a_graph_agrees_with_the_rewrites_and_without(graph, seed):
    g, output, sizes = graph
    for rewrite in (True, False):
        with any_options(seed):
            assert_agrees(g, output, **sizes, rewrite=rewrite)


@settings(max_examples=EXAMPLES // 2)
@given(graphs(is_ranged=True), st.sampled_from([True, True, False]), st.integers(0, 99))
def test_a_graph_with_ranges_agrees_at_any_sizes(graph, rewrite, seed):
    g, output, sizes = graph
    with any_options(seed):
        assert_agrees(g, output, **sizes, rewrite=rewrite)
