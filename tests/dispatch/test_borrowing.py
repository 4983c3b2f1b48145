"""Kernels with no record of their own borrow a schedule."""

import json
import random

import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te
from tvm_support import (
    HOST,
    Pretending,
    commit_stock_record,
    commit_tiles,
    notes,
    run_executable,
    tune_with,
    tvm_module,
)

import tunebook
from tunebook._api.compile import Request, compile_model
from tunebook._compiler.frontend.named import named_kernel
from tunebook._dispatch.history import History
from tunebook._dispatch.lookup import Dispatch
from tunebook._records.database import Trial
from tunebook._schedules import backends
from tunebook._schedules.decode import Decoder
from tunebook._tvm import targets
from tunebook._tvm.meta_schedule import trace_json

pytestmark = pytest.mark.usefixtures("shared_forkserver")

OTHER_CPU = targets.resolve("llvm -mcpu=nehalem", 2)


def answer(db, spec, target=HOST):
    mod = named_kernel(spec) if isinstance(spec, str) else spec
    return Dispatch(db, (), True).answer(mod, target)


def dense(m, n, k, tail):
    a, b, bias = te.placeholder((m, k)), te.placeholder((k, n)), te.placeholder((n,))
    r = te.reduce_axis((0, k))
    product = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), "product")
    result = te.compute((m, n), lambda i, j: tail(product[i, j] + bias[j]), "result")
    return tvm.IRModule({"main": te.create_prim_func([a, b, bias, result])})


def convolved(image, filters, stride):
    pad = filters.shape[-1] // 2
    padded = np.pad(image, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[2:], (2, 3))
    return np.einsum("nchwyx,ocyx->nohw", windows[:, :, ::stride, ::stride], filters)


matmuls = st.tuples(*[st.sampled_from([1, 5, 24, 37, 64, 77, 100])] * 3).filter(lambda n: n[1] > 3)
convolutions = st.tuples(*map(st.sampled_from, ([1, 2], [3, 16], [7, 18], [8, 20], [1, 3], [1, 2])))


@settings(max_examples=25)
@given(st.tuples(matmuls, matmuls) | st.tuples(convolutions, convolutions), st.integers(0, 99))
def test_a_schedule_borrowed_between_any_shapes_is_right(tmp_path_factory, shapes, seed):
    db, kind = tmp_path_factory.mktemp("db"), "matmul" if len(shapes[0]) == 3 else "conv2d"
    donor, spec = (f"{kind}:{'x'.join(map(str, shape))}" for shape in shapes)
    if seed % 3:
        commit_tiles(db, named_kernel(donor), 1e-3, rng=random.Random(seed))
    else:
        commit_stock_record(db, named_kernel(donor), 1e-3, seed=seed + 1)

    compiled = compile_model(spec, Request(Dispatch(db, (), True), HOST))

    (choice,) = compiled.kernels
    assert choice.source != "default" or "the nearest record" in choice.note
    assert (
        choice.source != "default"
        or kind == "conv2d"
        or seed % 3 == 0
        or 1 in shapes[0] + shapes[1]
    )
    sizes = [list(map(int, p.shape)) for p in named_kernel(spec)["main"].params[:2]]
    a, b = (np.random.default_rng(seed).random(size, "float32") for size in sizes)
    expected = a @ b if kind == "matmul" else convolved(a, b, shapes[1][-1])
    np.testing.assert_allclose(run_executable(compiled.executable, a, b)[0], expected, rtol=1e-4)


@pytest.mark.parametrize("spec", ["matmul:256x512x256", "matmul:197x1000x77"])
def test_the_donors_tile_is_the_borrowed_tile(tmp_path, spec):
    programs = set()
    for rows, vectors in ((2, 2), (3, 1), (4, 2)):
        db = tmp_path / f"{rows}x{vectors}"
        commit_tiles(db, named_kernel("matmul:128x256x256"), 1e-3, rows=rows, vectors=vectors)
        borrowed = answer(db, spec).schedule
        _, point = Decoder(named_kernel(spec), HOST).decode(trace_json(borrowed.trace))
        assert (point["rows"], point["vectors"]) == (rows, vectors)
        programs.add(tvm_ffi.structural_hash(borrowed.mod))
    assert len(programs) == 3


