"""The distinct kernels of prepared models, and how often each runs."""

import fnmatch
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from tunebook._compiler.pipeline import is_graph
from tunebook._errors import TunebookError
from tunebook._ir.analysis import constant, describe
from tunebook._ir.calls import calls, op_name
from tunebook._tvm.workloads import normalize


@dataclass
class Kernel:
    name: str
    #: The kernel alone, in the form that MetaSchedule keys its records by.
    mod: tvm.IRModule
    #: For each model by its place in the list: its calls in one run, and the functions that it is.
    calls: Counter[int] = field(default_factory=Counter)
    functions: dict[int, list[str]] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        return self.calls.total()

    @property
    def shapes(self) -> list[list[int | None]]:
        params = self.mod["main"].params
        return [[constant(n) for n in p.shape] for p in params if tirx.is_buffer_var(p)]

    @property
    def is_tunable(self) -> bool:
        """Whether all its parameters are tensors of fixed shapes, as timing it requires."""
        is_static = all(None not in shape for shape in self.shapes)
        return is_static and len(self.shapes) == len(self.mod["main"].params)

    @property
    def steps(self) -> int:
        """A rough count of the iterations of its loops, which also serves sizes that vary."""
        stages = describe(self.mod["main"])
        return self.flops // 2 if stages is None else sum(stage.size() for stage in stages)

    @property
    def flops(self) -> int:
        return int(tvm.s_tir.analysis.estimate_tir_flops(self.mod)) if self.is_tunable else 0


def kernels_of(prepared: Sequence[tvm.IRModule], names: Sequence[str]) -> list[Kernel]:
    """Return the kernels of several modules in order of first use, equal ones merged.

    A module's entry in ``names`` stands in for the name "main".
    """
    kernels: dict[Any, Kernel] = {}
    for number, mod in enumerate(prepared):
        for function, count in _uses(mod).items():
            alone = normalize(mod[function])
            key = tvm_ffi.StructuralKey(alone)
            if key not in kernels:
                name = names[number] if function == "main" else function
                if any(kernel.name == name for kernel in kernels.values()):
                    name = f"{name}@{number + 1}"
                kernels[key] = Kernel(name, alone)
            kernels[key].calls[number] += count
            kernels[key].functions.setdefault(number, []).append(function)
    return list(kernels.values())


def _uses(mod: tvm.IRModule) -> Counter[str]:
    if is_graph(mod):
        launches = (call for call in calls(mod) if op_name(call).startswith("call_tir"))
        uses = Counter(str(call.args[0].name_hint) for call in launches)
    else:
        uses = Counter(str(var.name_hint) for var in mod.get_global_vars())
    return Counter({name: n for name, n in uses.items() if _needs_schedule(mod, mod[name])})


def _needs_schedule(mod: tvm.IRModule, func: Any) -> bool:
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_scheduled"):
        return False
    if not isinstance(func.body, tvm.s_tir.SBlockRealize):
        return False
    if not is_graph(mod) or len(func.params) != 2 or not all(map(tirx.is_buffer_var, func.params)):
        return True
    # Building turns a reshape into a view, unless a schedule has hidden that it is one. A slice
    # from the start has a reshape's pattern too, but fewer elements.
    counts = {math.prod(constant(size) or 0 for size in param.shape) for param in func.params}
    return len(counts - {0}) > 1 or not relax.analysis.has_reshape_pattern(func)


def select(kernels: list[Kernel], only: Iterable[str], skip: Iterable[str]) -> list[Kernel]:
    """Keep the kernels whose names match a pattern in ``only``, if any, and none in ``skip``."""
    wanted, unwanted = (list([p] if isinstance(p, str) else p) for p in (only, skip))

    def matches(kernel: Kernel, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(kernel.name, pattern) for pattern in patterns)

    chosen = [k for k in kernels if (not wanted or matches(k, wanted)) and not matches(k, unwanted)]
    if kernels and not chosen:
        names = ", ".join(kernel.name for kernel in kernels)
        raise TunebookError(f"the patterns leave no kernel. The kernels are: {names}")
    return chosen
