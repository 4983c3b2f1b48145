import math

import numpy as np
import pytest
import tvm
from onnx_support import Builder, assert_agrees
from tvm import te
from tvm_support import HOST

from tunebook._compiler.passes.vector_math import with_vector_math
from tunebook._schedules.backends import default_schedule

SPECIAL = [0.0, 1e-30, -1e-30, 88.7, 88.8, -200.0, -3e38, np.inf, -np.inf, np.nan]
EXACT = {
    "exp": np.exp,
    "erf": np.vectorize(math.erf),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_stated_accuracy_holds_and_no_library_call_is_left(name):
    spread = [np.linspace(-86, 88, 20_003), np.linspace(-5, 5, 40_003), SPECIAL]
    x = np.concatenate(spread).astype("float32")
    source = te.placeholder(x.shape)
    result = te.compute(x.shape, lambda i: getattr(tvm.tirx, name)(source[i]))
    mod = tvm.IRModule({"main": te.create_prim_func([source, result])})
    built = tvm.tirx.build(with_vector_math(default_schedule(mod, HOST).mod["main"]), HOST)
    out = tvm.runtime.tensor(np.zeros_like(x))

    built(tvm.runtime.tensor(x), out)

    with np.errstate(over="ignore"):
        expected = EXACT[name](x.astype("float64")).astype("float32")
    np.testing.assert_allclose(out.numpy(), expected, rtol=5e-7, atol=2e-38)
    assert not any(call in built.inspect_source("asm") for call in ("expf", "erff", "tanhf"))


def test_a_function_of_a_constant_keeps_its_schedule(caplog):
    g = Builder()
    zeros = g.Mul(g.ConstantOfShape(g.Shape(g.input(1, 96, "n"))), -1.0)
    y = g.Transpose(g.Exp(g.Neg(zeros)), perm=[0, 2, 1])
    assert_agrees(g, y, dims={"n": (1, 50)}, at=[{"n": 7}])
    assert "will be slow" not in caplog.text
