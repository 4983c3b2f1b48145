"""Building and linking: in parts, from several threads, and with the user's compiler."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relax, te
from tvm_support import HOST, Net, onnx_outputs, relax_model, run_executable

import tunebook
from tunebook._compiler import link
from tunebook._compiler.build import build, substitute
from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.kernels import kernels_of
from tunebook._compiler.passes.fuse import variables_of

X = np.random.default_rng(0).normal(size=(4, 16)).astype("float32")


def dense(columns):
    net = Net(x=[4, 16])
    return net.model(net.op("Softmax", net.op("MatMul", "x", net.weights(16, columns))))


@pytest.fixture(scope="module")
def compiled():
    return tunebook.compile(dense(8), target=HOST)


def assert_is_right(executable, columns=8):
    (expected,) = onnx_outputs(dense(columns), {"x": X})
    np.testing.assert_allclose(run_executable(executable, X)[0], expected, atol=1e-6)


def test_calls_from_several_threads_are_right_and_leave_the_descriptors_alone():
    def streams():
        return [os.fstat(number).st_ino for number in (1, 2)]

    before, widths = streams(), (3, 4, 5)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(tunebook.compile, dense(width), target=HOST) for width in widths]
        for width, job in zip(widths, jobs, strict=True):
            assert streams() == before
            assert_is_right(job.result(), width)
    assert streams() == before


@pytest.mark.parametrize("command", ["cc -pipe", "env cc", "'{cc}' -pipe", "{cc}"])
def test_cc_may_have_arguments_or_spaces(command, compiled, tmp_path, monkeypatch):
    folder = tmp_path / 'a "b" é'
    folder.mkdir()
    (folder / "my cc").symlink_to(shutil.which("cc"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("CC", command.format(cc=folder / "my cc"))
    link.export(compiled, HOST, folder / "model.so")
    assert_is_right(tvm.runtime.load_module(str(folder / "model.so")))


@pytest.mark.parametrize(
    ("command", "cause"),
    [("absent -pipe", "CC names absent"), ("cc '", "CC is no command"), ("cc -wrong", "-wrong")],
)
def test_a_wrong_cc_is_named(command, cause, compiled, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("CC", command)
    with pytest.raises(tunebook.TunebookError, match=cause):
        link.export(compiled, HOST, tmp_path / "model.so")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux" or os.uname().machine != "x86_64", reason="x86-64 ELF")
def test_large_weights_lie_after_the_code_and_its_data(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_LARGE_BYTES", 100)
    link.export(compiled, HOST, library := tmp_path / "model.so")
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    assert sections.index(".lrodata") > sections.index(".bss")
    assert_is_right(tvm.runtime.load_module(str(library)))


def test_equal_kernels_are_built_once():
    data = te.placeholder((tvm.tirx.const(4, "int64"), tvm.tirx.const(16, "int64")))
    func = te.create_prim_func([data, data + data]).without_attr("global_symbol")
    builder = relax.BlockBuilder()
    # The builder would take the second for the first, so it starts as another function.
    kernels = [builder.add_func(func.with_attr("other", n), f"kernel{n}") for n in (1, 2)]
    for var in kernels:
        builder.update_func(var, tvm.s_tir.renew_defs(func))
    x = relax.Var("x", relax.TensorType([4, 16], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output([builder.emit(relax.call_tir(k, [x], x.ty)) for k in kernels])

    mod = tunebook.prepare(builder.get(), HOST)
    (kernel,) = kernels_of([mod], ["main"])

    assert (kernel.weight, len(kernel.functions[0])) == (2, 1)
    assert len(variables_of(mod, kernel.name)) == 2
    for result in run_executable(tunebook.compile(builder.get(), target=HOST), X):
        np.testing.assert_array_equal(result, 2 * X)


def test_a_schedule_that_does_not_build_gives_way_and_is_named(caplog):
    def double(builder, x):
        return [builder.emit_te(lambda a: te.compute(a.shape, lambda *i: a[i] * 2, "b"), x)]

    mod = tunebook.prepare(relax_model(double, ([4, 16], "float32")), HOST)
    (kernel,) = kernels_of([mod], ["main"])
    sch = tvm.s_tir.Schedule(kernel.mod)
    for loop in sch.get_loops("b"):
        sch.parallel(loop)  # TVM refuses nested parallel loops only when it generates code
    substitute(mod, kernel.functions[0], sch.mod["main"])

    np.testing.assert_array_equal(run_executable(build(mod, HOST), X)[0], 2 * X)
    assert f"the kernel {kernel.name} will be slow" in caplog.text


def test_a_kernel_without_weights_is_exported(tmp_path):
    link.export(tvm.tirx.build(named_kernel("softmax:4x16"), HOST), HOST, tmp_path / "kernel.so")
    tensors = [tvm.runtime.tensor(X) for _ in range(2)]
    tvm.runtime.load_module(str(tmp_path / "kernel.so"))["main"](*tensors)
    np.testing.assert_allclose(tensors[1].numpy(), np.exp(X) / np.exp(X).sum(1)[:, None], atol=1e-6)
