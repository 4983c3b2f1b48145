"""Compiles, checks, tunes and calls a small image classifier: demo.py [FOLDER]

It shows each command before it runs it, and leaves its files in FOLDER, or else in demo/.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tunebook

IMAGE = (1, 3, 96, 96)
#: Each convolution's channels in and out, and its stride.
LAYERS = ((3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2))


def classifier() -> onnx.ModelProto:
    rng, nodes, constants = np.random.default_rng(0), [], []

    def weights(*shape: int) -> str:
        values = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32")
        constants.append(numpy_helper.from_array(values, f"weights{len(constants)}"))
        return constants[-1].name

    def node(operator: str, *inputs: str, output: str = "", **attributes: object) -> str:
        name = output or f"{operator.lower()}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    x = "image"
    for before, after, stride in LAYERS:
        x = node("Conv", x, weights(after, before, 3, 3), strides=[stride] * 2, pads=[1] * 4)
        x = node("Relu", x)
    features = node("Flatten", node("GlobalAveragePool", x))
    node("Softmax", node("Gemm", features, weights(10, LAYERS[-1][1]), transB=1), output="scores")
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, IMAGE)
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, (1, 10))
    graph = helper.make_graph(nodes, "classifier", [image], [scores], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def command(line: str) -> None:
    print(f"\n$ {line}", flush=True)
    if status := subprocess.call([sys.executable, "-m", *line.split()]):
        sys.exit(status)


def main(folder: Path, run=command) -> None:
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        onnx.save(classifier(), "net.onnx")
        run("tunebook compile net.onnx -o net.so")
        run("tunebook tune net.onnx --db db --time 40s")
        run("tunebook compile net.onnx --db db -o net.so")
        run("tunebook check net.onnx net.so")
        run("tunebook report db -o report.html")

        model = tunebook.load("net.so")
        scores = model(image=np.random.default_rng(1).random(IMAGE, "float32"))["scores"][0]
    print(f"\nFrom Python, a random image is of class {scores.argmax()} ({scores.max():.0%}).")
    print(f"Open {folder / 'report.html'} to see what tuning gained.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
