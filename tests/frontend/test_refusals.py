"""What cannot be compiled is refused promptly, and by name."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import Builder, assert_agrees
from tvm_support import invoke

import tunebook


def refusal(model, **options):
    with pytest.raises(tunebook.TunebookError) as caught:
        tunebook.prepare(model, **options)
    return str(caught.value)


def test_one_error_lists_every_unsupported_node():
    g = Builder(17)
    x = g.input(3, 3)
    odd = g.Relu(g.Det(g.Det(x)), domain="other")
    lines = refusal(g.model(odd, g.Relu(x, slope=2.0), g.Neg(x, x), g.Abs(x))).splitlines()
    assert lines == [
        "5 nodes of the model are not supported:",
        "  Det (domain ai.onnx, opset 17), nodes 'Det0', 'Det1': the operator is not supported",
        "  Neg (domain ai.onnx, opset 17), node 'Neg4': its input 2 is not supported",
        "  Relu (domain ai.onnx, opset 17), node 'Relu3': its attribute slope is not supported",
        "  Relu (domain other, opset 1), node 'Relu2': the operator is not supported",
        "Change what is named in the model's source, or cut the model there, and export again.",
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda g, x: g.Pad(x, [0, 1, 0, 1], mode="spiral"), "its mode 'spiral' is not"),
        (lambda g, x: g.Cast(x, to=onnx.TensorProto.STRING), "the data type string"),
        (lambda g, x: g.Reshape(x, [5]), "2x3 cannot be reshaped to 5"),
        (lambda g, x: g.Gather(x, [2]), "entry 2 of an axis that has 2"),
        (lambda g, x: g.ReduceSum(x, g.input(1, dtype="int64")), "needs a constant"),
        (lambda g, x: g.Add(x, "nowhere"), "'nowhere', which nothing in it makes"),
        (lambda g, x: g.SequenceConstruct(x), "is a sequence"),
        (lambda g, x: g.Dropout(x, 0.5, g.constant(True)), "training mode"),
        (
            lambda g, x: g.BatchNormalization(x, *[g.weights(3)] * 4, training_mode=1),
            "attribute training_mode",
        ),
    ],
)
def test_the_cause_is_named(make, cause):
    g = Builder()
    assert cause in refusal(g.model(make(g, g.input(2, 3))))


def test_inputs_that_are_no_tensors_of_known_rank():
    g = Builder()
    model = g.model(g.Identity(g.input(2)))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert "'x0' has an unknown rank: give its shape" in refusal(model)
    assert tunebook.compile(model, shapes={"x0": [3, 2]}, check=False).inputs[0].shape == (3, 2)
    model.graph.input[0].CopyFrom(helper.make_tensor_sequence_value_info("x0", 1, [2]))
    assert "'x0' is of the kind sequence" in refusal(model)


def positions_model():
    g = Builder()
    x = g.input("batch", "length", 4)
    table = g.Slice(g.weights(1, 16, 4), [0], g.Shape(x, start=1, end=2), [1])
    return g, g.Add(g.Add(x, table), g.input("batch", 1, 4))


def test_a_length_past_the_table_of_positions():
    g, y = positions_model()
    assert "an input can be at most 16 long" in refusal(g.model(y), dims={"batch": 1, "length": 20})


def test_a_named_dimension_is_fixed_in_every_input():
    g, y = positions_model()
    compiled = assert_agrees(g, y, dims={"batch": 2, "length": 7})
    assert [entry.shape for entry in compiled.inputs] == [(2, 7, 4), (2, 1, 4)]
    given = {"batch": 2, "length": 7, "size": 3}
    assert "'size', which is no dimension. The named ones are batch" in refusal(
        g.model(y), dims=given
    )
    assert "must be a size or a range" in refusal(g.model(y), dims={"batch": 2, "length": (9, 3)})


def test_with_json_an_error_is_json_too(tmp_path):
    g, y = positions_model()
    onnx.save(g.model(y), model := tmp_path / "m.onnx")
    for given, cause in (("size=1", "no dimension"), ("batch", "a size or a range")):
        done = invoke("tasks", model, "--dim", given, "--json", status=1 if "=" in given else 2)
        assert cause in json.loads(done.stdout)["error"]
    assert invoke("tasks", model, "--dim", "batch=1", "--dim", "length=3", "--json").stdout


def test_unsorted_nodes_are_sorted_and_the_users_model_is_unchanged():
    g = Builder()
    model = g.model(g.Neg(g.Relu(g.input(4))))
    model.graph.node.reverse()
    before = model.SerializeToString()
    (y,) = tunebook.compile(model, check=False)(np.float32([1, -2, 3, 0])).values()
    assert (y.tolist(), model.SerializeToString()) == ([-1, 0, -3, 0], before)


def test_an_initialiser_that_is_listed_as_an_input_is_a_constant_until_it_is_named():
    g, (x, other) = Builder(), np.float32([[1, 2], [10, 20]])
    model = g.model(g.Add(g.input(2, name="x"), bias := g.constant([3.0, 4.0])))
    model.graph.input.insert(0, helper.make_tensor_value_info(bias, 1, [2]))
    compiled = tunebook.compile(model, check=False)
    results = compiled(x), compiled({"x": x, bias: other}), compiled(x, **{bias: x}), compiled(x)
    assert [result["t0_0"].tolist() for result in results] == [[4, 6], [11, 22], [2, 4], [4, 6]]
    assert [entry.name for entry in compiled.inputs] == ["x"]
    for naming in {"shapes": {bias: [2]}}, {"inputs": {"x": x, bias: other}}:
        taking = tunebook.compile(model, check=False, **naming)
        assert taking(x, other)["t0_0"].tolist() == [11, 22]