def test_a_donor_that_did_not_beat_its_default_leaves_a_kernel_its_own(tmp_path):
    donor, mod = named_kernel("matmul:3x256x256"), named_kernel("matmul:96x256x256")
    commit_tiles(tmp_path, donor, 1.0e-3)
    commit_tiles(tmp_path, donor, 1.1e-3, rows=2, vectors=2)
    found = answer(tmp_path, mod)
    assert tvm_ffi.structural_equal(found.schedule.mod, backends.default_schedule(mod, HOST).mod)
    assert "its default was not beaten" in found.note

    commit_tiles(tmp_path, donor, 0.99e-3, rows=3, vectors=1)
    assert "its default was not beaten" in answer(tmp_path, mod).note
    commit_tiles(tmp_path, donor, 0.9e-3, rows=2, vectors=1)
    loan = answer(tmp_path, mod).loan
    assert (loan.is_default, loan.donor.cost_s) == (False, 0.9e-3)


def test_a_donor_that_kept_its_default_tile_lends_only_what_it_changed(tmp_path):
    donor, mod = named_kernel("matmul:2x256x256"), named_kernel("matmul:96x256x256")
    theirs, ours = (backends.own_sketches(kernel, HOST)[0].guesses()[0] for kernel in (donor, mod))
    assert theirs["rows"] != ours["rows"]
    commit_tiles(tmp_path, donor, 1e-3, rows=theirs["rows"], vectors=theirs["vectors"], unroll=2)
    assert answer(tmp_path, mod).loan.point == ours | {"unroll": 2}


def test_a_borrowed_tile_is_evened_out_over_the_new_rows(tmp_path):
    commit_tiles(tmp_path, named_kernel("matmul:24x256x256"), 1e-3, rows=5, vectors=2)
    assert answer(tmp_path, "matmul:16x256x256").loan.point["rows"] == 4


def test_donors_are_taken_in_the_stated_order_whatever_the_order_of_the_log(tmp_path):
    wanted = dense(64, 64, 64, lambda x: x)
    ladder = [
        (wanted, 9.0, HOST, None),
        (dense(16, 64, 64, lambda x: x), 1e-4, HOST, ("divides", 16)),
        (dense(32, 64, 64, lambda x: x), 1e-3, HOST, ("divides", 4)),
        (dense(64, 32, 64, lambda x: x), 1e-9, OTHER_CPU, ("divides", 8)),
        (dense(70, 64, 64, lambda x: x), 1.0, HOST, ("near", None)),
        (dense(640, 64, 64, lambda x: x), 1e-9, HOST, ("near", None)),
        (dense(64, 64, 64, te.erf), 1e-9, HOST, ("other tail", None)),
    ]
    for first, (_, seconds, _, expected) in enumerate(ladder):
        for step in (1, -1):
            db = tmp_path / f"{first}{step}"
            for mod, time, target, _ in ladder[first:][::step]:
                commit_tiles(db, mod, time, target)
            found = answer(db, wanted)
            donor = found.loan and found.loan.donor
            assert (donor and (donor.relation, donor.factor)) == expected
            assert (donor.cost_s if donor else found.trial.run_secs[0]) == seconds


def test_a_donor_that_does_not_apply_gives_way_and_a_default_says_what_was_lacking(tmp_path):
    commit_tiles(tmp_path, named_kernel("matmul:32x64x64"), 1e-6)
    log = tmp_path / "database_tuning_record.json"
    record = json.loads(log.read_text())
    record[1][0][0][0][2][0] = []
    log.write_text(json.dumps(record) + "\n")
    assert answer(tmp_path, "matmul:64x64x64") == (
        "the nearest record, for 32x64, 64x64, 32x64, has a damaged trace"
    )
    commit_tiles(tmp_path, named_kernel("matmul:48x64x64"), 1.0)
    assert answer(tmp_path, "matmul:64x64x64").loan.donor.cost_s == 1
    assert "no record is of this computation" in answer(tmp_path, "softmax:4x8")
    cuda = tvm.target.Target({"kind": "cuda", "arch": "sm_60"})
    assert "for another kind of target: llvm" in answer(tmp_path, "matmul:64x64x64", cuda)
    assert "not fixed" in answer(tmp_path, dense(te.var("m"), 64, 64, lambda x: x))


