"""The memory that each kernel touches, the part that misses the caches, and its roofline time."""

import math
from dataclasses import dataclass
from typing import Any

import tvm

from tunebook._compiler.inputs import index_limit
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import Prepared
from tunebook._ir.analysis import item_bytes
from tunebook._ir.calls import calls, graphs, op_name, values_of
from tunebook._runtime.limits import LARGEST_WORKING_SET, Rates
from tunebook._tvm.processor import cpu_of

# A smaller argument is read so fast that it does not matter whether it is in a cache.
_SMALLEST_COLD = 8 * 2**10
# Cold timing replaces these types with random values. Wider integers may be sizes or indices.
_SWAPPABLE = ("float16", "float32", "float64", "int8", "uint8", "int16")
_SHORT_INTEGERS = ("int8", "uint8", "int16")


@dataclass(frozen=True)
class Footprint:
    """What one call of a kernel reads and writes."""

    #: Indices of the weights and model inputs that the rest of the model evicts from the caches.
    cold_arguments: tuple[int, ...] = ()
    cold_bytes: int = 0
    warm_bytes: int = 0
    #: The bytes that one run of its model touches.
    working_set: int = 0
    #: Its arithmetic, in operations on 32-bit floats.
    flops: float = 0

    def limit_s(self, rates: Rates) -> float:
        """Return the roofline time: the least that a call's arithmetic and memory traffic allow."""
        return rates.limit_s(self.flops, self.cold_bytes, self.warm_bytes)


def footprints(prepared: Prepared, model_bytes: int | None = None) -> dict[str, Footprint]:
    """Return the footprint of each tunable kernel, by its name.

    ``model_bytes`` says that the models are parts of a larger one, which reads that much in a run.
    Their inputs have then just been computed, and are warm.
    """
    kernels = [kernel for kernel in prepared.kernels if kernel.is_tunable]
    sizes = {kernel.name: _bytes(kernel) for kernel in kernels}
    weights: dict[str, set[int]] = {kernel.name: set() for kernel in kernels}
    working_sets = []
    for number, model in enumerate(prepared.models):
        names = {f: kernel.name for kernel in kernels for f in kernel.functions.get(number, ())}
        params = {param for _, func in graphs(model.mod) for param in func.params}
        inputs = params if model_bytes is None else set()
        read: dict[Any, int] = {}
        largest_rest = 0
        for call in calls(model.mod):
            name = names.get(call.args[0].name_hint) if op_name(call) == "call_tir" else None
            if name is None:
                continue
            arguments = enumerate(getattr(call.args[1], "fields", ()))
            own = {
                at: a for at, a in arguments if a in inputs or isinstance(a, tvm.ir.GenericConst)
            }
            weights[name] |= own.keys()
            read |= {argument: sizes[name][at] for at, argument in own.items()}
            largest_rest = max(largest_rest, sum(sizes[name]) - sum(sizes[name][at] for at in own))
        working_sets.append(min(sum(read.values()) + largest_rest, LARGEST_WORKING_SET))

    def footprint(kernel: Kernel) -> Footprint:
        own, working_set = sizes[kernel.name], max(working_sets[n] for n in kernel.calls)
        working_set = working_set if model_bytes is None else model_bytes
        dtypes = [str(param.dtype) for param in kernel.mod["main"].params]
        cold = [at for at in sorted(weights[kernel.name]) if own[at] >= _SMALLEST_COLD]
        cold = [at for at in cold if dtypes[at] in _SWAPPABLE]
        cold_bytes = sum(own[at] for at in cold)
        # The widest instructions for short integers do four times the work of those for floats.
        flops = kernel.flops / (4 if any(dtypes[at] in _SHORT_INTEGERS for at in cold) else 1)
        if working_set <= cpu_of(prepared.target).l2_bytes:
            cold, cold_bytes = [], 0
        if 2 * cold_bytes > working_set:
            cold = []  # its weights are most of the working set, so repeated calls evict them
        return Footprint(tuple(cold), cold_bytes, sum(own) - cold_bytes, working_set, flops)

    return {kernel.name: footprint(kernel) for kernel in kernels}


def weight_bytes(mod: tvm.IRModule) -> int:
    """Return the bytes of a model's weights, capped where more would not change cache misses."""
    tuples = (call.args[1] for call in calls(mod) if op_name(call) == "call_tir")
    operands = {operand for own in tuples for operand in getattr(own, "fields", ())}
    sizes = (values_of(x).nbytes for x in operands if isinstance(x, tvm.ir.GenericConst))
    return min(sum(sizes), LARGEST_WORKING_SET)


def _bytes(kernel: Kernel) -> list[int]:
    """Return the bytes that a call touches in each argument."""
    func = kernel.mod["main"]
    sizes = [math.prod(map(int, p.shape)) * item_bytes(p.dtype) for p in func.params]
    if index_limit(func) is None:
        return sizes
    # A gather reads an unknown part of its table, and its indices must not be replaced.
    return [*[0] * (len(sizes) - 1), sizes[-1]]
