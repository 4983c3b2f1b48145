"""Every option of every choice gives what ONNX Runtime gives."""

from collections import defaultdict

import pytest
from onnx_support import Builder, assert_agrees
from tvm_support import HOST

from tunebook._compiler.cutout import cut_out
from tunebook._compiler.prepared import prepare_again, prepare_all
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._ir.calls import calls, op_name
from tunebook._kernels.choices import by_rule


class EachOptionOnce:
    """Gives each site of a kind the next option that no earlier one took."""

    def __init__(self):
        self.offered, self.taken = defaultdict(list), defaultdict(int)

    def __call__(self, question):
        if not question.variables or question.layer:
            return question.default
        kind, options = question.site.kind, list(question.costs)
        self.offered[kind].append(len(options))
        self.taken[kind] += 1
        return [*options, *[question.default] * self.taken[kind]][self.taken[kind] - 1]

    def kinds_covered(self):
        return {kind for kind, counts in self.offered.items() if self.taken[kind] >= max(counts)}


@pytest.fixture
def answers(monkeypatch):
    each = EachOptionOnce()
    monkeypatch.setattr(GraphChoices, "__call__", lambda _, question: each(question))
    return each


def attention(g, x, mask, length):
    scores = g.Add(g.MatMul(x, g.Transpose(g.input(2, length, 8), perm=[0, 2, 1])), mask)
    return g.MatMul(g.Softmax(scores), g.input(2, length, 8))


@pytest.mark.parametrize("height", [13, (3, 30)])
def test_every_way_to_convolve(answers, height):
    g = Builder()
    x = g.input(2, 16, "h", 11)
    for number in range(7):
        pads = [[1, 1, 1, 1], [2, 0, 0, 2]][number % 2]
        x = g.Conv(x, g.weights(16, 16, 3, 3, scale=0.15), pads=pads)
    at = [{}] if height == 13 else [{"h": 3}, {"h": 29}]
    assert_agrees(g, x, dims={"h": height}, at=at)
    assert answers.kinds_covered() == {"convolution"}


def test_every_way_to_read_an_operand(answers):
    g = Builder()
    x = g.Conv(g.input(1, 3, 9, 7), g.weights(32, 3, 1, 1))
    for _ in range(2):
        x = g.Conv(g.Concat(g.Slice(x, [16], [32], [1]), x, axis=1), g.weights(32, 48, 1, 1))
    assert_agrees(g, x)
    assert answers.kinds_covered() == {"operand"}


@pytest.mark.parametrize("length", [70, (1, 99)])
def test_every_way_to_attend_with_one_mask(answers, length):
    g = Builder()
    x, mask = g.input(2, "n", 8), g.Tanh(g.input("n", "n"))
    for _ in range(3):
        x = attention(g, x, mask, "n")
    at = [{}] if length == 70 else [{"n": 1}, {"n": 67}]
    assert_agrees(g, x, dims={"n": length}, at=at)
    assert answers.kinds_covered() == {"attention"}


def block(prefix, length="n"):
    g = Builder(prefix=prefix)
    x = g.Conv(g.input(1, 3, length, 8), g.weights(16, 3, 1, 1))
    for _ in range(2):
        y = g.Conv(g.Concat(x, g.Tanh(x), axis=1), g.weights(16, 32, 3, 3), pads=[1] * 4)
        x = g.Mul(y, g.Sigmoid(y))
    return g.model(g.GlobalAveragePool(x))


def test_equal_layers_are_one_site_whatever_their_names_and_a_cutout_has_their_neighbours():
    models = [block("a"), block("b")]
    prepared = prepare_all(models, HOST, None, True, {"n": (2, 32)}, keeps_questions=True)
    asked = [a for own in prepared.asked for a in own if a.question.site.kind == "convolution"]
    assert [str(a.question.site) for a in asked] == 4 * [
        "convolution (3x3, 32 to 16, ranged; 1x8x8x16)"
    ]
    cutout = cut_out(asked[0].graph, asked[0].question.variables)
    assert {op_name(call) for call in calls(cutout)} >= {"concat", "nn.conv2d"}
    assert [op_name(call) for call in calls(cutout)].count("nn.conv2d") == 1
    assert op_name(calls(cutout)[-1]) in ("multiply", "nn.silu")
    assert prepare_again(prepared, by_rule) is prepared
