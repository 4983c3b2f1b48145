"""Whether this machine can run a target's code."""

import tvm
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._tvm import targets


def require_runs_here(target: Target) -> None:
    """Raise unless this machine has the target's system, instructions and device."""
    remedy = "use --rpc to reach another"
    if not targets.is_native(target):
        raise TunebookError(f"this machine does not run {targets.triple(target)} code; {remedy}")
    if lacking := sorted({*targets.features(target)} - _features_here()):
        names = ", ".join(lacking)
        raise TunebookError(f"the target uses {names}, which this machine lacks; {remedy}")
    if absence := missing_device(target):
        raise TunebookError(f"{absence}; {remedy}")


def missing_device(target: Target) -> str:
    """Say that this machine lacks the target's device, or return "" if it has one."""
    if targets.is_cpu(target):
        return ""
    if target.kind.name == "cuda" and (lack := targets.cuda_lack()):
        return f"this machine has no cuda device: {lack}"
    if not (targets.is_gpu(target) and tvm.device(targets.device_type(target)).exist):
        return f"this machine has no {target.kind.name} device"
    return ""


def _features_here() -> set[str]:
    return {str(name) for name in tvm.target.codegen.llvm_get_cpu_features(targets.resolve())}
