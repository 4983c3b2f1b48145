"""Makes a model in which an extra input for each layer switches between two number formats.

One library then shows the error of any mix of the two, so a search needs no build for each.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tunebook._compiler import pipeline
from tunebook._compiler.kernels import kernels_of
from tunebook._compiler.prepared import Prepared
from tunebook._compiler.signature import signature_of
from tunebook._ir.calls import rewrite
from tunebook._kernels.choices import Answers, Asked, Question
from tunebook._tvm.lock import tvm_lock

_COPY = "_narrowed"


def switch_name(layer: str) -> str:
    return f"{layer}_switch"


def prepare_probe(
    prepared: Prepared, layers: Sequence[Asked], wide: Answers, narrow: Answers
) -> Prepared:
    """Compute these layers both ways. Where its switch is true, a layer gives its narrow result."""
    model, graph = prepared.models[0], layers[0].graph
    main = graph["main"]
    in_main = set(relax.analysis.bound_vars(main))
    names = {var: a.question.layer for a in layers for var in a.question.variables}
    scalar = relax.TensorType([], "bool")
    switches = {name: relax.Var(switch_name(name), scalar) for name in names.values()}

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if var not in names or var not in in_main:
            return None
        switch, own, copy = switches[names[var]], builder.emit(call), names[var] + _COPY
        other = builder.emit(call, copy)
        if not isinstance(call.ty, tvm.ir.TupleType):
            return relax.op.where(switch, other, own)
        places = range(len(call.ty.fields))
        return relax.Tuple([builder.emit(relax.op.where(switch, other[n], own[n])) for n in places])

    def answers(question: Question) -> str:
        if question.layer.endswith(_COPY):
            return narrow(replace(question, layer=question.layer.removesuffix(_COPY)))
        return wide(question) if question.layer else narrow(question)

    with tvm_lock:
        mod, params = graph.clone(), [*main.params, *switches.values()]
        mod["main"] = relax.Function(params, main.body, main.ret_ty, main.is_pure, main.attrs)
        mod = rewrite(mod, rule)
        mod = pipeline.prepare(mod, prepared.target, True, answers, None, layers[0].pass_name)
    inputs = model.inputs and (*model.inputs, *map(switch_name, switches))
    probe = replace(model, mod=mod, inputs=inputs)
    return Prepared([probe], kernels_of([mod], [model.name]), prepared.target, True)


def identity(prepared: Prepared, layers: Sequence[Asked]) -> str:
    """Return a digest of a model's content and of the sizes that it is compiled for."""
    model = prepared.models[0]
    content = model.sha256 or tvm_ffi.structural_hash(layers[0].graph["main"])
    shapes = [entry.shape for entry in signature_of(model, prepared.target).inputs]
    return hashlib.sha256(
        repr((content, shapes, sorted(model.bounds.items()))).encode()
    ).hexdigest()
