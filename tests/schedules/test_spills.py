"""A default's sums stay in the 16 registers of AVX2. On the stack they cost up to half again."""

import re

import numpy as np
import pytest
import tvm
from foreign_kernels import assembly_of, only_kernel, runs_here
from onnx_support import Builder

TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
#: A store of a vector register to the stack.
SPILL = re.compile(r"%ymm\d+, -?\d*\(%r[sb]p\)")


def innermost_loops(assembly):
    """Yield the runs of instructions that end with a jump back to their own start."""
    for label, body in re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)+)", assembly, re.MULTILINE):
        loop, jump, _ = body.partition(f"\t{label}\n")
        if jump:
            yield loop


@pytest.mark.parametrize("rows", [3, 9, 50, 98])
def test_a_product_keeps_its_tile_off_the_stack(rows):
    rng, g = np.random.default_rng(0), Builder()
    data, weights = (rng.random(shape, "float32") for shape in ((rows, 96), (96, 160)))
    product = g.MatMul(g.input(rows, 96), g.constant(weights))
    kernel, arguments = only_kernel(g.model(product), TARGET, data)

    sums = [loop for loop in innermost_loops(assembly_of(kernel)) if "vfmadd" in loop]
    assert sums
    assert not any(SPILL.search(loop) for loop in sums)
    if runs_here(TARGET):
        tensors = [tvm.runtime.tensor(array) for array in arguments]
        kernel(*tensors)
        np.testing.assert_allclose(tensors[-1].numpy(), data @ weights, rtol=1e-5)


def test_a_depthwise_convolution_keeps_its_window_off_the_stack():
    g, channels, size = Builder(), 144, 30
    image = g.Transpose(g.input(1, size, size, channels), perm=[0, 3, 1, 2])
    filtered = g.Conv(image, g.weights(channels, 1, 3, 3), group=channels)
    model = g.model(g.Transpose(filtered, perm=[0, 2, 3, 1]))
    kernel, _ = only_kernel(model, TARGET, None)

    spills = SPILL.findall(assembly_of(kernel))
    assert len(spills) < 9, "a tile that fits spills less than once for each of the nine taps"
