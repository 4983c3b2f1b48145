"""Reads targets as people and records write them, and answers questions about them."""

import json
import re
import shlex
from typing import Any

import tvm
from tvm.target import Target, codegen

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._runtime.library import load_cuda
from tunebook._runtime.signature import device_name as device_name
from tunebook._runtime.threads import thread_count
from tunebook._tvm import nvrtc, portable
from tunebook._tvm.messages import reason

TargetLike = Any  # a Target, a dict, its JSON, an option string, or None for this machine

# Options that old releases stored as 0 or 1.
_FLAGS = ("system-lib", "fast-math", "fast-math-nnan", "fast-math-ninf", "fast-math-nsz")

# The features from which LLVM picks instructions for arithmetic and memory: those of x86, Arm and
# RISC-V. Its other features are hints for tuning, or serve operating systems. Virtual machines
# hide many of those, and no kernel misses them.
_INSTRUCTION_SETS = re.compile(
    r"s?sse.*|avx.*|amx-.*|fma4?|f16c|xop|gfni|bmi2?|tbm|adx|lzcnt|popcnt|movbe|cmov|cx16|sahf|mmx"
    r"|prfchw|egpr|ndd|nf|ccmp|ppx|push2pop2|zu"
    r"|neon|fp-armv8|vfp[234]|fullfp16|fp16fml|bf16|dotprod|i8mm|f(32|64)mm|rdm|complxnum|jsconv"
    r"|fptoint|lse|rcpc|mops|cssc|sve.*|sme.*"
    r"|[mafdcv]|zb[abcs]|zfa|zfh(min)?|zicond|zv(bb|e|fh|l).*"
)
# Instructions that only an intrinsic reaches. They count where the target names them itself.
_ON_REQUEST = {"aes", "vaes", "pclmul", "vpclmulqdq", "sha", "sha2", "sha3", "sha512", "sm3", "sm4"}

# What every CUDA device allows. TVM fills these in for its named targets only.
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 * 1024}


def resolve(
    target: TargetLike = None, threads: int | None = None, usual_threads: int | None = None
) -> Target:
    """Return a TVM target, with what schedules depend on: a CPU's cores, or a GPU's limits."""
    if target is None:
        target = _this_machine()
    elif isinstance(target, str) and target.strip().replace("_", "-") == portable.NAME:
        target = portable.leading_level().config()
    try:
        if isinstance(target, str) and " -" in target and not target.lstrip().startswith("{"):
            target = _from_options(target)
        config = as_json(Target(_with_architecture(target)))
        if config["kind"] == "llvm" and (threads or "num-cores" not in config):
            config["num-cores"] = thread_count(threads or usual_threads)
        if config["kind"] == "cuda":
            config = _CUDA_LIMITS | config
        resolved = Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TunebookError(
            f"cannot use the target {target!r}: {reason(error)}. "
            "Give one such as x86-64 or 'llvm -mcpu=skylake', or leave it out for this machine."
        ) from error
    load_runtime(resolved)
    cpu = config.get("mcpu")
    if is_cpu(resolved) and cpu and not codegen.llvm_is_valid_cpu(cpu, triple(resolved)):
        raise TunebookError(
            f"LLVM knows no processor {cpu!r} for {triple(resolved)}. "
            "Use a name that clang's -mcpu takes, or leave out the target for this machine."
        )
    return resolved


def _this_machine() -> dict[str, Any]:
    """LLVM goes by the processor's model, but a hypervisor may hide some of its instructions."""
    config = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    hidden = sorted({*features(Target(config))} & {*_core.missing_features()})
    return {**config, "mattr": [f"-{name}" for name in hidden]} if hidden else config


def _with_architecture(target: TargetLike) -> TargetLike:
    """Name an architecture for CUDA where there is no GPU to ask, as TVM would warn of that."""
    if isinstance(target, str) and target.lstrip().startswith("{"):
        target = json.loads(target)
    config = {"kind": "cuda"} if isinstance(target, str) and target.strip() == "cuda" else target
    is_unnamed = isinstance(config, dict) and config.get("kind") == "cuda" and "arch" not in config
    if is_unnamed and cuda_lack():
        return {**config, "arch": nvrtc.UNKNOWN_ARCHITECTURE}
    return target


def load_runtime(target: Target) -> None:
    """Load, where that is possible, what this process needs to build and run the target's code."""
    if target.kind.name == "cuda":
        nvrtc.set_up()
        load_cuda()


def cuda_lack() -> str:
    """Say what keeps this machine from running CUDA code, or return ""."""
    return load_cuda() or ("" if tvm.cuda().exist else "NVIDIA's driver finds no GPU")


def from_record(config: Any) -> Target | None:
    """Return a record's target, less the options that this TVM has dropped; None if it has none."""
    if not isinstance(config, dict):
        return None
    config = dict(config)
    if (host := from_record(config.pop("host", None))) is not None:
        config["host"] = as_json(host)
    try:
        options = tvm.target.TargetKind.options_from_name(config["kind"])
        known = {*map(str, options), "kind", "tag", "keys", "host"}
        for name in config.keys() & _FLAGS:
            config[name] = bool(config[name])
        return Target({name: value for name, value in config.items() if name in known})
    except (LookupError, ValueError, TypeError, RuntimeError):
        return None


def _from_options(text: str) -> dict[str, Any]:
    """Read ``llvm -mcpu=skylake``, a form that people know and TVM has dropped."""
    kind, *options = shlex.split(text)
    config: dict[str, Any] = {"kind": kind}
    for option in options:
        name, has_value, value = option.lstrip("-").partition("=")
        if name in ("keys", "libs", "mattr"):
            config[name] = value.split(",")
        else:
            config[name] = int(value) if value.isdigit() else value if has_value else True
    return config


def as_json(target: Target) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(str(target))
    return config


def is_cpu(target: Target) -> bool:
    return bool(target.kind.name == "llvm")


def is_gpu(target: Target) -> bool:
    return "gpu" in target.keys


def triple(target: Target) -> str:
    """Return LLVM's name for the system that runs the target's code, or that drives its GPU."""
    cpu = target.host or target
    return str(cpu.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def is_native(target: Target) -> bool:
    """Tell whether the target's libraries are of the kind that this machine links and loads."""

    def system(text: str) -> tuple[str, bool, bool]:
        return text.split("-")[0].replace("arm64", "aarch64"), "android" in text, "linux" in text

    return system(triple(target)) == system(str(codegen.llvm_get_system_triple()))


def device_type(target: Target) -> int:
    return int(target.get_target_device_type())


def has_feature(target: Target, feature: str) -> bool:
    return bool(codegen.target_has_features(feature, target))


def features(target: Target) -> list[str]:
    """Return the instruction sets that the target's host code may use, by LLVM's names."""
    cpu = target if is_cpu(target) else target.host
    if cpu is None or not is_cpu(cpu):
        return []
    enabled = {str(name) for name in codegen.llvm_get_cpu_features(cpu)}
    asked = {str(name).removeprefix("+") for name in cpu.attrs.get("mattr") or ()}
    return sorted(
        name for name in enabled if _INSTRUCTION_SETS.fullmatch(name) or name in asked & _ON_REQUEST
    )
