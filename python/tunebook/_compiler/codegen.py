"""Generates the code of kernels, on all the cores that the process may use.

LLVM's lower optimisation levels would build a tuner's candidates a sixth sooner, but not into the
code that ``compile`` ships.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from tunebook._compiler import argument_checks
from tunebook._compiler.passes.check_indices import check_indices
from tunebook._ir.analysis import find
from tunebook._ir.lowering import build_kernels, is_handwritten
from tunebook._runtime.threads import usable_cores
from tunebook._schedules.backends import backend_of
from tunebook._tvm.messages import TVM_ERRORS, reason

# Kernels differ tenfold in how long they take, so each core gets several smaller parts.
_PARTS_PER_CORE = 4

_log, _progress = logging.getLogger(__name__), logging.getLogger("tunebook.progress")


def generate(mod: tvm.IRModule, target: Target, unscheduled: Mapping[str, tirx.PrimFunc]) -> Any:
    """Return one runtime module with the kernels of a lowered module, or None if it has none.

    A kernel whose schedule TVM cannot build is built from its entry in ``unscheduled``.
    """
    kernels = {var: func for var, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}
    if not kernels:
        return None

    def build(part: dict[Any, tirx.PrimFunc], *, checks_arguments: bool = True) -> Any:
        together = tvm.IRModule(part, attrs=mod.attrs)
        return build_kernels(together, target, checks_arguments=checks_arguments)

    def build_or_fall_back(part: dict[Any, tirx.PrimFunc]) -> list[Any]:
        try:
            return [build(part, checks_arguments=not unchecked.issuperset(part))]
        except TVM_ERRORS as error:
            if len(part) > 1:
                return [built for var in part for built in build_or_fall_back({var: part[var]})]
            ((var, func),) = part.items()
            if var.name_hint not in unscheduled:
                raise
            plain = unscheduled[var.name_hint]
            alone = tvm.IRModule({var: tirx.PrimFunc(plain.params, plain.body, attrs=func.attrs)})
            check_indices(alone, alone.clone())
            built = build(dict(alone.functions_items()))
            message = "the kernel %s will be slow, as TVM cannot build its schedule: %s"
            _log.warning(message, var.name_hint, reason(error))
            return [built]

    if not _can_split(kernels, target):
        return build(kernels)
    cores, modules, parts = usable_cores(), [], list[dict[Any, tirx.PrimFunc]]()
    unchecked, kinds = argument_checks.needless(mod), defaultdict(list)
    for var, func in kernels.items():  # a part's kernels are built with the same options
        kinds[is_handwritten(func), var in unchecked].append((var, func))
    for items in kinds.values():
        count = -(-len(items) * min(len(kernels), _PARTS_PER_CORE * cores) // len(kernels))
        parts += (dict(items[start::count]) for start in range(count))
    # TVM releases the GIL while it works.
    with ThreadPoolExecutor(cores) as pool:
        for number, built in enumerate(pool.map(build_or_fall_back, parts), 1):
            _progress.info("generated part %d of %d of the code", number, len(parts))
            modules += built
    for other in modules[1:]:
        modules[0].import_module(other)
    return modules[0]


def _can_split(kernels: dict[Any, tirx.PrimFunc], target: Target) -> bool:
    if not backend_of(target).runs_on_host:
        return False
    calls = (call for func in kernels.values() for call in find(func.body, tvm.ir.Call))
    return not any(isinstance(call.op, tvm.ir.GlobalVar) for call in calls)
