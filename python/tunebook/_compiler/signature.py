"""Describes a model for the library that is built from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tunebook._compiler.frontend.model import Model
from tunebook._compiler.inputs import index_limit
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.passes.fuse import variables_of
from tunebook._compiler.work import weight_places, work_of
from tunebook._core import __version__
from tunebook._ir.analysis import constant
from tunebook._ir.calls import NAME_SEPARATOR, dtype_of
from tunebook._ir.lowering import is_handwritten
from tunebook._kernels.formats.table import FLOAT32, named
from tunebook._kernels.kinds import format_name
from tunebook._runtime.signature import FUNCTION, KernelInfo, Signature, Size, TensorInfo
from tunebook._tvm import targets
from tunebook._tvm.lock import tvm_lock
from tunebook._tvm.processor import cpu_of


def signature_of(
    model: Model,
    target: tvm.target.Target,
    kernels: Sequence[Kernel] = (),
    sources: Mapping[str, str] | None = None,
) -> Signature:
    """Describe a model. ``sources`` says, by name, where each kernel's schedule came from."""
    main = model.mod["main"]
    variables = _variables(main)
    results = list(_flattened(main.body.body))
    names: Sequence[str] = model.outputs or ()
    if len(names) != len(results):
        names = [f"output_{number}" for number in range(len(results))]
    outputs = [_describe(n, result, variables) for n, result in zip(names, results, strict=True)]

    funcs = [f for f in model.mod.functions.values() if isinstance(f, tirx.PrimFunc)]
    limits = [limit for limit in map(index_limit, funcs) if limit is not None]
    weights = weight_places(model.mod)
    return Signature(
        inputs=inputs_of(model),
        outputs=tuple(outputs),
        index_limit=min(limits, default=None),
        target=targets.as_json(target),
        features=targets.features(target),
        bounds=dict(model.bounds),
        kernels=[
            *(_kernel(k, model, target, (sources or {})[k.name], weights) for k in kernels),
            *_handwritten(model, weights),
        ],
        model_sha256=model.sha256,
        tunebook=__version__,
        tvm=str(tvm.__version__),
        branch_inputs=list(model.branch_inputs),
    )


def inputs_of(model: Model) -> tuple[TensorInfo, ...]:
    main = model.mod["main"]
    names, variables = model.inputs or [str(param.name) for param in main.params], _variables(main)
    inputs = (_describe(n, p, variables) for n, p in zip(names, main.params, strict=True))
    return tuple(replace(i, shape=model.branch_inputs.get(i.name, i.shape)) for i in inputs)


def _variables(main: Any) -> list[Any]:
    sizes = (size for param in main.params for size in _sizes(param.ty) or ())
    return [size for size in sizes if isinstance(size, tvm.ir.Var)]


def attach(signature: Signature, mod: tvm.IRModule) -> None:
    """Add a function that returns the signature as JSON. Stock TVM has no need to call it."""
    builder = relax.BlockBuilder()
    with tvm_lock, builder.function(FUNCTION, []):
        builder.emit_func_output(relax.const(np.frombuffer(signature.to_json(), "uint8").copy()))
    mod[FUNCTION] = builder.get()[FUNCTION]


def _sizes(kind: Any) -> list[Any] | None:
    shape = getattr(kind, "shape", None)
    if isinstance(shape, relax.ShapeExpr):
        return list(shape.values)
    return [None] * kind.ndim if isinstance(kind, relax.TensorType) and kind.ndim >= 0 else None


def _describe(name: str, value: Any, variables: list[Any]) -> TensorInfo:
    """Describe a tensor. A symbolic size is named only if it is among ``variables``."""

    def described(size: Any) -> Size:
        if size is None:
            return None
        return str(size.name) if any(map(size.same_as, variables)) else constant(size)

    sizes = _sizes(value.ty)
    return TensorInfo(
        name, None if sizes is None else tuple(map(described, sizes)), dtype_of(value)
    )


def _flattened(expr: Any) -> Iterator[Any]:
    if not isinstance(expr.ty, tvm.ir.TupleType):
        yield expr
        return
    for index in range(len(expr.ty.fields)):
        item = relax.BlockBuilder().normalize(relax.TupleGetItem(expr, index))
        yield from _flattened(item)


def _kernel(
    kernel: Kernel,
    model: Model,
    target: tvm.target.Target,
    source: str,
    weights: Mapping[str, set[int]],
) -> KernelInfo:
    # A lone kernel is renamed when it is wrapped in a graph.
    functions = [name if name != "main" else "kernel" for name in kernel.functions[0]]
    flops = kernel.flops if kernel.is_tunable else None
    info = KernelInfo(kernel.name, functions, flops, source, _nodes(model, functions))
    if not targets.is_cpu(target):
        return info
    func, cpu = kernel.mod["main"], cpu_of(target)
    format = format_name(func, cpu)
    work = work_of(func, weights[functions[0]], (named(format, cpu) or FLOAT32).rate)
    return replace(info, format=format, work=work)


def _handwritten(model: Model, weights: Mapping[str, set[int]]) -> Iterator[KernelInfo]:
    """Yield the kernels that take no schedule, such as sorts."""
    for var, func in model.mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and is_handwritten(func):
            name = str(var.name_hint)
            work = work_of(func, weights[name])
            yield KernelInfo(name, [name], None, "built in", _nodes(model, [name]), work=work)


def _nodes(model: Model, functions: Sequence[str]) -> list[str]:
    variables = (name for function in functions for name in variables_of(model.mod, function))
    return nodes_of(model, variables)


def nodes_of(model: Model, variables: Iterable[str]) -> list[str]:
    """Return the nodes of the model's file that these variables compute."""
    labels = (label for name in variables for label in name.split(NAME_SEPARATOR))
    return list(dict.fromkeys(filter(None, (_node_of(label, model.nodes) for label in labels))))


def _node_of(variable: str, nodes: Mapping[str, str]) -> str | None:
    """Return the node that a variable is named after. TVM may have added digits to the name."""
    while variable not in nodes and variable[-1:].isdigit():
        variable = variable[:-1]
    return nodes.get(variable)
