"""From what the user gave to prepared modules and their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tvm.target import Target

from tunebook._compiler import pipeline
from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.frontend.models import ModelLike, load_all
from tunebook._compiler.kernels import Kernel, kernels_of
from tunebook._compiler.ranges import Wanted, sample_sizes, sampled, with_bounds
from tunebook._errors import TunebookError
from tunebook._kernels.choices import Answers, Asked, by_rule
from tunebook._tvm.lock import tvm_lock


@dataclass(frozen=True)
class Prepared:
    models: list[Model]
    kernels: list[Kernel]
    target: Target
    rewrite: bool
    #: What the passes asked about each model, if that was kept. It holds the weights once more.
    asked: list[list[Asked]] = field(default_factory=list)


def prepare_all(
    sources: Sequence[ModelLike],
    target: Target,
    shapes: Shapes | None,
    rewrite: bool,
    dims: Dims | None = None,
    answers: Answers = by_rule,
    *,
    keeps_questions: bool = False,
) -> Prepared:
    models, asked = [], list[list[Asked]]()
    with tvm_lock:
        for model in load_all(sources, shapes, dims):
            asked.append([])
            kept = asked[-1] if keeps_questions else None
            mod = pipeline.prepare(with_bounds(model).mod, target, rewrite, answers, kept)
            models.append(replace(model, mod=mod))
    return Prepared(models, _kernels(models), target, rewrite, asked)


def prepare_again(prepared: Prepared, answers: Answers) -> Prepared:
    """Repeat the passes from the first that now gets another answer. Needs the kept questions."""
    models, asked = list(prepared.models), list(prepared.asked)
    for number, own in enumerate(prepared.asked):
        if changed := next((a for a in own if answers(a.question) != a.answer), None):
            name = changed.pass_name
            asked[number] = own[: [a.pass_name for a in own].index(name)]
            with tvm_lock:
                mod = pipeline.prepare(
                    changed.graph, prepared.target, prepared.rewrite, answers, asked[number], name
                )
            models[number] = replace(models[number], mod=mod)
    if all(new is old for new, old in zip(models, prepared.models, strict=True)):
        return prepared
    return replace(prepared, models=models, kernels=_kernels(models), asked=asked)


def _kernels(models: Sequence[Model]) -> list[Kernel]:
    return kernels_of([model.mod for model in models], [model.name for model in models])


def at_sample_sizes(prepared: Prepared, wanted: Wanted | None = None) -> Prepared:
    """Replace each model whose sizes vary by that model at a few fixed sizes."""
    varying = {name for model in prepared.models for name in model.bounds}
    if unknown := [name for name in wanted or () if name not in varying]:
        raise TunebookError(f"sizes were given for {unknown[0]!r}, which has no range; see --dim")
    if not varying:
        return prepared
    models = []
    with tvm_lock:
        for model in prepared.models:
            points = sample_sizes(model, wanted) if model.bounds else []
            models += [sampled(model, sizes)[0] for sizes in points] or [model]
    return replace(prepared, models=models, kernels=_kernels(models))
