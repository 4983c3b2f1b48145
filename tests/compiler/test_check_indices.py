"""An index that comes from data raises if it is out of range, and only then."""

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm_support import Net, onnx_outputs, run_executable

import tunebook
from tunebook import TunebookError

SIZE = 5
TABLE = np.arange(SIZE * 64, dtype="float32").reshape(SIZE, 64)
WRONG = [SIZE, -SIZE - 1, 2**31, 2**32, -(2**62), 2**63 - 1]


@pytest.mark.parametrize(
    ("operator", "shape", "updates"),
    [
        ("Gather", [2, 3], None),
        ("GatherElements", [2, 64], None),
        ("GatherND", [2, 1], None),
        ("ScatterElements", [1, 64], [1, 64]),
        ("ScatterND", [1, 1], [1, 64]),
    ],
)
def test_an_operator_refuses_each_wrong_index_and_works_afterwards(operator, shape, updates):
    net = Net(table=TABLE.shape, ids=shape)
    result = net.op(operator, "table", "ids", *([net.weights(*updates)] if updates else []))
    graph = net.model(net.op("Relu", result))
    model, ids = tunebook.compile(graph), np.full(shape, SIZE - 1)
    for wrong in WRONG:
        ids.flat[-1] = wrong
        with pytest.raises(TunebookError, match="index is out of range for a dimension of size 5"):
            model(TABLE, ids)
    ids.flat[-1] = 0
    expected = onnx_outputs(graph, {"table": TABLE, "ids": ids})
    np.testing.assert_array_equal(*model(TABLE, ids).values(), *expected)


def graph_of(make, rows=SIZE):
    builder = relax.BlockBuilder()
    table = relax.Var("table", relax.TensorType((rows, 64), "float32"))
    ids = relax.Var("ids", relax.TensorType((3,), "int64"))
    with builder.function("main", [table, ids]):
        with builder.dataflow():
            result = builder.emit_output(make(builder, table, ids))
        builder.emit_func_output(result)
    return builder.get()


def guarded(builder, table, ids):
    def kernel(table, ids):
        def element(i, j):
            return tirx.if_then_else(ids[i] >= 0, table[ids[i], j], 0.0)

        return te.compute((3, 64), element)

    return builder.emit_te(kernel, table, ids)


def twice(builder, table, ids):
    places = builder.emit(relax.op.take(relax.const([4, 0, 7], "int64"), ids, 0))
    return relax.op.take(table, places, 0)


def sequential(builder, table, ids):
    """Adds each of three rows to the row that its index names, in a kernel with no blocks."""
    shapes = [(TABLE.shape, "float32"), ((3,), "int64"), (TABLE.shape, "float32")]
    rows, places, out = (tirx.decl_buffer(*shape, layout=None) for shape in shapes)
    with IRBuilder() as steps, T.serial(1):
        with T.grid(SIZE, 64) as (i, j):
            T.buffer_store(out, 0.0, [i, j])
        with T.grid(3, 64) as (i, j):
            T.buffer_store(out, out[places[i], j] + rows[i, j], [places[i], j])
    func = tirx.PrimFunc([rows, places, out], steps.get())
    kernel = builder.add_func(func.with_attrs({"op_pattern": 8, "s_tir": True}), "scatter")
    return relax.call_tir(kernel, [table, ids], relax.TensorType(TABLE.shape, "float32"))


def scattered(ids):
    out = np.zeros_like(TABLE)
    np.add.at(out, ids, TABLE[:3])
    return out


#: For each way of indexing: which indices are valid, and the result for those.
KINDS = {
    guarded: (range(-2, SIZE), lambda ids: TABLE[ids] * (ids >= 0)[:, None]),
    twice: (range(2), lambda ids: TABLE[np.array([4, 0])[ids]]),
    sequential: (range(SIZE), scattered),
}


@pytest.fixture(scope="module", params=KINDS, ids=lambda make: make.__name__)
def kind(request):
    return tunebook.compile(graph_of(request.param)), *KINDS[request.param]


@given(ids=st.lists(st.integers(0, 1) | st.integers(-2, SIZE + 1), min_size=3, max_size=3))
def test_a_kernel_raises_just_when_an_index_that_it_uses_is_wrong(kind, ids):
    model, valid, expected = kind
    if all(index in valid for index in ids):
        found = model(TABLE, np.array(ids))["output_0"]
        np.testing.assert_array_equal(found, expected(np.array(ids)))
    else:
        with pytest.raises(TunebookError, match="out of range"):
            model(TABLE, np.array(ids))


def test_the_check_follows_a_size_that_varies_and_holds_in_stock_tvm():
    rows = tvm.ir.Var("rows", "int64")
    model = tunebook.compile(graph_of(lambda _, table, ids: relax.op.take(table, ids, 0), rows))
    ids = np.array([0, 4, 2])
    np.testing.assert_array_equal(model(TABLE, ids)["output_0"], TABLE[ids])
    with pytest.raises(TunebookError, match="dimension of size rows"):
        model(TABLE[:4], ids)
    with pytest.raises(IndexError, match="out of range"):
        run_executable(model, TABLE[:4], ids)


@pytest.mark.parametrize("divide", [relax.op.floor_divide, relax.op.mod], ids=["divide", "mod"])
def test_dividing_an_integer_by_zero_raises(divide):
    model = tunebook.compile(
        graph_of(lambda _, __, ids: divide(ids, ids - relax.const(1, "int64")))
    )
    with pytest.raises(TunebookError, match="an integer is divided by zero"):
        model(TABLE, np.array([5, 1, 3]))
    assert model(TABLE, np.array([5, 7, 3]))["output_0"].tolist() == [1, 1, 1]
