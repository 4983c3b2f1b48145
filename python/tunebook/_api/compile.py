"""Gives each kernel its best record, a borrowed schedule or a default, and builds the model."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tunebook import _scratch
from tunebook._api.check import GivenInputs, check_library
from tunebook._check.verdict import Check
from tunebook._compiler import link
from tunebook._compiler.build import scheduled
from tunebook._compiler.executable import build_model
from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.model import Model, Origin
from tunebook._compiler.frontend.models import ModelLike
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import prepare_all
from tunebook._compiler.ranges import sample_sizes, sampled
from tunebook._dispatch.lookup import Answer, Dispatch
from tunebook._dispatch.ranged import answer_for_range
from tunebook._errors import TunebookError
from tunebook._records.sources import PathLike, damage
from tunebook._runtime import processor
from tunebook._runtime.inputs import read_arrays
from tunebook._schedules.backends import backend_of
from tunebook._tvm import machine, targets
from tunebook._tvm.workloads import normalize

# A kernel with this much work is worth a warning if its schedule is poor.
_HEAVY_STEPS, _HEAVY_SHARE = 5 * 10**6, 0.003

NOT_CHECKED = Check("skipped", reason="it was turned off")


@dataclass(frozen=True)
class Request:
    """Everything that decides what a model is compiled to."""

    dispatch: Dispatch
    target: Any
    shapes: Shapes | None = None
    dims: Dims | None = None
    rewrite: bool = True


@dataclass(frozen=True)
class Choice:
    """Where a kernel's schedule came from."""

    name: str
    source: str
    weight: int
    #: The record's mean time. The others have none, as nothing was measured.
    cost_s: float | None = None
    note: str = ""
    #: How many times larger the kernel is than the record's, where the sizes divide.
    factor: float | None = None
    donor: dict[str, Any] | None = None
    #: Why its schedule is only a fallback, if it is.
    slow: str = ""


@dataclass(frozen=True)
class Compiled:
    executable: Any
    kernels: list[Choice]
    warnings: list[str]
    origin: Origin | None
    check: Check | None = None
    #: The shape of each initialiser that is listed as an input, and was compiled as a constant.
    defaults: Shapes = field(default_factory=dict)


def compile(
    mod: ModelLike,
    *,
    db: PathLike | None = None,
    sources: Iterable[PathLike] = (),
    include_compatible: bool = True,
    target: targets.TargetLike = None,
    shapes: Shapes | None = None,
    rewrite: bool = True,
    threads: int | None = None,
    dims: Dims | None = None,
    inputs: GivenInputs = None,
    check: bool = True,
) -> Any:
    """Compile a model with the best records in ``db`` and in the further logs ``sources``.

    A kernel with no record borrows a schedule, if ``include_compatible``, or else gets its default.
    Nothing is measured. The result is called like a model from ``load``. It is also an executable
    for ``relax.VirtualMachine``, whose ``main`` takes the model's inputs in order. A lone kernel is
    wrapped to be called in the same way.

    ``shapes`` gives whole inputs their shapes, and ``dims`` gives a named dimension its size in
    every input. A size may be a pair: the lowest and the highest of a range.

    With ``check``, the result is run once beside ONNX Runtime or PyTorch, on ``inputs`` or on
    made-up ones, and a mismatch raises. A check that cannot decide warns. The result's attribute
    ``check`` says how it went.
    """
    dispatch, resolved = Dispatch(db, sources, include_compatible), targets.resolve(target, threads)
    request = Request(dispatch, resolved, shapes, dims, rewrite)
    compiled, request = _compile_for(mod, request, inputs)
    if compiled.defaults:
        variant = partial(_overriding, mod, request, compiled.defaults, check)
        compiled.executable._allow_overriding(compiled.defaults, variant)
    compiled.executable.check = checked(compiled, request, inputs) if check else NOT_CHECKED
    for message in compiled.warnings:
        warnings.warn(message, stacklevel=2)
    if check and compiled.origin is not None and compiled.executable.check.status == "skipped":
        warnings.warn(f"the check was skipped: {compiled.executable.check.reason}", stacklevel=2)
    return compiled.executable


def checked(
    compiled: Compiled, request: Request, inputs: GivenInputs, library: Path | None = None
) -> Check:
    """Check a model, as this library or as one linked for the purpose. A mismatch raises."""
    origin, target = compiled.origin, request.target
    if origin is None:
        return Check("skipped", reason="only ONNX models and PyTorch programs have a reference")

    def rebuild(values: list[str], path: Path) -> None:
        part = compile_model(replace(origin, values=tuple(values)), request)
        link.export(part.executable, target, path)

    with _scratch.Folder() as folder:
        try:
            if not targets.is_native(target):
                raise TunebookError(f"this machine does not run {targets.triple(target)} code")
            if absence := machine.missing_device(target):
                raise TunebookError(absence)
            processor.device_of(compiled.executable.signature)
            if library is None or library.suffix == ".tar":
                link.export(compiled.executable, target, library := Path(folder, "model.so"))
        except TunebookError as obstacle:
            return Check("skipped", reason=str(obstacle))
        signature, threads = compiled.executable.signature, target.attrs.get("num-cores")
        check = check_library(
            origin, library, signature, inputs, threads and int(threads), rebuild=rebuild
        )
    if check.status == "failed":
        advice = "Made-up inputs were used; --inputs gives real ones. " if inputs is None else ""
        raise TunebookError(
            f"the compiled model fails its check against {check.reference}: {check.reason}.\n"
            f"{advice}--no-check leaves the check out."
        )
    return check


