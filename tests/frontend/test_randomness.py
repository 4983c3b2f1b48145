"""Random operators in a service's workers."""

import subprocess
import sys

import onnx
from onnx_support import Builder
from tvm_support import invoke

# Each child starts with the same state of the C library, and much the same processor clock.
WORKERS = """
import os, sys, numpy, tunebook
model = tunebook.load(sys.argv[1])
for _ in range(200):
    if not os.fork():
        (noise,) = model(numpy.zeros(4, "float32")).values()
        os.write(1, noise.tobytes().hex().encode() + b" ")
        os._exit(0)
    os.wait()
"""


def test_forked_workers_draw_different_noise(tmp_path):
    g = Builder()
    onnx.save(g.model(g.RandomUniformLike(g.input(4))), tmp_path / "m.onnx")
    invoke("compile", tmp_path / "m.onnx", "--no-check", "-o", tmp_path / "m.so")
    printed = subprocess.check_output([sys.executable, "-c", WORKERS, tmp_path / "m.so"])
    assert len(set(printed.split())) == 200
