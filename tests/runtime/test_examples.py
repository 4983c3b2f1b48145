"""The examples of deploying a library, run as their own comments say."""

import http.client
import json
import re
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm_support import Net, onnx_outputs

import tunebook

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.skipif(sys.platform != "linux", reason="the build line is for GNU's linker")
def test_the_c_program_builds_and_runs_a_library(tmp_path):
    net = Net(x=[2, 16])
    product = net.op("MatMul", "x", net.weights(16, 4))
    graph = net.model(product, net.op("Relu", product))
    tunebook.compile(graph).export_library(str(tmp_path / "net.so"))
    source = Path(shutil.copy(EXAMPLES / "run_library.c", tmp_path)).read_text()
    line = re.search(r"cc .*\\\n.*", source)[0].replace("\\\n *", "")
    folders = f"FFI={Path(tvm_ffi.__file__).parent} TVM={Path(tvm.__file__).parent}"
    subprocess.run(f"{folders}; {line}", shell=True, cwd=tmp_path, check=True)

    def run(*shape):
        command = ["./run_library", "./net.so", *shape]
        return subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    expected = onnx_outputs(graph, {"x": np.ones((2, 16), "float32")})[0]
    printed = np.array(run("2", "16").stdout.split(), float)
    np.testing.assert_allclose(printed, expected.ravel(), atol=1e-5)
    refused = run("3", "16")
    assert (refused.returncode, refused.stderr[:6]) == (1, "Error:")


def test_the_service_answers_at_once_and_survives_a_bad_token(tmp_path):
    table, builder = np.arange(44, dtype="float32").reshape(11, 4), relax.BlockBuilder()
    names = "input_ids", "attention_mask"
    inputs = [relax.Var(name, relax.TensorType((1, 6), "int64")) for name in names]
    with builder.function("main", inputs):
        builder.emit_func_output(relax.op.take(relax.const(table), inputs[0], 0))
    tunebook.compile(builder.get()).export_library(str(tmp_path / "net.so"))
    example = runpy.run_path(str(EXAMPLES / "embedding_service.py"))

    def ask(tokens):
        connection = http.client.HTTPConnection(*server.server_address, timeout=60)
        connection.request("POST", "/", json.dumps(tokens))
        with connection.getresponse() as response:
            return json.load(response)

    with example["make_server"](tmp_path / "net.so", 0) as server, ThreadPoolExecutor(4) as users:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        wrong, long, *answers = users.map(ask, [[11], [1] * 7, *([n, 10] for n in range(8))])
        server.shutdown()
    assert "out of range" in wrong["error"]
    assert "1 to 6 token ids" in long["error"]
    assert [a["embedding"] for a in answers] == [table[[n, 10]].mean(0).tolist() for n in range(8)]
