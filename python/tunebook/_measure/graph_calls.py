"""Lists the kernel calls of a small graph, so that it can be timed with no model library."""

import itertools
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from tunebook._compiler.prepared import Prepared
from tunebook._errors import TunebookError
from tunebook._ir.calls import op_name, values_of
from tunebook._measure.footprint import footprints
from tunebook._measure.jobs import Call, KernelCalls, View


def kernel_calls(prepared: Prepared, libraries: Mapping[str, str], model_bytes: int) -> KernelCalls:
    """Return the calls of each model in turn. Raise if a step is neither a kernel nor a reshape.

    ``libraries`` has each kernel's library by its name. The models are parts of a larger one,
    which reads ``model_bytes`` in a run.
    """
    cold = {name: own.cold_arguments for name, own in footprints(prepared, model_bytes).items()}
    calls, inputs, outputs, weights = list[Call](), list[View](), list[View](), dict[int, Any]()
    numbers = itertools.count()
    #: The number of the buffer that holds each value, or a list of numbers for a tuple.
    buffers: dict[Any, Any] = {}

    def buffer_of(value: Any) -> Any:
        if isinstance(value, relax.Tuple):
            return list(map(buffer_of, value.fields))
        if isinstance(value, relax.TupleGetItem):
            return buffer_of(value.tuple_value)[value.index]
        if isinstance(value, tvm.ir.GenericConst) and value not in buffers:
            buffers[value] = next(numbers)
            weights[buffers[value]] = values_of(value)
        return buffers.get(value)

    def result_of(call: Any, mod: tvm.IRModule, kernels: Mapping[str, str]) -> Any:
        if op_name(call) != "call_tir":
            raise TunebookError(f"{op_name(call)} is not a kernel")
        function, operands = call.args[0].name_hint, buffer_of(call.args[1])
        if function not in kernels:
            has_blocks = isinstance(mod[function].body, tvm.s_tir.SBlockRealize)
            if not (has_blocks and relax.analysis.has_reshape_pattern(mod[function])):
                raise TunebookError(f"{function} cannot be timed alone")
            return operands[0]
        params, name = mod[function].params, kernels[function]
        results = [next(numbers) for _ in params[len(operands) :]]
        views = (
            _view(n, p.shape, p.dtype) for n, p in zip(operands + results, params, strict=True)
        )
        calls.append(Call(libraries[name], tuple(views), cold[name]))
        return results if isinstance(call.ty, relax.TupleType) else results[0]

    for place, model in enumerate(prepared.models):
        main, tunable = model.mod["main"], (k for k in prepared.kernels if k.is_tunable)
        kernels = {f: kernel.name for kernel in tunable for f in kernel.functions.get(place, ())}
        buffers.update(zip(main.params, numbers, strict=False))
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            value, is_call = binding.value, isinstance(binding.value, tvm.ir.Call)
            buffers[binding.var] = (
                result_of(value, model.mod, kernels) if is_call else buffer_of(value)
            )
        inputs += [_view(buffers[x], x.ty.shape.values, x.ty.dtype) for x in main.params]
        returned = zip(buffer_of(main.body.body), main.body.body.ty.fields, strict=True)
        outputs += [_view(number, kind.shape.values, kind.dtype) for number, kind in returned]
    return KernelCalls(tuple(calls), tuple(inputs), tuple(outputs), weights)


def _view(buffer: int, shape: Any, dtype: Any) -> View:
    return View(buffer, tuple(map(int, shape)), str(dtype))
