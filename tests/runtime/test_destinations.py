"""A call writes its outputs into the caller's arrays."""

import numpy as np
import pytest
import tvm
from tvm import te

import tunebook
from tunebook import TunebookError

X = np.arange(4096, dtype="float32")


@pytest.fixture(scope="module")
def model():
    x = te.placeholder(X.shape, name="x")
    flipped = te.compute(X.shape, lambda i: x[X.size - 1 - i], "flipped")
    doubled = te.compute(X.shape, lambda i: 2 * x[i], "doubled")
    return tunebook.compile(te.create_prim_func([x, flipped, doubled]), threads=2)


def aligned(offset=0):
    memory = np.zeros(2 * X.size + 32, "float32")
    return memory[-memory.ctypes.data % 64 // 4 + offset :]


@pytest.mark.parametrize(
    "make",
    [
        lambda: aligned()[: X.size],
        lambda: aligned(1)[: X.size],
        lambda: aligned()[: 2 * X.size : 2],
    ],
    ids=["aligned", "misaligned", "strided"],
)
def test_any_arrays_are_filled_and_returned_and_later_calls_leave_them(model, make):
    flipped, doubled, alone = make(), make(), make()
    results = model(X, out=[flipped, doubled])
    other = model(x=X, out={"doubled": alone})
    model(-X)

    assert results["flipped"] is flipped
    assert other["doubled"] is alone
    np.testing.assert_array_equal([flipped, other["flipped"]], [X[::-1]] * 2)
    np.testing.assert_array_equal([doubled, alone], [2 * X] * 2)


def test_aligned_arrays_take_no_memory_of_the_model():
    x = te.placeholder(X.shape, name="x")
    model = tunebook.compile(te.create_prim_func([x, te.compute(X.shape, lambda i: x[i] + 1)]))
    tensor = tvm.runtime.tensor(np.zeros_like(X))
    model(X, out=tensor)
    np.testing.assert_array_equal(tensor.numpy(), X + 1)
    assert model._model._executable.held_bytes() == 0


def test_an_input_may_take_an_output(model):
    x = aligned()[: X.size]
    x[:] = X
    np.testing.assert_array_equal(model(x, out={"flipped": x})["doubled"], 2 * X)
    np.testing.assert_array_equal(x, X[::-1])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (X.copy(), "one array for each output; the model gives flipped, doubled"),
        ({"sum": X.copy()}, "there is no output 'sum'"),
        ({"doubled": X[1:].copy()}, r"float32 \[4096\], not float32 \[4095\]"),
        ({"doubled": X.astype("int32")}, "not int32"),
        ({"doubled": np.broadcast_to(X, X.shape)}, "read-only"),
        ({"doubled": list(X)}, "not list"),
        ([X.copy()] * 2, "overlap"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(model, out, message):
    with pytest.raises(TunebookError, match=message):
        model(X, out=out)
