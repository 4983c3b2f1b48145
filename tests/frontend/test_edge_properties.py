"""Drawn operators on extremes, NaN, infinities, ties, flat and empty data, beside ONNX Runtime.

Set EDGE_GRAPHS for more graphs of each type.
"""

import os

import numpy as np
import pytest
from onnx import helper
from onnx_support import Builder, session

import tunebook

GRAPHS, CHAINS, COLUMNS = int(os.environ.get("EDGE_GRAPHS", "2")), 14, 19


def cast(g, x, *dtypes):
    for dtype in dtypes:
        x = g.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return x


def unary(*names, **attributes):
    return {n: lambda g, x, y, c, n=n: g.node(n, x, **attributes) for n in names}


def binary(*names):
    forms = {"": lambda x, y, c: (x, y), " itself": lambda x, y, c: (x, x)}
    forms |= {" constant": lambda x, y, c: (x, c), " of a constant": lambda x, y, c: (c, x)}
    return {
        n + form: lambda g, *values, n=n, pick=pick: g.node(n, *pick(*values))
        for n in names
        for form, pick in forms.items()
    }


def choices(*names):
    """Each comparison, and its negation, picks one of two values."""
    tests = binary(*names)
    tests |= {f"not {n}": lambda g, *v, test=test: g.Not(test(g, *v)) for n, test in tests.items()}
    return {
        f"where {n}": lambda g, x, y, c, test=test: g.Where(test(g, x, y, c), x, y)
        for n, test in tests.items()
    }


COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# These give the same bits everywhere, so others may follow them. They then fuse, which is where
# TVM's simplifier sees its chances.
EXACT_FLOAT = {
    **unary("Abs", "Neg", "Relu", "Floor", "Ceil", "Round", "Sign"),
    **binary("Add", "Sub", "Min", "Max"),
    **choices(*COMPARISONS),
    "there and back": lambda g, x, y, c: g.Sub(g.Add(x, y), y),
    "clip": lambda g, x, y, c: g.Clip(x, 0.0, 6.0),
    "truth": lambda g, x, y, c: cast(g, x, "bool", "float32"),
    "bfloat16": lambda g, x, y, c: cast(g, x, "bfloat16", "float32"),
    "is nan": lambda g, x, y, c: g.Where(g.IsNaN(x), y, x),
    "is inf": lambda g, x, y, c: g.Where(g.IsInf(x), y, x),
}
LAST_FLOAT = {
    **unary("Exp", "Log", "Sqrt", "Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "Elu", "Selu"),
    **unary("Celu", "HardSigmoid", "HardSwish", "LeakyRelu", "ThresholdedRelu", "Atan"),
    **binary("Mul", "PRelu", *COMPARISONS),
    "flat LeakyRelu": lambda g, x, y, c: g.LeakyRelu(x, alpha=0.0),
    "Div": lambda g, x, y, c: g.Div(x, g.Abs(y)),
    "Div constant": lambda g, x, y, c: g.Div(x, c),
    "TopK": lambda g, x, y, c: g.TopK(x, [5], outputs=2)[0],
    "smallest": lambda g, x, y, c: g.TopK(x, [5], largest=0, outputs=2)[1],
    "CumSum": lambda g, x, y, c: g.CumSum(x, 1),
}
EXACT_INTEGER = {
    **unary("Abs", "Neg", "Sign", "BitwiseNot"),
    **binary("Add", "Sub", "Mul", "Min", "Max", "BitwiseXor", "BitwiseAnd"),
    **choices(*COMPARISONS),
    "hash": lambda g, x, y, c: g.Mod(g.Mul(x, c), g.CastLike(10007, x)),
    "remainder": lambda g, x, y, c: g.Mod(g.Add(x, c), g.CastLike(7, x), fmod=0),
    "quotient": lambda g, x, y, c: g.Div(g.Mul(x, g.CastLike(6, x)), g.CastLike(3, x)),
    "narrowed": lambda g, x, y, c: g.CastLike(cast(g, g.Max(x, c), "int8"), x),
    "bytes": lambda g, x, y, c: g.Mul(g.CastLike(cast(g, x, "uint8"), x), c),
}
LAST_INTEGER = {**binary(*COMPARISONS), "CumSum": lambda g, x, y, c: g.CumSum(x, 1)}


def edges(dtype):
    if dtype == "float32":
        largest = np.finfo(dtype).max
        return [np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, 2.5, 257, -20, 90, 2**24, largest, -largest]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return [0, 1, -1, 7, 255, 1000003, high // 3, low, low + 1, high - 1, high]


def data(rng, dtype, rows):
    """Yield flat inputs, and inputs with many ties."""
    values = np.array(edges(dtype), dtype)
    for value in values:
        yield np.full((rows, COLUMNS), value), rng.choice(values, (rows, COLUMNS))
    for _ in range(10):
        yield rng.choice(values, (rows, COLUMNS)), rng.choice(values, (rows, COLUMNS))


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
@pytest.mark.parametrize("number", range(GRAPHS))
def test_chains_of_operators_agree_with_onnx_runtime_on_edge_values(dtype, number):
    rng, g = np.random.default_rng(number), Builder()
    exact, last = (EXACT_FLOAT, LAST_FLOAT) if dtype == "float32" else (EXACT_INTEGER, LAST_INTEGER)
    rows = ("rows", 3)[number % 2]
    x, y = (g.input(rows, COLUMNS, dtype=dtype) for _ in range(2))
    chains, outputs = [], []
    for _ in range(CHAINS):
        names = [*rng.choice(list(exact), rng.integers(4)), rng.choice(list(exact | last))]
        chains.append([(str(name), rng.choice(np.array(edges(dtype), dtype))) for name in names])
        value = x
        for name, constant in chains[-1]:
            value = (exact | last)[name](g, value, y, g.constant(constant, dtype))
        outputs.append(value)
    model, dims = g.model(*outputs), {"rows": (0, 8)} if rows == "rows" else None
    reference, compiled = session(model), tunebook.compile(model, dims=dims, check=False)

    for inputs in [*data(rng, dtype, 3), *(data(rng, dtype, 0) if dims else ())]:
        feeds = dict(zip((x, y), inputs, strict=True))
        results = zip(chains, compiled(feeds).values(), reference.run(None, feeds), strict=True)
        for chain, got, wanted in results:
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, err_msg=str(chain), strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=str(chain), strict=True)
