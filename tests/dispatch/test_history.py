"""Dispatch: our reader and compiler on records that stock TVM wrote."""

import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.s_tir import meta_schedule as ms
from tvm_support import HOST, Net, commit_stock_record, onnx_outputs, run_executable, stock_database

import tunebook
from tunebook._api.compile import Request, compile_model
from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.kernels import kernels_of
from tunebook._dispatch.lookup import Dispatch
from tunebook._tvm import meta_schedule, targets

pytestmark = pytest.mark.usefixtures("shared_forkserver")

MATMUL = named_kernel("matmul:16x32x24")
CUDA = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})


def test_the_target_is_respected_and_failures_are_never_best(tmp_path):
    commit_stock_record(tmp_path, MATMUL, 0.001, CUDA, seed=1)
    commit_stock_record(tmp_path, MATMUL, 1e10, seed=2)
    commit_stock_record(tmp_path, MATMUL, 0.003, seed=3)
    best = commit_stock_record(tmp_path, MATMUL, 0.002, seed=4)
    database = tunebook.ApplyHistoryBest(tmp_path)

    assert isinstance(database, ms.Database)
    assert tvm_ffi.structural_equal(
        ms.Database.query_ir_module(database, MATMUL, HOST, "m"), best.mod
    )
    assert float(database.query_tuning_record(MATMUL, CUDA, "m").run_secs[0]) == 0.001
    arm = targets.resolve("llvm -mtriple=riscv64-linux-gnu")
    assert database.query_schedule(MATMUL, arm, "m") is None
    assert database.query_schedule(named_kernel("matmul:16x32x8"), HOST, "m") is None
    with HOST:
        top = database.get_top_k(database.commit_workload(MATMUL), 5)
    assert [float(record.run_secs[0]) for record in top] == [0.002, 0.003]
    assert len(database) == len(database.get_all_tuning_records()) == 4


def test_a_committed_record_reaches_the_folder(tmp_path):
    commit_stock_record(tmp_path / "theirs", MATMUL, 0.002)
    (record,) = stock_database(tmp_path / "theirs").get_all_tuning_records()
    tunebook.ApplyHistoryBest(tmp_path).commit_tuning_record(record)
    assert stock_database(tmp_path).get_all_tuning_records()[0].as_json() == record.as_json()


def test_a_record_serves_an_equal_kernel_whose_blocks_have_other_names(tmp_path):
    renamed = tvm.script.from_source(MATMUL.script().replace('sblock("C")', 'sblock("product")'))
    commit_stock_record(tmp_path, renamed, 0.002)
    assert (
        compile_model(MATMUL, Request(Dispatch(tmp_path, (), False), HOST)).kernels[0].source
        == "exact"
    )
    tunebook.tune(MATMUL, db=tmp_path, trials=2, threads=2)
    assert len(stock_database(tmp_path)) == 3


@pytest.fixture
def tuned_by_stock(tmp_path):
    net = Net(x=[8, 16])
    y = net.op("Add", net.op("MatMul", "x", net.weights(16, 32)), net.weights(32))
    model = net.model(net.op("Softmax", y))
    prepared = tunebook.prepare(model, rewrite=False)
    commit_stock_record(tmp_path, kernels_of([prepared], ["main"])[0].mod, 0.001)
    return model, prepared, np.random.default_rng(0).random((8, 16), "float32")


def test_we_compile_with_stocks_records(tmp_path, tuned_by_stock):
    model, _, x = tuned_by_stock
    compiled = compile_model(model, Request(Dispatch(tmp_path, (), False), HOST, rewrite=False))
    assert [(k.source, k.cost_s) for k in compiled.kernels] == [("exact", 0.001), ("default", None)]
    expected = onnx_outputs(model, {"x": x})
    np.testing.assert_allclose(run_executable(compiled.executable, x), expected, atol=1e-6)


def test_a_database_with_no_hit_is_a_loud_warning(tmp_path, tuned_by_stock):
    with pytest.warns(UserWarning, match="NONE of the 1 records.*--no-rewrite"):
        tunebook.compile(tuned_by_stock[0], db=tmp_path, include_compatible=False)
    with pytest.warns(UserWarning, match="NONE of the 1 records"):
        tunebook.compile("softmax:4x8", db=tmp_path)
    with pytest.raises(tunebook.TunebookError, match="no database folder"):
        tunebook.compile(tuned_by_stock[0], db=tmp_path / "typo")


def test_it_works_in_a_users_own_pipeline(tmp_path, tuned_by_stock):
    model, prepared, x = tuned_by_stock
    with HOST, tunebook.ApplyHistoryBest(tmp_path):
        mod = relax.transform.MetaScheduleApplyDatabase()(prepared)
    assert mod["fused_matmul_add"].attrs["tirx.is_scheduled"]
    expected = onnx_outputs(model, {"x": x})
    np.testing.assert_allclose(run_executable(tvm.compile(mod, HOST), x), expected, atol=1e-6)


def test_a_record_that_brings_its_own_code_is_not_used(tmp_path):
    sch = tvm.s_tir.Schedule(MATMUL)
    sch.annotate(sch.get_loops("C")[0], "pragma_import_llvm", "define void @f() { ret void }")
    database = stock_database(tmp_path)
    workload = database.commit_workload(MATMUL)
    database.commit_tuning_record(ms.database.TuningRecord(sch.trace, workload, [1e-6], HOST))
    assert tunebook.ApplyHistoryBest(tmp_path).query_schedule(MATMUL, HOST, "m") is None


def test_a_tensor_intrinsic_needs_its_instructions():
    trace = [[["Tensorize", ["b0"], ["dot_16x4_vnni", 1], []]], []]
    x86 = "llvm -mtriple=x86_64-linux-gnu -mcpu="
    assert meta_schedule.can_serve(trace, targets.resolve(x86 + "cascadelake"))
    assert not meta_schedule.can_serve(trace, targets.resolve(x86 + "haswell"))


def test_stock_sketches_load_only_the_intrinsics_of_their_target():
    def loaded():
        return {name for name in sys.modules if name.startswith("tvm.s_tir.tensor_intrin")}

    before = loaded()  # by earlier tests
    target = targets.resolve("llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake")
    assert meta_schedule.design_space(MATMUL, target)
    assert loaded() == before | {"tvm.s_tir.tensor_intrin.x86"}
