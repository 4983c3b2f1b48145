"""A CUDA library holds machine code for its architecture, or else its maker is told why not."""

import json
import struct

import pytest
from tvm_support import Net, invoke

import tunebook
from tunebook._compiler import link
from tunebook._runtime import cuda
from tunebook._runtime.library import load_cuda
from tunebook._tvm import targets

needs_extra = pytest.mark.skipif(bool(cuda.missing_packages()), reason="needs tunebook[cuda]")
needs_no_driver = pytest.mark.skipif(not load_cuda(), reason="TVM compiles the source itself")
CUDA_MACHINE = 190  # in an ELF header


def library(tmp_path, text):
    net, target = Net(x=[4, 16]), targets.resolve(text)
    model = net.model(net.op("Softmax", net.op("Relu", net.op("MatMul", "x", net.weights(16, 8)))))
    link.export(tunebook.compile(model, target=target), target, tmp_path / "model.so")
    return (tmp_path / "model.so").read_bytes()


@needs_extra
@pytest.mark.parametrize("number", [80, 89])
def test_the_library_holds_a_cubin_for_the_named_architecture(tmp_path, number, caplog):
    content = library(tmp_path, f"cuda -arch=sm_{number}")
    cubin = content[content.index(b"\x7fELF", 1) :]
    assert struct.unpack_from("<H", cubin, 18) == (CUDA_MACHINE,)
    assert f"-arch sm_{number} ".encode() in cubin
    assert b"__global__" not in content
    assert "CUDA source" not in caplog.text


@needs_extra
@needs_no_driver
@pytest.mark.parametrize(
    ("target", "cause"), [("cuda", "must name the GPU's"), ("cuda -arch=sm_61", "not for sm_61")]
)
def test_an_architecture_that_nvrtc_lacks_is_named(tmp_path, target, cause, caplog):
    assert b"__global__" in library(tmp_path, target)
    assert cause in caplog.text


@needs_no_driver
def test_without_the_extra_the_library_holds_source_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "missing_packages", lambda: ["cuda-bindings"])
    assert b"__global__" in library(tmp_path, "cuda -arch=sm_80")
    assert "cuda-bindings must be installed to compile it: pip install" in caplog.text
    with pytest.raises(tunebook.TunebookError, match=r"for a CUDA GPU, but .*is not installed"):
        tunebook.load(tmp_path / "model.so")


@needs_no_driver
def test_doctor_and_tune_say_what_cuda_lacks_and_tvm_prints_nothing(tmp_path, capfd):
    facts = json.loads(invoke("doctor", "--json").stdout)
    assert "is not installed" in facts["cuda_lacks"]
    with pytest.raises(tunebook.TunebookError, match=r"no cuda device: .*is not installed"):
        tunebook.tune("matmul:8x8x8", db=tmp_path, target="cuda", trials=1)
    assert capfd.readouterr().err == ""
