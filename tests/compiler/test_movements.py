"""Chains of operators that only move elements fuse into one formula, which must stay exact.

For a longer search: ``MOVEMENTS=100 pytest tests/compiler/test_movements.py``.
"""

import math
import os
import random

import numpy as np
import pytest
from onnx_support import Builder, assert_agrees


def rolled(g, x, axis, cut, size):
    parts = g.Slice(x, [cut], [size], [axis]), g.Slice(x, [0], [cut], [axis])
    return g.Concat(*parts, axis=axis)


def regrouped(shape, r):
    sizes, rest = [], math.prod(shape)
    for _ in range(r.randrange(1, 4)):
        sizes.append(r.choice([n for n in range(1, 17) if rest % n == 0]))
        rest //= sizes[-1]
    return r.sample([*sizes, rest], len(sizes) + 1)


def moved(g, x, shape, r):
    axis, new = r.randrange(len(shape)), list(shape)
    size, kind = shape[axis], r.choice("rrrttsspfoo")
    if kind == "t":
        order = r.sample(range(len(shape)), len(shape))
        return g.Transpose(x, perm=order), [shape[a] for a in order]
    if kind == "s" and size > 2:
        start, step = r.randrange(size // 2), r.choice([1, 1, 2])
        new[axis] = len(range(start, size, step))
        return g.Slice(x, [start], [size], [axis], [step]), new
    if kind == "p" and size > 2:
        widths, mode = [r.randrange(3), r.randrange(3)], r.choice(["constant", "reflect", "wrap"])
        new[axis] += sum(widths)
        return g.Pad(x, widths, "", [axis], mode=mode), new
    if kind == "f":
        return g.Slice(x, [size], [-size - 1], [axis], [-1]), new
    if kind == "o" and size > 1:
        return rolled(g, x, axis, r.randrange(1, size), size), new
    new = regrouped(shape, r)
    return g.Reshape(x, new), new


@pytest.mark.parametrize("seed", range(int(os.environ.get("MOVEMENTS", 1))))
def test_random_chains(seed):
    g, r, results = Builder(), random.Random(seed), []
    for _ in range(12):
        shape = [r.choice([4, 6, 8, 12]), r.choice([6, 9, 16]), r.choice([5, 8, 12, 20])]
        x = g.input(*shape)
        for _ in range(r.randrange(3, 8)):
            x, shape = moved(g, x, shape, r)
        results.append(x)
    assert_agrees(g, results, tolerance=0)


@pytest.mark.parametrize("channels", [20, 32])
def test_windows_are_merged_and_rolled_back_as_in_a_swin_transformer(channels):
    g = Builder()
    windows = g.Reshape(g.input(9, 64, channels), [1, 3, 3, 8, 8, channels])
    image = g.Reshape(g.Transpose(windows, perm=[0, 1, 3, 2, 4, 5]), [1, 24, 24, channels])
    image = rolled(g, rolled(g, image, 1, 20, 24), 2, 20, 24)
    assert_agrees(g, g.Reshape(image, [1, 576, channels]), tolerance=0)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_long_signal_is_padded_from_itself(mode):
    g = Builder()
    x = g.input(1, 12800, 32, values=lambda shape: np.arange(math.prod(shape)).reshape(shape))
    assert_agrees(g, g.Pad(x, [6, 3], "", [1], mode=mode), tolerance=0)
