"""Reading models, and naming what is wrong with them."""

import importlib.util

import onnx
import pytest
import tvm
import tvm_ffi
from tvm_support import BENCHES, Net, small_model

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.kernels import select
from tunebook._compiler.prepared import prepare_all
from tunebook._tvm import targets

SPECS = ["matmul:8x16x4", "conv2d:2x3x9x4x3x2", "depthwise:1x4x8x5x1", "softmax:3x7"]


@pytest.mark.parametrize("spec", SPECS)
def test_named_kernels_are_the_very_modules_of_the_benchmarks(spec):
    source = importlib.util.spec_from_file_location("theirs", BENCHES / "kernels.py")
    theirs = importlib.util.module_from_spec(source)
    source.loader.exec_module(theirs)
    assert tvm_ffi.structural_equal(named_kernel(spec), theirs.kernel(spec))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["saved", "script", "script with imports"])
def test_saved_and_scripted_modules_load_however_they_were_saved(tmp_path, form, encoding):
    mod = named_kernel("matmul:8x16x4")
    text = tvm.ir.save_json(mod) if form == "saved" else mod.script()
    text = text.replace("# from", "from") if form == "script with imports" else text
    (tmp_path / "model").write_text(text, encoding, newline="\r\n")
    assert tvm_ffi.structural_equal(tunebook.prepare(tmp_path / "model"), mod)


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        ("net.onnx", {"image/0": [1, 4, 8, 8]}, "is batchx3x8x8, which 1x4x8x8 is not"),
        (
            "net.onnx",
            {"image/0": [1, 3, 8, 8], "ids": [1, 2], "id": [1]},
            "inputs are image/0, ids",
        ),
        ("odd.onnx", {}, "Frobnicate .*not supported"),
        ("cut.onnx", {}, "cannot read cut.onnx"),
        ("notes.txt", {}, "not ONNX, a saved TVM module or TVMScript"),
        ("absent.onnx", {}, "absent.onnx is not there"),
        ("matmul:8x8", {}, "should be matmul:MxNxK"),
        ("matmul:8x0x8", {}, "positive"),
        ("gemm:8x8x8", {}, "neither a file nor one of the kernels"),
        (3, {}, "not int"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, model, shapes, message):
    monkeypatch.chdir(tmp_path)
    small_model("net.onnx")
    net = Net(x=[2])
    onnx.save(net.model(net.op("Frobnicate", "x")), "odd.onnx")
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "net.onnx").read_bytes()[:900])
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(tunebook.TunebookError, match=message):
        tunebook.prepare(model, shapes=shapes)


def test_equal_kernels_are_one_task_with_their_calls_as_its_weight():
    net, x = Net(x=[4, 16]), "x"
    for _ in range(3):
        x = net.op("Relu", net.op("MatMul", x, net.weights(16, 16)))
    model = net.model(net.op("Softmax", x))
    kernels = prepare_all([model, model], targets.resolve(), None, True).kernels

    assert [(k.name, k.weight) for k in kernels] == [("fused_matmul_relu", 6), ("softmax", 2)]
    assert kernels[0].flops == 2 * 4 * 16 * 16 + 4 * 16
    assert select(kernels, ["*matmul*"], []) == select(kernels, [], "soft*") == kernels[:1]
    with pytest.raises(tunebook.TunebookError, match="are: fused_matmul_relu, softmax"):
        select(kernels, ["conv*"], [])


@pytest.mark.parametrize("target", ["llvm -mcpu=pentium99", "abacus", "llvm -colour=red"])
def test_a_bad_target_is_an_error(target):
    with pytest.raises(tunebook.TunebookError, match=r"pentium99|cannot use the target"):
        tunebook.prepare("matmul:8x8x8", target)
