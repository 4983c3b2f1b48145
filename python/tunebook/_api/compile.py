"""Gives each kernel its best record, a borrowed schedule or a default, and builds the model."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tunebook import _scratch
from tunebook._api.check import check_library
from tunebook._api.levels import check_levels, other_targets
from tunebook._api.precision import settle
from tunebook._check.samples import GivenInputs, Samples, read_samples
from tunebook._check.verdict import Check
from tunebook._compiler import link
from tunebook._compiler.build import scheduled
from tunebook._compiler.executable import build_model, with_precision
from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.model import Model, Origin
from tunebook._compiler.frontend.models import ModelLike, load_all
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import Prepared, prepare_again, prepare_all
from tunebook._compiler.ranges import sample_sizes, sampled
from tunebook._compiler.shadowing import shadowing_warnings
from tunebook._dispatch.lookup import Answer, Dispatch
from tunebook._dispatch.ranged import answer_for_range
from tunebook._errors import TunebookError
from tunebook._kernels.choices import Answers, Question
from tunebook._precision.budget import read_budget
from tunebook._precision.plan import Formats, Plan, by_estimate, would_gain
from tunebook._precision.planner import stored_budgets
from tunebook._records.sources import PathLike, damage
from tunebook._runtime import processor
from tunebook._runtime.signature import Precision
from tunebook._schedules.backends import backend_of
from tunebook._tvm import machine, portable, targets
from tunebook._tvm.workloads import normalize
from tunebook._units import percent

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
    max_error: float | None = None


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
    precision: Precision | None = None
    #: Whether ``max_error`` is expected to make it much faster.
    would_gain: bool = False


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
    max_error: float | str | None = None,
) -> Any:
    """Compile a model with the best records in ``db`` and in the further logs ``sources``.

    A kernel with no record borrows a schedule, if ``include_compatible``, or else gets its default.
    No schedule is timed. The result is called like a model from ``load``. It is also an executable
    for ``relax.VirtualMachine``, whose ``main`` takes the model's inputs in order. A lone kernel is
    wrapped to be called in the same way.

    ``shapes`` gives whole inputs their shapes, and ``dims`` gives a named dimension its size in
    every input. A size may be a pair: the lowest and the highest of a range. Any other
    dimension that the model leaves open takes every size. The ``target`` "x86-64" gives a library
    for every such processor that has AVX2.

    With ``check``, the result is run once beside ONNX Runtime or PyTorch, on ``inputs`` or on
    made-up ones, and a mismatch raises. A check that cannot decide warns. The result's attribute
    ``check`` says how it went. ``inputs`` is a dict of arrays or an ``.npz`` file for one call, or
    a list or a folder of them.

    With ``max_error``, such as 0.01, layers compute in fewer bits as far as each output's error
    stays within that share: in 16 bits, or with real ``inputs`` in 8 too. The result's attribute
    ``precision`` has the error that was measured.
    """
    dispatch, resolved = Dispatch(db, sources, include_compatible), targets.resolve(target, threads)
    budget = None if max_error is None else read_budget(max_error)
    request = Request(dispatch, resolved, shapes, dims, rewrite, budget)
    compiled, request = _finished(mod, request, read_samples(inputs), check)
    if compiled.defaults:
        variant = partial(_overriding, mod, request, compiled.defaults, check)
        compiled.executable._allow_overriding(compiled.defaults, variant)
    compiled.executable.check, compiled.executable.precision = compiled.check, compiled.precision
    if (precision := compiled.precision) and not precision.is_narrow:
        warnings.warn(precision.note, stacklevel=2)
    for message in compiled.warnings:
        warnings.warn(message, stacklevel=2)
    if check and compiled.origin is not None and compiled.executable.check.status == "skipped":
        warnings.warn(f"the check was skipped: {compiled.executable.check.reason}", stacklevel=2)
    return compiled.executable


def _checked(compiled: Compiled, request: Request, samples: Samples, library: Path | None) -> Check:
    """Check a model, as this library or as one linked for the purpose."""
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
        locates = None if _is_narrow(compiled) else rebuild
        run = partial(check_library, origin, library, signature, samples, threads and int(threads))
        if not compiled.executable.others:
            return run(rebuild=locates)
        return check_levels(compiled.executable, run, locates)


def _is_narrow(compiled: Compiled) -> bool:
    return compiled.precision is not None and compiled.precision.is_narrow


def _finished(
    source: ModelLike, request: Request, samples: Samples, check: bool, library: Path | None = None
) -> tuple[Compiled, Request]:
    """Compile a model, write it if ``library`` is given, and check it. A mismatch raises."""

    def verdict(compiled: Compiled) -> Check:
        if library is not None:
            link.export(compiled.executable, request.target, library)
        return _checked(compiled, request, samples, library) if check else NOT_CHECKED

    compiled, request = _compile_for(source, request, samples)
    if (found := verdict(compiled)).status == "failed" and _is_narrow(compiled):
        assert request.max_error is not None
        note = f"Every layer keeps float32: the plan failed the check, as {found.reason}."
        wide, _ = _compile_for(source, replace(request, max_error=None), {})
        compiled = _noting(replace(wide, would_gain=False), Precision(request.max_error, note=note))
        found = verdict(compiled)
    if found.status == "failed":
        advice = "" if samples else "Made-up inputs were used; --inputs gives real ones. "
        raise TunebookError(
            f"the compiled model fails its check against {found.reference}: {found.reason}.\n"
            f"{advice}--no-check leaves the check out."
        )
    return replace(compiled, check=found, warnings=[*compiled.warnings, *found.cliffs]), request


def write_library(
    source: ModelLike, request: Request, path: Path, inputs: GivenInputs, check: bool
) -> Compiled:
    """Compile a model into a file. One that is there already stays, unless the new one is right."""
    _scratch.require_regular(path)
    link.require_linker(request.target, path)
    samples = read_samples(inputs)
    with _scratch.replacing(path) as draft:
        compiled, _ = _finished(source, request, samples, check, draft)
    return replace(compiled, warnings=[*compiled.warnings, *shadowing_warnings(path)])


def _taking(request: Request, defaults: Shapes, names: Iterable[str]) -> Request:
    """Return a request in which these initialisers are inputs."""
    return replace(request, shapes={**(request.shapes or {}), **{n: defaults[n] for n in names}})


def _compile_for(source: ModelLike, request: Request, samples: Samples) -> tuple[Compiled, Request]:
    """Compile a model within its budget. Initialisers that samples override become inputs."""
    stored, questions = request.dispatch.choices(request.target), list[Question]()
    # A plan starts from the formats that are expected to be fastest, which it often keeps.
    first = stored if request.max_error is None else by_estimate(stored)

    def answers(question: Question) -> str:
        questions.append(question)
        return first(question)

    keeps = request.max_error is not None or bool(stored.plans)
    # The levels of x86-64 all start from one conversion of the model.
    is_portable = portable.level_of(request.target) is not None
    loaded = load_all([source], request.shapes, request.dims)[0] if is_portable else source
    prepared = _prepare(loaded, request, answers, keeps)
    defaults = prepared.models[0].defaults
    if names := defaults.keys() & {name for sample in samples.values() for name in sample}:
        return _compile_for(source, _taking(request, defaults, names), samples)
    build = partial(build_prepared, dispatch=request.dispatch)
    if request.max_error is None:
        gains, budgets = would_gain(prepared, questions), stored_budgets(prepared, stored)
        chosen = {str(q.site): stored(q) for q in questions if is_portable and not q.layer}
        questions.clear()
        compiled = build(replace(prepared, asked=[]), budgets=budgets)
        if is_portable:
            _add_levels(compiled, loaded, request, {}, chosen)
        return replace(compiled, would_gain=gains and not budgets), request
    settled = settle(prepared, stored, request.max_error, samples, request.dispatch, build)
    if settled.library:
        prepared, compiled = settled.library.prepared, settled.library.compiled
    else:
        compiled = build(prepared := prepare_again(prepared, settled.plan))
    if is_portable:
        chosen = {str(a.question.site): a.answer for a in prepared.asked[0] if not a.question.layer}
        _add_levels(compiled, loaded, request, settled.plan.formats, chosen)
    compiled = replace(compiled, warnings=[*compiled.warnings, *settled.warnings])
    return _noting(compiled, settled.precision), request


def _add_levels(
    compiled: Compiled, model: Model, request: Request, formats: Formats, chosen: dict[str, str]
) -> None:
    """Build the other levels of ``x86-64``. The same choices give them the same weights."""
    others = []
    for target in other_targets(compiled.executable):
        answers = Plan(formats, request.dispatch.choices(target), chosen)
        prepared = _prepare(model, replace(request, target=target), answers)
        others.append(build_prepared(prepared, request.dispatch).executable)
    compiled.executable.others = others


def _noting(compiled: Compiled, precision: Precision) -> Compiled:
    executable = compiled.executable
    if hasattr(executable, "signature"):  # a module with no main has none
        executable = with_precision(executable, precision)
    return replace(compiled, executable=executable, precision=precision)


def _overriding(
    source: ModelLike, request: Request, defaults: Shapes, check: bool, names: Iterable[str]
) -> Any:
    """Compile a model again for a call that overrides initialisers."""
    return _finished(source, _taking(request, defaults, names), {}, check)[0].executable


def compile_model(source: ModelLike, request: Request) -> Compiled:
    """Compile a model with no plan of number formats, and do not check it."""
    answers = request.dispatch.choices(request.target)
    return build_prepared(_prepare(source, request, answers), request.dispatch)


def _prepare(
    source: ModelLike, request: Request, answers: Answers, keeps_questions: bool = False
) -> Prepared:
    arguments = request.target, request.shapes, request.rewrite, request.dims
    return prepare_all([source], *arguments, answers, keeps_questions=keeps_questions)


def build_prepared(
    prepared: Prepared, dispatch: Dispatch, budgets: Sequence[float] = ()
) -> Compiled:
    """``budgets`` are those that the model was tuned for, if it is now compiled without one."""
    target, rewrite = prepared.target, prepared.rewrite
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
    messages = _warnings(dispatch, choices, rewrite, budgets)
    messages += _slow_kernels(prepared.kernels, choices)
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


def _warnings(
    dispatch: Dispatch, choices: list[Choice], rewrite: bool, budgets: Sequence[float]
) -> list[str]:
    if not dispatch.logs:
        return []
    if dispatch.history and len(dispatch.logs) == 1:
        database = dispatch.history.database
        count, messages = len(database), damage(len(database.bad_lines), database.bad_lines)
    else:
        loaded = dispatch.donors().loaded
        count, messages = sum(loaded.log.statuses()), damage(*loaded.bad_lines())
    if budgets:
        messages.append(
            f"this library computes in float32, but the model was tuned with --max-error "
            f"{' and '.join(map(percent, budgets))}. Give that option to get the tuned plan."
        )
    elif choices and all(choice.source == "default" for choice in choices):
        names = ", ".join(map(str, dispatch.logs))
        other = "--no-rewrite if stock TVM tuned it" if rewrite else "no --no-rewrite"
        messages.append(
            f"NONE of the {count} records in {names} fits this model, so every kernel has a "
            f"default schedule. Check the shapes and the target, or try {other}."
            if count
            else f"{names} holds no records, so every kernel has a default schedule."
        )
    return messages
