"""The sketches for pairs and for stencils agree with the plain loops, at any of their points."""

import random

import numpy as np
import pytest
import science_kernels
import tvm
from tvm import te, tirx, topi
from tvm_support import HOST, on_two_threads, stock_database

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.pipeline import finish_kernel
from tunebook._ir.analysis import describe, find
from tunebook._ir.lowering import build_kernels
from tunebook._kernels.fused.chain import INLINE, LINE, TILE, WHOLE
from tunebook._kernels.rows.layout import untiled
from tunebook._measure.worker import reference
from tunebook._schedules.backends import own_sketches
from tunebook._tvm.workloads import normalize

SIZE = 149


def kernel(make, size=SIZE):
    mod = normalize(te.create_prim_func(make(size)))
    (sketch,) = (s for s in own_sketches(mod, HOST) if s.name in ("pairs", "stencils"))
    return mod, sketch


def written(mod, sketch, point):
    return finish_kernel(sketch.apply(mod, HOST, point).mod["main"], HOST, True)


def run(func, arrays):
    built = build_kernels(tvm.IRModule({"main": func.with_attr("global_symbol", "main")}), HOST)
    tensors = list(map(tvm.runtime.tensor, arrays))
    on_two_threads(built["main"], *tensors)
    return [tensor.numpy() for tensor in tensors]


@pytest.mark.parametrize(
    "make", science_kernels.PAIRS + science_kernels.STENCILS, ids=lambda f: f.__name__
)
def test_the_default_and_any_point_agree_with_the_plain_loops(make):
    (mod, sketch), rng = kernel(make), random.Random(make.__name__)
    draws = ({knob: rng.choice(own) for knob, own in sketch.knobs.items()} for _ in range(999))
    allowed, data = filter(sketch.allowed, draws), reference.make(mod)
    for point in (sketch.guesses()[0], next(allowed)):
        results = run(written(mod, sketch, point), data.arguments)
        assert not any(data.mismatch(at, results[at]) for at in data.expected), point


@pytest.mark.parametrize(
    "make", [science_kernels.paths, science_kernels.nearest_3d, science_kernels.opening]
)
@pytest.mark.parametrize("values", [[np.nan], [np.inf], [np.inf, -np.inf], [3e38, -3e38]], ids=str)
def test_minima_pass_nan_on_as_the_plain_loops_do(make, values):
    (mod, sketch), rng = kernel(make, 400), np.random.default_rng(0)
    arrays = [rng.random([int(n) for n in p.shape], "float32") for p in mod["main"].params]
    for array in arrays[-2::-1][: len(values)]:
        array[rng.integers(0, len(array), 3), -1] = values[0]
        array[-1, rng.integers(0, array.shape[1], 3)] = values[-1]
    func = written(
        mod,
        sketch,
        sketch.guesses()[0] | {"columns": 64}
        if make is science_kernels.opening
        else sketch.guesses()[0],
    )

    assert find(func.body, tirx.Select)  # the loops for inputs with no NaN are there
    found, expected = run(func, arrays)[-1], run(mod["main"], arrays)[-1]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("make", science_kernels.PAIRS[2:], ids=lambda f: f.__name__)
def test_by_default_no_tensor_has_an_element_for_each_pair(make):
    mod, sketch = kernel(make, 1024)
    assert own_sketches(mod, HOST)[0].name == "pairs"
    allocations = find(written(mod, sketch, sketch.guesses()[0]).body, tirx.AllocBuffer)
    assert max(np.prod([int(n) for n in a.buffer.shape]) for a in allocations) < 4 * 1024


def test_a_stage_is_computed_no_later_than_its_consumer():
    _, sketch = kernel(science_kernels.heat_3d)

    def settled(*places):
        point = sketch.settled(sketch.guesses()[0] | {"stage0": places[0], "stage1": places[1]})
        return point["stage0"], point["stage1"]

    assert settled(LINE, TILE) == (TILE, TILE)
    assert settled(LINE, WHOLE) == (LINE, WHOLE)
    assert settled(INLINE, TILE) == (INLINE, TILE)


def test_an_operand_that_is_loaded_twice_counts_once():
    mod, _ = kernel(science_kernels.distances, 256)
    assert own_sketches(mod, HOST)[0].has_tiles

    a, b, k = te.placeholder((64, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
    three = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j] * a[j, k], k))
    assert "has 3 operands" in untiled(describe(te.create_prim_func([a, b, three])))


def test_the_layers_of_networks_keep_their_own_sketches():
    x = te.placeholder((1, 8, 64, 64))
    pool = topi.nn.pool2d(x, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), "max")
    specs = "matmul:64x64x64", "conv2d:1x8x32x8x3x1", "depthwise:1x8x32x3x1", "softmax:64x64"
    for mod in (*map(named_kernel, specs), normalize(te.create_prim_func([x, pool]))):
        assert {"pairs", "stencils"}.isdisjoint(s.name for s in own_sketches(mod, HOST))


@pytest.mark.usefixtures("shared_forkserver")
@pytest.mark.parametrize(
    "make", [science_kernels.closest, science_kernels.energy, science_kernels.clamped]
)
def test_records_serve_compile_and_are_right_in_stock_tvm(make, tmp_path):
    mod, _ = kernel(make)
    data = reference.make(mod)
    (last,) = data.expected
    assert tunebook.tune(mod, db=tmp_path, trials=3, threads=2).failed == 0

    compiled = tunebook.compile(mod, db=tmp_path, threads=2)
    assert [own.source for own in compiled.signature.kernels] == ["exact"]
    assert not data.mismatch(last, *compiled(*data.arguments[:last]).values())
    replayed = stock_database(tmp_path).query_schedule(mod, HOST, "main").mod["main"]
    tensors = list(map(tvm.runtime.tensor, data.arguments))
    on_two_threads(tirx.build(replayed, HOST)["main"], *tensors)
    assert not data.mismatch(last, tensors[last].numpy())
