"""Targets that are not this machine: CUDA as far as it goes without a GPU, AArch64 under qemu."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import tvm
from foreign_kernels import needs_cross_tools, run_kernel
from tvm import te
from tvm_support import (
    LaterIsFaster,
    invoke,
    notes,
    onnx_outputs,
    small_model,
    stock_database,
    tune_with,
)

import tunebook
from tunebook._compiler import link
from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.passes.vector_math import with_vector_math
from tunebook._measure.worker import reference
from tunebook._schedules import backends
from tunebook._schedules.gpu.limits import verify
from tunebook._schedules.gpu.threads import Threads
from tunebook._tvm import machine, meta_schedule, targets
from tunebook._tvm.processor import cpu_of
from tunebook._tvm.workloads import normalize

CUDA = targets.resolve("cuda -arch=sm_80")
SMALL_GPU = targets.resolve(
    "cuda -arch=sm_80 -max_threads_per_block=64 -max_shared_memory_per_block=2048"
)
ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76 -num-cores=2"
SPECS = ["matmul:37x72x77", "conv2d:1x8x12x16x3x2", "depthwise:1x16x10x3x1", "softmax:9x100"]
SHAPES = ["--shape", "image/0=1x3x8x8", "--shape", "ids=1x6"]

needs_gpu = pytest.mark.skipif(not tvm.cuda().exist, reason="there is no CUDA device")


def build(func, target):
    return tvm.tirx.build(func.with_attr("global_symbol", "main"), target)


def points_of(sketch, rng):
    drawn = ({k: rng.choice(values) for k, values in sketch.knobs.items()} for _ in range(5000))
    return [sketch.guesses()[0], *[next(filter(sketch.allowed, drawn))] * bool(sketch.knobs)]


def as_serial_loops(mod):
    """Run a GPU's threads one after another, which keeps the schedule's meaning."""
    text = re.sub(r'T\.thread_binding\((.*?), thread="[\w.]+"', r"T.serial(\1", mod.script())
    text = re.sub(r', scope="[\w.]+"|T\.sblock_attr\(.*buffer_dim_align.*', "", text)
    return tvm.script.from_source(text)["main"]


@pytest.mark.parametrize("spec", SPECS)
def test_every_gpu_sketch_fits_replays_generates_cuda_and_computes_the_right_values(spec):
    mod, rng = normalize(named_kernel(spec)), random.Random(0)
    case = reference.make(mod)
    ((place, _),) = case.expected.items()
    for sketch in [*backends.own_sketches(mod, CUDA), backends.stock_sketches(mod, CUDA)[-1]]:
        for point in points_of(sketch, rng):
            trace = json.loads(
                json.dumps(meta_schedule.trace_json(sketch.apply(mod, CUDA, point).trace))
            )
            sch = meta_schedule.replay(trace, mod, CUDA)
            verify(sch, CUDA)
            assert "threadIdx.x" in build(sch.mod["main"], CUDA).imports[0].inspect_source()
            tensors = [tvm.runtime.tensor(array) for array in case.arguments]
            build(as_serial_loops(sch.mod), "llvm")(*tensors)
            assert case.mismatch(place, tensors[place].numpy()) is None, (sketch.name, point)


def test_a_small_gpus_limits_bound_the_default_and_the_space():
    mod, rng = normalize(named_kernel("matmul:256x256x256")), random.Random(0)
    with pytest.raises(tunebook.TunebookError, match="more threads or shared memory"):
        verify(backends.default_schedule(mod, CUDA), SMALL_GPU)
    with pytest.raises(tunebook.TunebookError, match="bound to no thread"):
        verify(tvm.s_tir.Schedule(mod), CUDA)
    verify(backends.default_schedule(mod, SMALL_GPU), SMALL_GPU)

    (roomy,), (tight,) = (backends.stock_sketches(mod, target) for target in (CUDA, SMALL_GPU))
    assert not tight.allowed(roomy.guesses()[0])
    for _ in range(4):
        verify(tight.apply(mod, SMALL_GPU, points_of(tight, rng)[-1]), SMALL_GPU)


def test_symbolic_and_scalar_kernels_get_threads():
    x = te.placeholder((te.var("n"), 96))
    y, k = te.placeholder((200,)), te.reduce_axis((0, 200))
    doubled, total = (
        te.compute(x.shape, lambda i, j: x[i, j] * 2),
        te.compute((), lambda: te.sum(y[k], k)),
    )
    for tensors in ([x, doubled], [y, total]):
        mod = normalize(te.create_prim_func(tensors))
        sketch = Threads(mod, CUDA)
        func = sketch.apply(mod, CUDA, sketch.guesses()[0]).mod["main"]
        assert "__global__" in build(func, CUDA).imports[0].inspect_source()


def test_an_untuned_model_compiles_for_cuda(tmp_path):
    small_model(tmp_path / "net.onnx")
    options = "--target", "cuda -arch=sm_80", "-o", tmp_path / "net.so", "--json"
    compiled = json.loads(invoke("compile", tmp_path / "net.onnx", *SHAPES, *options).stdout)
    assert {kernel["source"] for kernel in compiled["kernels"]} == {"default"}
    assert (tmp_path / "net.so").stat().st_size
    if not tvm.cuda().exist:
        assert compiled["check"]["status"] == "skipped"
        assert "this machine has no cuda device" in compiled["check"]["reason"]
        refused = invoke("tune", SPECS[0], "--db", tmp_path, *options[:2], status=1)
        assert "this machine has no cuda device" in refused.stderr


@pytest.mark.usefixtures("shared_forkserver")
def test_with_made_up_times_cuda_tuning_builds_a_database_that_serves(tmp_path):
    result = tune_with(LaterIsFaster, "matmul:64x128x64", tmp_path, target=CUDA, trials=10)

    assert (result.failed, len(stock_database(tmp_path))) == (0, 10)
    assert {note["sketch"].partition("-")[0] for note in notes(tmp_path)} == {
        "dlight",
        "threads",
        "trace",
    }
    for rows, source in ((64, "exact"), (256, "borrowed")):
        options = "--db", tmp_path, "--target", CUDA, "-o", tmp_path / "kernel.so", "--json"
        compiled = json.loads(invoke("compile", f"matmul:{rows}x128x64", *options).stdout)
        assert compiled["kernels"][0]["source"] == source


@needs_gpu
def test_a_model_tunes_compiles_and_runs_on_the_gpu(tmp_path):
    feeds = small_model(tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", **feeds)
    model = tmp_path / "net.onnx", *SHAPES, "--target", "cuda", "--db", tmp_path / "db"
    tuned = json.loads(invoke("tune", *model, "--trials", 24, "--json").stdout)
    invoke("compile", *model, "-o", tmp_path / "net.so")
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    invoke("run", tmp_path / "net.so", *files)

    assert all(kernel["best_s"] for kernel in tuned["kernels"])
    outputs = np.load(tmp_path / "out.npz").values()
    for found, expected in zip(outputs, onnx_outputs(tmp_path / "net.onnx", feeds), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@needs_cross_tools
@pytest.mark.parametrize("spec", SPECS)
def test_aarch64_kernels_compute_the_right_values_under_qemu(arm_runner, tmp_path, spec):
    mod, target = normalize(named_kernel(spec)), targets.resolve(ARM)
    case, sketch = reference.make(mod), backends.own_sketches(mod, target)[0]
    (place,) = case.expected
    for point in points_of(sketch, random.Random(0)):
        func = with_vector_math(sketch.apply(mod, target, point).mod["main"])
        found = run_kernel(arm_runner, build(func, target), target, case.arguments, tmp_path)
        assert case.mismatch(place, found[place]) is None


@needs_cross_tools
def test_a_model_cross_compiles_or_names_the_compiler_that_it_needs(tmp_path, monkeypatch):
    small_model(tmp_path / "net.onnx")
    invoke("compile", tmp_path / "net.onnx", *SHAPES, "--target", ARM, "-o", tmp_path / "net.so")
    assert (tmp_path / "net.so").read_bytes()[18] == 183  # ELF's number for AArch64

    other = "compile", "softmax:4x8", "--target", "llvm -mtriple=powerpc64le-linux-gnu", "-o"
    refused = invoke(*other, tmp_path / "other.so", status=1)
    assert "powerpc64le-linux-gnu-gcc, or the one that TUNEBOOK_CROSS_CC names" in refused.stderr
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert link.library_suffix(targets.resolve(ARM)) == ".tar"


@pytest.mark.skipif("x86_64" not in targets.triple(targets.resolve()), reason="x86's features")
def test_any_instruction_set_that_this_machine_lacks_is_an_error(monkeypatch):
    here = targets.resolve()
    machine.require_runs_here(here)
    # No processor has both of these.
    beyond = targets.resolve(targets.as_json(here) | {"mattr": ["+xop", "+amx-tile"]})
    with pytest.raises(tunebook.TunebookError, match=r"(xop|amx-tile).*this machine lacks"):
        machine.require_runs_here(beyond)
    monkeypatch.setattr(targets._core, "missing_features", lambda: ["sse4.2"])
    with pytest.raises(tunebook.TunebookError, match=r"uses .*sse4\.2, which this machine lacks"):
        machine.require_runs_here(here)


@pytest.mark.skipif("x86_64" not in targets.triple(targets.resolve()), reason="x86's features")
@pytest.mark.parametrize(("hidden", "vector_bytes"), [("avx512f", 32), ("avx", 16)])
def test_the_default_target_lacks_what_a_hypervisor_hides(hidden, vector_bytes, monkeypatch):
    monkeypatch.setattr(targets.codegen, "llvm_get_system_cpu", lambda: "cascadelake")
    monkeypatch.setattr(targets._core, "missing_features", lambda: [hidden, "sve"])
    target = targets.resolve()
    assert not [name for name in targets.features(target) if name.startswith(hidden[:6])]
    assert cpu_of(target).vector_bytes == vector_bytes
    machine.require_runs_here(target)
    assembly = tvm.tirx.build(named_kernel("softmax:4x16"), target).inspect_source("asm")
    assert ("vmov" in assembly) == (hidden != "avx")
