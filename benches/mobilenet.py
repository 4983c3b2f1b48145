"""Writes MobileNetV2 (Sandler et al., 2018) as ONNX, with seeded random weights.

    python benches/mobilenet.py OUT.onnx

Batch norms and ReLU6 stay as an exporter gives them: separate BatchNormalization and Clip nodes.
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Expansion, output channels, repeats and first stride of each stage.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class Graph:
    def __init__(self):
        self.rng, self.nodes, self.constants = np.random.default_rng(0), [], []

    def constant(self, values):
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, "float32"), name))
        return name

    def node(self, kind, *inputs, **attributes):
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def unit(self, x, inputs, outputs, size=1, stride=1, groups=1, clip=True):
        shape = (outputs, inputs // groups, size, size)
        spread = ((2 if clip else 0.5) / np.prod(shape[1:])) ** 0.5
        weights = self.constant(self.rng.normal(0, spread, shape))
        x = self.node("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        ranges = (0.8, 1.2), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2)
        statistics = [self.constant(self.rng.uniform(*span, outputs)) for span in ranges]
        x = self.node("BatchNormalization", x, *statistics)
        return self.node("Clip", x, self.constant(0), self.constant(6)) if clip else x


def write(path):
    graph = Graph()
    x, channels = graph.unit("input", 3, 32, size=3, stride=2), 32
    for expansion, outputs, repeats, first_stride in STAGES:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = channels * expansion
            y = graph.unit(x, channels, wide) if expansion > 1 else x
            y = graph.unit(y, wide, wide, size=3, stride=stride, groups=wide)
            y = graph.unit(y, wide, outputs, clip=False)
            x = graph.node("Add", x, y) if stride == 1 and channels == outputs else y
            channels = outputs
    x = graph.node("Flatten", graph.node("GlobalAveragePool", graph.unit(x, channels, 1280)))
    weights = graph.constant(graph.rng.normal(0, 1280**-0.5, (1000, 1280)))
    x = graph.node("Gemm", x, weights, graph.constant(np.zeros(1000)), transB=1)
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 1000])
    body = helper.make_graph(graph.nodes, "mobilenetv2", [image], [logits], graph.constants)
    onnx.save(
        helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


if __name__ == "__main__":
    write(sys.argv[1])
