"""One library for every x86-64 processor, run here and under emulated ones."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
import tvm_ffi
from onnx_support import Builder, session
from tvm import relax
from tvm_support import invoke

import tunebook
from tunebook._tvm import portable

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not portable.AVX2.runs_here, reason=f"this is {platform.machine()}"
)
emulated = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-user is not installed")
SHAPE = 1, 32, 14, 14


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model with Winograd's weights, float ones and 8-bit ones, and its two libraries."""
    folder, g = tmp_path_factory.mktemp("x86"), Builder()
    image = g.Relu(g.Conv(g.input(*SHAPE), g.weights(128, 32, 3, 3, scale=0.1), pads=[1] * 4))
    wide = g.MatMul(g.Reshape(image, [-1, 896]), g.weights(896, 1000, scale=0.1))
    whole = g.QuantizeLinear(wide, 0.1, g.constant(128, "uint8"))
    sums = g.MatMulInteger(whole, g.constant(g.rng.integers(-60, 60, (1000, 2048)), "int8"))
    onnx.save(g.model(wide, g.Mul(g.Cast(sums, to=1), 0.01)), folder / "net.onnx")
    invoke("compile", folder / "net.onnx", "--target", "x86-64", "-o", folder / "all.so")
    invoke("compile", folder / "net.onnx", "--no-check", "-o", folder / "native.so")
    ffi, runtime = (Path(package.__file__).parent for package in (tvm_ffi, tvm))
    source = Path(__file__).parents[2] / "examples/run_library.c"
    libraries = [f"-L{ffi}/lib", f"-L{runtime}/lib", f"-Wl,-rpath,{ffi}/lib:{runtime}/lib"]
    libraries += ["-Wl,--no-as-needed", "-ltvm_ffi", "-ltvm_runtime"]
    subprocess.run(["cc", source, "-o", folder / "run", f"-I{ffi}/include", *libraries], check=True)
    return folder


def expected(folder):
    return session(onnx.load(folder / "net.onnx")).run(None, {"x0": np.ones(SHAPE, "float32")})[0]


def under(processor, *command):
    command = ["qemu-x86_64", "-cpu", processor, *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_holds_code_for_each_level_and_the_weights_once(folder):
    names = ["avx512-vnni", "avx512", "avx2-vnni", "avx2"]
    assert json.loads(invoke("info", folder / "all.so", "--json").stdout)["targets"] == names
    assert f"Targets: {', '.join(names)}" in invoke("info", folder / "all.so").stdout
    assert (folder / "all.so").stat().st_size < 1.1 * (folder / "native.so").stat().st_size
    code = subprocess.check_output(["objdump", "-d", folder / "all.so"], text=True).splitlines()
    for instruction in "vfmadd", "vpmaddubsw", "vpdpbusd":
        for register in "%ymm", "%zmm":
            assert any(instruction in line and register in line for line in code)
    assert not any("gather" in line for line in code)


@pytest.mark.parametrize("asked", portable.LEVELS, ids=lambda level: level.name)
def test_a_level_is_picked_only_if_the_processor_has_it(folder, tmp_path, monkeypatch, asked):
    monkeypatch.setenv("TUNEBOOK_X86_TARGET", asked.name)
    library = shutil.copy(folder / "all.so", tmp_path)  # the system loads each file only once
    level = asked if asked.runs_here else portable.leading_level()
    target = json.loads(invoke("info", library, "--json").stdout)["target"]
    assert (target["mcpu"], target.get("mattr")) == (level.mcpu, level.config().get("mattr"))
    machine = relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())
    outputs = machine["main"](tvm.runtime.tensor(np.ones(SHAPE, "float32")))
    np.testing.assert_allclose(outputs[0].numpy(), expected(folder), atol=1e-3)


@emulated
def test_it_is_right_on_a_haswell_from_c(folder):
    done = under("Haswell", folder / "run", folder / "all.so", *SHAPE)
    printed = np.array(done.stdout.split(), float)
    np.testing.assert_allclose(printed, expected(folder).ravel()[:8], atol=1e-3)


@emulated
def test_an_older_processor_is_refused(folder):
    done = under("IvyBridge", folder / "run", folder / "all.so", *SHAPE)
    assert done.returncode == 1
    assert "needs an x86-64 processor with AVX2" in done.stderr
    loading = f"import tunebook; tunebook.load({str(folder / 'all.so')!r})"
    assert "the library uses avx2," in under("IvyBridge", sys.executable, "-c", loading).stderr


def test_an_archive_is_refused(folder):
    with pytest.raises(tunebook.TunebookError, match="needs a linked library"):
        tunebook.compile("softmax:4x4", target="x86-64").export_library(folder / "kernel.tar")
