"""Gives each layer the number format that a plan has for it. Without a plan, all keep float32."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._ir.analysis import constant
from tunebook._ir.calls import rewrite
from tunebook._ir.flow import Flow, bounds_of, size_at
from tunebook._ir.statements import is_equal
from tunebook._kernels.attention.stages import KIND, Stages
from tunebook._kernels.choices import Question, answer
from tunebook._kernels.kind import settings_of
from tunebook._kernels.kinds import KINDS
from tunebook._kernels.layers import FLOAT32, Surroundings
from tunebook._tvm.processor import cpu_of


def narrow_layers(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    around = Surroundings(mod, Flow(mod), cpu_of(target), _takes_steps(mod))

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        layer = next(filter(None, (kind.layer(around, var, call) for kind in KINDS)), None)
        if layer is None:
            return None
        facts = str(var.name), layer.work, around.takes_steps
        question = Question(layer.site, layer.costs, FLOAT32, [var], *facts)
        format = answer(question)
        return None if format == FLOAT32 else layer.emit(builder, format)

    return rewrite(mod, rule)


def _takes_steps(mod: tvm.IRModule) -> bool:
    """Tell whether some attention may have one query, with keys that have a length of their own."""
    lowest = {name: low for name, (low, _) in bounds_of(mod).items()}
    kernels = (func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc))
    attentions = (Stages(func) for func in kernels if settings_of(func).get("kind") == KIND)
    return any(
        size_at(own.queries, lowest) == 1
        and constant(own.keys) is None
        and not is_equal(own.queries, own.keys)
        for own in attentions
    )
