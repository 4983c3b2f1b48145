"""The one preparation that tuning and compiling share: rewriting, lowering and fusing a graph."""

import math
from collections.abc import Callable

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._compiler.passes.calls import graphs
from tunebook._compiler.passes.fold_constants import fold_constants
from tunebook._compiler.passes.fold_into_weights import fold_into_weights
from tunebook._compiler.passes.pack_weights import has_packable_convolution, pack_weights
from tunebook._errors import TunebookError
from tunebook._schedules.analysis import constant, describe, find
from tunebook._tvm.messages import reason
from tunebook._tvm.targets import cpu_of, is_cpu

_PREPARED = "tunebook.prepared"


def is_graph(mod: tvm.IRModule) -> bool:
    return any(graphs(mod))


def has_main(mod: tvm.IRModule) -> bool:
    """Tell whether the module is a model that can be run, and not just kernels or parts."""
    return any(var.name_hint == "main" for var, _ in graphs(mod))


def prepare(mod: tvm.IRModule, target: Target, rewrite: bool) -> tvm.IRModule:
    """Lower a graph to fused kernels. Lone kernels, and graphs that are fused, stay as they are."""
    # Fusing a second time would change the kernels, and their records would miss.
    is_fused = any(var.name_hint.startswith("fused_") for var in mod.get_global_vars())
    if not is_graph(mod) or is_fused or mod.get_attr(_PREPARED):
        return mod
    try:
        with target:
            mod = _run(
                mod,
                relax.transform.DecomposeOpsForInference(),
                relax.transform.CanonicalizeBindings(),
            )
            if rewrite and is_cpu(target):
                mod = _rewrite(mod, target)
            mod = _run(
                mod,
                relax.backend.DispatchSampling(),
                relax.backend.DispatchSortScan(),
                relax.transform.LegalizeOps(),
                relax.transform.AnnotateTIROpPattern(),
                relax.transform.FoldConstant(),
                relax.transform.FuseOps(),
                relax.transform.FuseTIR(),
                relax.transform.DeadCodeElimination(),
            )
            if rewrite and is_cpu(target):
                _narrow_indices(mod)
    except (RuntimeError, ValueError, TypeError) as error:
        raise TunebookError(f"TVM cannot lower the model: {reason(error)}") from error
    return mod.with_attr(_PREPARED, True)


def _rewrite(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    tidy = relax.transform.CanonicalizeBindings(), relax.transform.DeadCodeElimination()
    fold = fold_constants, *tidy, relax.transform.FoldConstant(), *tidy
    mod = _run(mod, relax.transform.ConvertToDataflow(1), *fold, fold_into_weights, *tidy)
    if has_packable_convolution(mod):
        mod = _run(mod, relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OIHW"]}), *fold)
    return _run(pack_weights(mod, cpu_of(target)), *tidy)


def _narrow_indices(mod: tvm.IRModule) -> None:
    """Give kernels 32-bit loops where that is safe, since only those can be peeled."""
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and _fits_32_bits(func):
            alone = tvm.IRModule({"main": func})
            mod[var] = tirx.transform.ForceNarrowIndexToInt32()(alone)["main"]


def _fits_32_bits(func: tirx.PrimFunc) -> bool:
    # The pass narrows every integer, so a kernel that has 64-bit data must stay as it is.
    if not all(map(tirx.is_buffer_var, func.params)) or describe(func) is None:
        return False
    buffers = [*func.params, *func.body.block.alloc_buffers]
    sizes = [math.prod(constant(n) or 2**31 for n in buffer.shape) for buffer in buffers]
    is_small = max(sizes) < 2**30 and all(abs(n.value) < 2**30 for n in find(func, tirx.IntImm))
    return is_small and all("int" not in str(buffer.dtype) for buffer in buffers)


def _run(mod: tvm.IRModule, *passes: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.IRModule:
    for step in passes:
        mod = step(mod)
    return mod
