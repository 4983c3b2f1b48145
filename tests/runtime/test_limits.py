"""What a kernel must do at the least, and the warning about one that takes far longer."""

import json

import numpy as np
import pytest
from onnx_support import Builder
from tvm_support import invoke

import tunebook
from tunebook._runtime import profile
from tunebook._runtime.limits import Rates, measure_rates


@pytest.fixture
def library(tmp_path):
    g = Builder()
    rows = g.Gather(g.weights(5000, 64), g.indices("n", below=5000))
    compiled = tunebook.compile(
        g.model(g.MatMul(rows, g.weights(64, 96))), dims={"n": (1, 400)}, check=False
    )
    compiled.export_library(path := tmp_path / "model.so")
    return path


def test_limits_follow_the_sizes_of_a_call(library, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "measure_rates", lambda *_: Rates(1e15, 1e18, 1e18))
    for n in 3, 200:
        np.savez(inputs := tmp_path / "in.npz", x0=np.arange(n))
        done = invoke("profile", library, "--inputs", inputs, "--repeat", 1, "--json")
        limits = sorted(kernel["limit_s"] for kernel in json.loads(done.stdout)["kernels"])
        # A gather reads only the rows that it takes, and the matmul is bound by its arithmetic.
        assert limits[-1] == pytest.approx(2 * n * 64 * 96 / 1e15, abs=0)
        assert limits[-2] == pytest.approx(2 * n * 64 * 4 / 1e18, rel=0.1, abs=0)


def test_every_rate_is_measured(library):
    assert all(0 < rate < 1e15 for rate in vars(measure_rates(2, 2**22)).values())


@pytest.mark.parametrize(
    ("time_s", "limit_s", "total_s", "is_named"),
    [(0.05, 0.002, 0.1, True), (0.05, 0.04, 0.1, False), (0.05, 0.002, 1, False)],
)
def test_only_a_kernel_that_is_far_off_and_matters_is_named(time_s, limit_s, total_s, is_named):
    kernel = profile.KernelTime("k", 1, time_s, time_s / total_s, nodes=["Pow7"], limit_s=limit_s)
    named = profile.cliffs(profile.Profile(total_s, 0, 1, 1, [kernel]))
    assert ["Pow7" in sentence for sentence in named] == [True] * is_named


def test_compile_names_the_nodes_of_a_kernel_far_from_its_limit():
    g = Builder()
    # The C library takes hundreds of cycles for the remainder of such a quotient.
    x = g.input(30, 1000, dtype="float64")
    y = g.Mod(g.Mul(x, g.constant(1e300, "float64")), g.constant(3.7, "float64"), fmod=1)
    with pytest.warns(UserWarning, match=r"takes \d+% of a run.*It computes .*Mod1"):
        tunebook.compile(g.model(y))
