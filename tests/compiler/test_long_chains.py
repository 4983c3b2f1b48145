"""A chain of element-wise operators must not give formulas that double at each step."""

import pytest
import tvm
from onnx_support import Builder, assert_agrees

import tunebook
from tunebook._ir.analysis import find
from tunebook._schedules.backends import default_schedule
from tunebook._tvm import targets
from tunebook._tvm.workloads import normalize

STEPS = {
    "tanh": lambda g, x: g.Tanh(x),
    "logistic map": lambda g, x: g.Add(x, g.Mul(0.1, g.Sub(g.Mul(x, x), x))),
    "choice": lambda g, x: g.Where(g.Less(x, 0.0), g.Neg(x), g.Sub(x, 0.3)),
    "regrouping": lambda g, x: g.Reshape(g.Transpose(g.Reshape(x, [3, 32])), [4, 24]),
}


@pytest.mark.parametrize("name", STEPS)
def test_no_kernel_of_a_long_chain_has_a_large_formula(name):
    g, target = Builder(), targets.resolve(None)
    x = g.input(4, 24)
    for _ in range(24):
        x = STEPS[name](g, x)
    functions = tunebook.prepare(g.model(x)).functions.values()
    kernels = [func for func in functions if isinstance(func, tvm.tirx.PrimFunc)]
    assert kernels
    for func in kernels:
        assert len(find(default_schedule(normalize(func), target).mod, tvm.ir.TensorLoad)) <= 1500
    assert_agrees(g, x)