def test_on_a_gpu_the_inner_tiles_go_into_stocks_sketch(tmp_path):
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
    cuda = tvm.target.Target({"kind": "cuda", "arch": "sm_60", **limits})
    mod, tiles = named_kernel("matmul:128x128x128"), [(2, 1, 16, 2, 2), (4, 1, 8, 1, 4), (16, 2, 4)]
    sketch = backends.stock_sketches(mod, cuda)[0]
    point = sketch.guesses()[0] | dict(zip(sketch.knobs, tiles, strict=False))
    trace, history = trace_json(sketch.apply(mod, cuda, point).trace), History(tmp_path)
    history.database.append(
        history.add(mod)[0], Trial(trace, (1.0,), targets.as_json(cuda), None, None)
    )

    borrowed = answer(tmp_path, "matmul:2048x1024x512", cuda)

    assert [tile[1:] for tile in list(borrowed.loan.point.values())[:3]] == [t[1:] for t in tiles]
    assert "threadIdx.x" in borrowed.schedule.mod.script()
    assert "the nearest record" in answer(tmp_path, "matmul:197x1000x77", cuda)


def test_a_users_pipeline_borrows_only_if_asked_and_a_pin_comes_first(tmp_path):
    mod = named_kernel("matmul:64x64x64")
    commit_tiles(tmp_path, named_kernel("matmul:32x64x64"), 1e-3)
    assert tunebook.ApplyHistoryBest(tmp_path).query_tuning_record(mod, HOST, "m") is None
    database = tunebook.ApplyHistoryBest(tmp_path, include_compatible=True)
    record = database.query_tuning_record(mod, HOST, "m")
    assert record.run_secs is None
    assert tvm_ffi.structural_equal(record.workload.mod, mod)

    commit_tiles(tmp_path, mod, 1e-9)
    pinned = tvm.s_tir.Schedule(mod)
    pinned.split(pinned.get_loops("C")[0], [None, 7])
    database.update(HOST, mod["main"], pinned)
    assert tvm_ffi.structural_equal(database.query_ir_module(mod, HOST, "m"), pinned.mod)
    assert database.query_tuning_record(mod, OTHER_CPU, "m").run_secs
    with pytest.raises(tunebook.TunebookError, match="not of this kernel"):
        database.update(None, named_kernel("softmax:4x8"), pinned)


def test_further_logs_give_exact_records_and_donors(tmp_path):
    commit_tiles(tmp_path / "a", named_kernel("matmul:32x64x64"), 2e-3)
    commit_tiles(tmp_path / "b", named_kernel("matmul:32x64x64"), 1e-3, rows=2, vectors=1)
    dispatch = Dispatch(tmp_path / "a", [tmp_path / "b"], True)
    exact, borrowed = (
        compile_model(f"matmul:{m}x64x64", Request(dispatch, HOST)).kernels[0] for m in (32, 64)
    )
    assert (exact.source, exact.cost_s) == ("exact", 1e-3)
    assert (borrowed.source, borrowed.cost_s, borrowed.factor) == ("borrowed", None, 4)
    assert borrowed.note == f"from 32x64, 64x64, 32x64 on {HOST.attrs['mcpu']} (factor 4)"


def test_tuning_measures_donors_first(tmp_path):
    commit_tiles(tmp_path / "old", named_kernel("matmul:32x64x64"), 1e-3, rows=3, vectors=1)
    tunebook.tune("matmul:48x64x64", db=tmp_path / "a", sources=tmp_path / "old", trials=3)
    default, borrowed, _ = notes(tmp_path / "a")
    assert (default["origin"], borrowed["origin"]) == ("default", "borrowed")
    assert (borrowed["point"]["rows"], borrowed["point"]["vectors"]) == (3, 1)


def test_siblings_pass_on_their_finds(tmp_path):
    # Whether a real gain is significant depends on the machine's noise.
    specs = ["matmul:96x128x128", "matmul:96x128x120"]
    turns = tunebook.search.Scheduler("round-robin", round_trials=2)
    in_single_file = type("InSingleFile", (Pretending,), {"capacity": 1})
    tune_with(in_single_file, tvm_module(specs), tmp_path, trials=6, scheduler=turns)
    found, passed = notes(tmp_path)[3:5]
    assert (found["kernel"], passed["kernel"], passed["from"]) == ("k0", "k1", "k0")
    assert [passed["point"][knob] for knob in ("rows", "vectors")] == [
        found["point"][knob] for knob in ("rows", "vectors")
    ]
