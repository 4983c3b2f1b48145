"""If, Loop and Scan, decided while the model runs."""

import numpy as np
import pytest
from onnx_support import Builder, assert_agrees

import tunebook


def test_only_the_chosen_branch_runs():
    g, yes, no = Builder(), Builder(prefix="yes_"), Builder(prefix="no_")
    x, place = g.input("n", 8), g.input(1, dtype="int64", values=lambda _: [next(places)])
    places = iter([1, 99, 0])
    # The first branch would fail on the second run, whose index is out of range.
    then = yes.graph(yes.MatMul(yes.Gather(x, place), yes.weights(8, 8)))
    chosen = g.If(g.Less(place, 3), then_branch=then, else_branch=no.graph(no.Relu(x)))
    assert_agrees(g, g.Neg(chosen), dims={"n": (1, 9)}, at=[{"n": 3}, {"n": 4}, {"n": 1}])


def loop_body(g, weights):
    body = Builder(prefix="body_")
    step, _ = body.input(dtype="int64"), body.input(dtype="bool")
    state, grown = body.input(2, 8), body.input("so_far")
    after = body.Tanh(body.Add(body.MatMul(state, weights), body.Cast(step, to=1)))
    longer = body.Concat(grown, body.Reshape(body.ReduceMax(after), [1]), axis=0)
    again = body.Less(step, g.input(dtype="int64", values=11))
    return body.graph(again, after, longer, body.Neg(after))


@pytest.mark.parametrize("limit", [3, 40, "input"])
def test_a_loop_ends_by_its_count_or_its_condition(limit):
    g, limits = Builder(), iter([5, 1, 300])
    body = loop_body(g, g.weights(8, 8))
    count = g.input(dtype="int64", values=lambda _: next(limits)) if limit == "input" else limit
    outputs = g.Loop(count, g.constant(True), g.input(2, 8), g.input(1), body=body, outputs=3)
    assert_agrees(g, outputs, at=[{}] * 3)


@pytest.mark.parametrize("steps", [3, (1, 50)])
def test_a_scan_in_both_directions(steps):
    g, body = Builder(), Builder(prefix="body_")
    total = body.Add(body.input(4), body.Mul(body.input(4), body.input(4)))
    outputs = g.Scan(
        *(g.input(4), g.input("n", 4), g.input(4, "n")),
        body=body.graph(total, body.Relu(total)),
        num_scan_inputs=2,
        scan_input_axes=[0, 1],
        scan_input_directions=[0, 1],
        scan_output_axes=[1],
        outputs=2,
    )
    sizes = [{}] if steps == 3 else [{"n": 1}, {"n": 37}]
    assert_agrees(g, outputs, dims={"n": steps}, at=sizes)


def test_a_node_that_is_refused_inside_a_branch_is_named():
    g, yes = Builder(), Builder(prefix="yes_")
    x = g.input(2, 2)
    branch = yes.graph(yes.Det(x))
    model = g.model(g.If(g.input(dtype="bool"), then_branch=branch, else_branch=branch))
    with pytest.raises(tunebook.TunebookError, match=r"1 node .*\n  Det .*'yes_Det0'"):
        tunebook.prepare(model)


def test_a_branch_for_other_sizes_is_an_error_only_in_a_call_that_takes_it():
    g, wide, narrow, odd = (Builder(prefix=p) for p in ("", "wide_", "narrow_", "odd_"))
    x, rate = g.input(1, 1, 12), g.input(dtype="int64", values=16000, name="rate")
    misfits = {
        "then_branch": odd.graph(odd.Det(odd.Conv(x, odd.weights(1, 1, 20)))),
        "else_branch": odd.graph(odd.MatMul(x, odd.weights(6, 4))),
    }
    other = narrow.graph(narrow.If(narrow.Less(rate, 0), **misfits))
    y = g.If(g.Less(rate, 9000), then_branch=other, else_branch=wide.graph(wide.Relu(x)))
    compiled = tunebook.compile(g.model(g.Shape(y), y), check=False)
    assert [output.shape for output in compiled.outputs] == [(3,), (1, 1, 12)]
    feeds = g.feeds()
    with pytest.raises(tunebook.TunebookError, match=r"cannot run at the sizes .*'odd_MatMul2'"):
        compiled(feeds | {"rate": np.array(8000)})
    np.testing.assert_array_equal(compiled(feeds)[y], feeds[x].clip(0))
