"""Runs convolutions with channels last."""

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._compiler.passes.pack_weights import has_packable_convolution


def channels_last(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    if not has_packable_convolution(mod):
        return mod
    return relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OIHW"]})(mod)
