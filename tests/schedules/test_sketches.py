"""Every point of every sketch computes the right values and replays in stock TVM."""

import itertools
import json

import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tvm import te
from tvm_support import HOST, on_two_threads

from tunebook._compiler.frontend.named import named_kernel
from tunebook._ir.analysis import find
from tunebook._measure.worker import reference
from tunebook._schedules import backends
from tunebook._tvm import meta_schedule, targets
from tunebook._tvm.processor import cpu_of


def sizes(*choices):
    return st.tuples(*map(st.sampled_from, choices)).map(lambda n: "x".join(map(str, n)))


kernels = st.one_of(
    sizes([1, 7, 37, 64], [3, 24, 40, 77], [1, 5, 48]).map("matmul:{}".format),
    sizes([1, 2], [3, 32], [7, 14, 19], [4, 20, 32], [1, 3], [1, 2]).map("conv2d:{}".format),
    sizes([1, 2], [3, 8], [7, 16, 19], [3, 5], [1, 2]).map("depthwise:{}".format),
    sizes([1, 16], [5, 77, 128]).map("softmax:{}".format),
)


def assert_right(mod, sch):
    case = reference.make(mod)
    tensors = [tvm.runtime.tensor(argument) for argument in case.arguments]
    on_two_threads(tvm.tirx.build(sch.mod, HOST), *tensors)
    assert [case.mismatch(i, tensors[i].numpy()) for i in case.expected] == [None] * len(
        case.expected
    )


def loop_kinds(sch):
    return {loop.kind for loop in find(sch.mod["main"].body, tvm.tirx.For)}


@settings(max_examples=70)
@given(kernels, st.randoms(use_true_random=False), st.integers(0, 99))
def test_any_point_is_right_and_its_trace_rebuilds_it(spec, rng, seed):
    mod = named_kernel(spec)
    sketch = rng.choice(backends.own_sketches(mod, HOST))
    draws = np.random.default_rng(seed)
    points = ({k: v[draws.integers(len(v))] for k, v in sketch.knobs.items()} for _ in range(300))
    point = next(filter(getattr(sketch, "model", sketch).allowed, points), None)
    assume(point is not None)

    sch = sketch.apply(mod, HOST, point)

    assert_right(mod, sch)
    replayed = tvm.s_tir.Schedule(mod)
    trace = json.loads(json.dumps(meta_schedule.trace_json(sch.trace)))
    tvm.s_tir.Trace.apply_json_to_schedule(trace, replayed)
    assert tvm_ffi.structural_equal(replayed.mod, sch.mod)


@settings(max_examples=40)
@given(kernels)
def test_defaults_are_right(spec):
    mod = named_kernel(spec)
    assert_right(mod, backends.default_schedule(mod, HOST))


def test_a_chunk_that_is_not_whole_tiles_leaves_the_next_chunk_alone():
    mod = named_kernel("matmul:128x64x256")
    sketch = next(s for s in backends.own_sketches(mod, HOST) if s.name == "tiles-1")
    point = sketch.guesses()[0] | {"rows": 6, "vectors": 2, "chunk": 64, "rows_first": 1}
    assert_right(mod, sketch.apply(mod, HOST, point))


@pytest.mark.parametrize(
    "spec", ["matmul:77x197x50", "conv2d:1x16x14x32x3x2", "depthwise:1x8x28x3x1", "softmax:9x197"]
)
def test_defaults_are_parallel_and_vectorised(spec):
    kinds = loop_kinds(backends.default_schedule(named_kernel(spec), HOST))
    assert {tvm.tirx.ForKind.PARALLEL, tvm.tirx.ForKind.VECTORIZED} <= kinds


def module_of(*tensors):
    return tvm.IRModule({"main": te.create_prim_func(tensors).with_attr("global_symbol", "main")})


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_contraction_is_known_by_its_loops_whatever_its_names_and_types(dtype, index):
    b, m, n, k = (tvm.tirx.const(size, index) for size in (3, 13, 32, 20))
    x, w = te.placeholder((b, m, k), dtype, "p"), te.placeholder((b, n, k), dtype, "q")
    r = te.reduce_axis((tvm.tirx.const(0, index), k), "z")
    y = te.compute((b, m, n), lambda h, i, j: te.sum(x[h, i, r] * w[h, j, r], r), "softmax")
    mod = module_of(x, w, te.compute(y.shape, lambda *i: y[i] * y[i], "pad"))
    sketch = backends.own_sketches(mod, HOST)[0]
    assert sketch.name.startswith("tiles")
    assert_right(mod, sketch.apply(mod, HOST, sketch.guesses()[0]))


