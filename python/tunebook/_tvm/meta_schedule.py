"""Stock MetaSchedule's rules, post-processors and traces, without its slow start.

``TuneContext()`` imports the tensor intrinsics of every device, which takes over a minute. Here
only the target's own are loaded, and only when they are needed.
"""

import importlib
import json
import re
import sys
import types
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import Schedule, Trace
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tunebook._tvm.lock import tvm_lock
from tunebook._tvm.targets import as_json, has_feature, is_cpu
from tunebook._tvm.upgrade import upgrade_trace

_PACKAGE = "tvm.s_tir.tensor_intrin"
# The instructions behind a tensor intrinsic, by a word in its name. Any one of them will do.
_NEEDS = {
    "vnni": ("avx512vnni", "avxvnni"),
    "avx512": ("avx512bw",),
    "neon": ("neon",),
    "sdot": ("dotprod",),
    "udot": ("dotprod",),
    "hdot": ("dotprod",),
    "sme": ("sme",),
    "rvv": ("v",),
}


def load_intrinsics(target: Target) -> None:
    with tvm_lock:
        _import_intrinsics(target)


def _import_intrinsics(target: Target) -> None:
    if not is_cpu(target):
        importlib.import_module(_PACKAGE)
        return
    families = {"x86": ("avx512f", "avxvnni"), "arm_cpu": ("neon",), "riscv_cpu": ("v",)}
    for family, features in families.items():
        name = f"{_PACKAGE}.{family}"
        if name in sys.modules or not any(has_feature(target, feature) for feature in features):
            continue
        # A stand-in for the package, gone again afterwards so that a user's own import still works.
        package = types.ModuleType(_PACKAGE)
        package.__path__ = [f"{tvm.s_tir.__path__[0]}/tensor_intrin"]
        sys.modules[_PACKAGE] = package
        try:
            importlib.import_module(name)
        finally:
            del sys.modules[_PACKAGE]


def may_use_tensor_cores(mod: tvm.IRModule, target: Target) -> bool:
    arch = re.match(r"sm_(\d+)", str(target.attrs.get("arch", "")))
    if not arch or int(arch[1]) < 70:
        return False
    tensors = filter(tvm.tirx.is_buffer_var, mod["main"].params)
    return any(str(tensor.dtype) in ("float16", "int8") for tensor in tensors)


def _generator(mod: tvm.IRModule, target: Target) -> Any:
    if target.kind.name in ("llvm", "hexagon") or may_use_tensor_cores(mod, target):
        load_intrinsics(target)
    elif target.kind.name == "cuda":
        # The rules for later devices differ only in tensor cores, and need all their intrinsics.
        target = Target(as_json(target) | {"arch": "sm_70"})
    generator = ms.space_generator.PostOrderApply()
    context = ms._ffi_api.TuneContext(mod, target, generator, None, "main", 1, 1, lambda *_: None)
    ms._ffi_api.TuneContextInitialize(context)
    return generator


def design_space(mod: tvm.IRModule, target: Target) -> list[Any]:
    """Return the traces of stock's sketches for a kernel."""
    spaces = _generator(mod, target).generate_design_space(mod)
    return [trace_json(sch.trace.simplified(remove_postproc=True)) for sch in spaces]


def postprocs(mod: tvm.IRModule, target: Target) -> list[Any]:
    return list(_generator(mod, target).postprocs)


def to_json(value: Any) -> Any:
    """Convert what TVM calls JSON into the plain values that its database holds."""
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return value.value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list | tuple | tvm_ffi.Array):
        return [to_json(item) for item in value]
    if isinstance(value, dict | tvm_ffi.Map):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, tvm.tirx.IndexMap):
        return json.dumps(json.loads(tvm.ir.save_json(value)), separators=(",", ":"))
    return value


def trace_json(trace: Trace) -> Any:
    return to_json(tvm.s_tir.schedule._ffi_api.TraceAsJSON(trace, False))


def args_info(mod: tvm.IRModule) -> Any:
    return [to_json(info.as_json()) for info in ms.arg_info.ArgInfo.from_prim_func(mod["main"])]


def _intrinsics_of(trace: Any) -> list[str]:
    return [attributes[0] for kind, _, attributes, _ in trace[0] if kind == "Tensorize"]


def can_serve(trace: Any, target: Target) -> bool:
    """Tell whether a CPU has the instructions that a trace's tensor intrinsics stand for."""
    return not is_cpu(target) or all(
        any(has_feature(target, feature) for feature in features)
        for name in _intrinsics_of(trace)
        for word, features in _NEEDS.items()
        if word in name
    )


def replay(trace: Any, mod: tvm.IRModule, target: Target) -> Schedule:
    """Apply a stored trace of any release as it stands, post-processing included."""
    # These annotations link code, or the file that they name, into the kernel. A log is only data.
    if any(kind == "Annotate" and "pragma_import" in str(key) for kind, _, key, _ in trace[0]):
        raise ValueError("the trace imports code of its own")
    if _intrinsics_of(trace):
        load_intrinsics(target)
    sch = Schedule(mod, seed=1)
    Trace.apply_json_to_schedule(upgrade_trace(trace), sch)
    return sch
