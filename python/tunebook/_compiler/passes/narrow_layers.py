"""Gives each layer the number format that a plan has for it. Without a plan, all keep float32."""

from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import rewrite
from tunebook._ir.flow import Flow
from tunebook._kernels.choices import Question, answer
from tunebook._kernels.kinds import KINDS
from tunebook._kernels.layers import FLOAT32, Surroundings
from tunebook._tvm.processor import cpu_of


def narrow_layers(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    around = Surroundings(mod, Flow(mod), cpu_of(target))

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        layer = next(filter(None, (kind.layer(around, var, call) for kind in KINDS)), None)
        if layer is None:
            return None
        question = Question(layer.site, layer.costs, FLOAT32, [var], str(var.name), layer.work)
        format = answer(question)
        return None if format == FLOAT32 else layer.emit(builder, format)

    return rewrite(mod, rule)