@pytest.mark.parametrize(
    ("target", "lanes", "register"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", 8, "ymm"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", 16, "zmm"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", 4, ".4s"),
    ],
)
def test_tiles_fill_the_registers_of_the_target(target, lanes, register):
    target, mod = targets.resolve(target), named_kernel("matmul:240x384x128")
    guess = backends.own_sketches(mod, target)[0].guesses()[0]
    registers = cpu_of(target).registers
    assert registers / 2 <= guess["rows"] * guess["vectors"] < registers

    sch = backends.default_schedule(mod, target)
    loops = find(sch.mod["main"].body, tvm.tirx.For)
    assert {int(x.extent) for x in loops if x.kind == tvm.tirx.ForKind.VECTORIZED} == {lanes}
    assembly = tvm.tirx.build(sch.mod, target).inspect_source("asm").splitlines()
    products = [line for line in assembly if "fmadd" in line or "fmla" in line]
    assert len(products) >= guess["rows"] * guess["vectors"]
    assert all(register in line for line in products)


@pytest.mark.parametrize(
    ("spec", "has_tiles"),
    [
        ("conv2d:1x16x20x32x3x1", True),
        ("depthwise:1x16x24x3x1", True),
        ("depthwise:1x16x20x5x1", False),
    ],
)
def test_an_image_with_channels_first_is_not_taken_for_packed_weights(spec, has_tiles):
    target = targets.resolve("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")
    found = backends.backend_of(target).sketches(named_kernel(spec))
    assert found[0].has_tiles == has_tiles
    assert "panels" in [sketch.name for sketch in found]


class TestTracedSketches:
    mod = named_kernel("conv2d:1x8x12x24x3x1")

    @pytest.fixture
    def sketch(self):
        return backends.stock_sketches(self.mod, HOST)[0]

    def test_every_decision_and_extent_is_a_knob(self, sketch):
        kinds = {name.rstrip("0123456789") for name in sketch.knobs}
        assert kinds == {"tile", "choice", "location", "parallel", "vectorize"}

    def test_the_saved_tiles_are_the_ones_asked_for_and_differ_as_programs(self, sketch):
        knob = next(k for k, values in sketch.knobs.items() if np.prod(values[0]) == 24)
        programs = set()
        for tiling in [(24, 1, 1, 1), (2, 1, 4, 3), (1, 3, 1, 8)]:
            sch = sketch.apply(self.mod, HOST, sketch.guesses()[0] | {knob: tiling})
            assert [int(knob[4:]), list(tiling)] in meta_schedule.trace_json(sch.trace)[1]
            programs.add(tvm_ffi.structural_hash(sch.mod))
        assert len(programs) == 3

    def test_post_processing_is_always_derived_again(self, sketch):
        knob = next(name for name in sketch.knobs if name.startswith("vectorize"))
        programs = [
            sketch.apply(self.mod, HOST, sketch.guesses()[0] | {knob: width}) for width in (4, 64)
        ]
        assert not tvm_ffi.structural_equal(programs[0].mod, programs[1].mod)
        for sch in programs:
            assert tvm.tirx.ForKind.PARALLEL in loop_kinds(sch)
            assert_right(self.mod, sch)

    def test_a_layout_transform_stays_and_later_decisions_keep_their_places(self):
        mod = named_kernel("matmul:16x16x16")
        sch = tvm.s_tir.Schedule(mod)
        block = sch.get_sblock("C")
        sch.transform_layout(sch.cache_read(block, 1, "global"), ("write", 0), lambda k, n: (n, k))
        loop = sch.get_loops(block)[0]
        sch.split(loop, sch.sample_perfect_tile(loop, 2, decision=[4, 4]))
        sketch = backends.Traced(meta_schedule.trace_json(sch.trace))
        (knob,) = sketch.knobs

        instructions, decisions = meta_schedule.trace_json(
            sketch.apply(mod, HOST, {knob: (2, 8)}).trace
        )

        assert "TransformLayout" in [instruction[0] for instruction in instructions]
        assert [(instructions[i][0], tiles) for i, tiles in decisions] == [
            ("SamplePerfectTile", [2, 8])
        ]

    def test_unrolling_that_takes_seconds_to_compile_is_left_out(self):
        for trace in meta_schedule.design_space(self.mod, HOST):
            sketch = backends.Traced(trace, lanes=8)
            for name in itertools.filterfalse(lambda n: not n.startswith("choice"), sketch.knobs):
                candidates = trace[0][int(name[6:])][2][0]
                assert max(candidates) == 512
                assert max(candidates[place] for place in sketch.knobs[name]) == 64
