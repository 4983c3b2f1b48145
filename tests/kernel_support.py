"""Small graphs for some kinds of kernel, and the check that a tuner makes of a built kernel."""

import tvm
from tvm_support import on_two_threads

from tunebook._kernels.kinds import KINDS
from tunebook._measure.worker import reference

BY_NAME = {kind.name: kind for kind in KINDS}


def attention(g):
    query, key, value = (g.input(2, "n", 3, 16) for _ in range(3))
    turned = (g.Transpose(x, perm=p) for x, p in ((query, [0, 2, 1, 3]), (key, [0, 2, 3, 1])))
    weights = g.Softmax(g.Add(g.MatMul(*turned), g.input("n", "n")))
    return g.Transpose(g.MatMul(weights, g.Transpose(value, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])


def recurrent(g, operator="GRU", gates=3):
    weights = (g.weights(2, gates * 40, size, scale=0.2) for size in (8, 40))
    bias, lengths = g.weights(2, gates * 80), g.indices(6, below=3, dtype="int32")
    settings = {"hidden_size": 40, "direction": "bidirectional", "outputs": 2}
    return g.node(operator, g.input("n", 6, 8), *weights, bias, lengths, **settings)


def assert_gives_reference(built, mod):
    case = reference.make(mod)
    tensors = [tvm.runtime.tensor(argument) for argument in case.arguments]
    on_two_threads(built, *tensors)
    assert not any(case.mismatch(place, tensors[place].numpy()) for place in case.expected)