def write_library(
    source: ModelLike, request: Request, path: Path, inputs: GivenInputs, check: bool
) -> Compiled:
    """Compile a model into a file. One that is there already stays, unless the new one is right."""
    _scratch.require_regular(path)
    link.require_linker(request.target, path)
    compiled, request = _compile_for(source, request, inputs)
    with _scratch.replacing(path) as draft:
        link.export(compiled.executable, request.target, draft)
        verdict = checked(compiled, request, inputs, draft) if check else NOT_CHECKED
    return replace(compiled, check=verdict)


def _taking(request: Request, defaults: Shapes, names: Iterable[str]) -> Request:
    """Return a request in which these initialisers are inputs."""
    return replace(request, shapes={**(request.shapes or {}), **{n: defaults[n] for n in names}})


def _compile_for(
    source: ModelLike, request: Request, inputs: GivenInputs
) -> tuple[Compiled, Request]:
    """Compile a model so that it takes any initialisers that ``inputs`` overrides."""
    compiled = compile_model(source, request)
    if inputs is not None and compiled.defaults:
        given = inputs if isinstance(inputs, Mapping) else read_arrays(Path(inputs))
        if names := compiled.defaults.keys() & given.keys():
            request = _taking(request, compiled.defaults, names)
            compiled = compile_model(source, request)
    return compiled, request


def _overriding(
    source: ModelLike, request: Request, defaults: Shapes, check: bool, names: Iterable[str]
) -> Any:
    """Compile a model again for a call that overrides initialisers."""
    request = _taking(request, defaults, names)
    compiled = compile_model(source, request)
    if check:
        checked(compiled, request, None)
    return compiled.executable


def compile_model(source: ModelLike, request: Request) -> Compiled:
    dispatch, target, rewrite = request.dispatch, request.target, request.rewrite
    prepared = prepare_all(
        [source], target, request.shapes, rewrite, request.dims, dispatch.choices(target)
    )
    model, choices = prepared.models[0], []
    samples = _samples(model) if dispatch.logs else {}

    def schedule(kernel: Kernel) -> Any:
        answer = dispatch.answer(kernel.mod, target)
        if isinstance(answer, str) and (own := samples.get(kernel.functions[0][0])):
            answer = answer_for_range(dispatch, kernel.mod, own, target)
        choice, func = _choose(kernel, answer, target)
        choices.append(choice)
        return func

    mod = scheduled(model.mod, prepared.kernels, target, rewrite, schedule)
    executable = build_model(prepared, mod, {choice.name: choice.source for choice in choices})
    messages = _warnings(dispatch, choices, rewrite) + _slow_kernels(prepared.kernels, choices)
    return Compiled(executable, choices, messages, model.origin, defaults=model.defaults)


def _slow_kernels(kernels: list[Kernel], choices: list[Choice]) -> list[str]:
    if not any(choice.slow for choice in choices):
        return []
    work = [kernel.weight * kernel.steps for kernel in kernels]
    return [
        f"the kernel {choice.name} has {own / sum(work):.1%} of the work and will be slow: "
        f"{choice.slow}"
        for choice, own in zip(choices, work, strict=True)
        if choice.slow and own >= max(_HEAVY_STEPS, _HEAVY_SHARE * sum(work))
    ]


def _samples(model: Model) -> dict[str, list[Any]]:
    """Return each kernel whose sizes vary, at the sizes that ``tune`` takes by default."""
    samples = defaultdict(list)
    for sizes in sample_sizes(model) if model.bounds else ():
        fixed, names = sampled(model, sizes)
        for name, sample in names.items():
            samples[name].append(normalize(fixed.mod[sample]))
    return samples


def _choose(kernel: Kernel, answer: Answer | str, target: Any) -> tuple[Choice, Any]:
    name, weight = kernel.name, kernel.weight
    if isinstance(answer, str):
        if not (backend := backend_of(target)).has_defaults:
            return Choice(name, "default", weight, note=answer), None
        schedule, slow = backend.explained_default(kernel.mod)
        return Choice(name, "default", weight, note=answer, slow=slow), schedule.mod["main"]
    func = answer.schedule.mod["main"]
    if loan := answer.loan:
        donor = loan.donor
        origin = {"file": donor.file, "line": donor.line, "workload": donor.key}
        origin |= {"device": donor.device, "relation": donor.relation}
        return Choice(name, "borrowed", weight, None, answer.note, donor.factor, origin), func
    assert answer.trial is not None
    return Choice(name, "exact", weight, fmean(answer.trial.run_secs), answer.note, 1.0), func


def _warnings(dispatch: Dispatch, choices: list[Choice], rewrite: bool) -> list[str]:
    if not dispatch.logs:
        return []
    if dispatch.history and len(dispatch.logs) == 1:
        database = dispatch.history.database
        count, messages = len(database), damage(len(database.bad_lines), database.bad_lines)
    else:
        loaded = dispatch.donors().loaded
        count, messages = sum(loaded.log.statuses()), damage(*loaded.bad_lines())
    if choices and all(choice.source == "default" for choice in choices):
        names = ", ".join(map(str, dispatch.logs))
        other = "--no-rewrite if stock TVM tuned it" if rewrite else "no --no-rewrite"
        messages.append(
            f"NONE of the {count} records in {names} fits this model, so every kernel has a "
            f"default schedule. Check the shapes and the target, or try {other}."
            if count
            else f"{names} holds no records, so every kernel has a default schedule."
        )
    return messages
