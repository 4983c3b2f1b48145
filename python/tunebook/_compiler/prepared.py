"""From what the user gave to prepared modules and their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm.target import Target

from tunebook._compiler import pipeline
from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.frontend.models import ModelLike, load_all
from tunebook._compiler.kernels import Kernel, kernels_of
from tunebook._compiler.ranges import Wanted, sample_sizes, sampled, with_bounds
from tunebook._errors import TunebookError
from tunebook._tvm.lock import tvm_lock


@dataclass(frozen=True)
class Prepared:
    models: list[Model]
    kernels: list[Kernel]
    target: Target
    rewrite: bool


def prepare_all(
    sources: Sequence[ModelLike],
    target: Target,
    shapes: Shapes | None,
    rewrite: bool,
    dims: Dims | None = None,
) -> Prepared:
    with tvm_lock:
        loaded = load_all(sources, shapes, dims)
        models = [
            replace(model, mod=pipeline.prepare(with_bounds(model).mod, target, rewrite))
            for model in loaded
        ]
    kernels = kernels_of([model.mod for model in models], [model.name for model in models])
    return Prepared(models, kernels, target, rewrite)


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
            points = sample_sizes(model.bounds, wanted) if model.bounds else []
            models += [sampled(model, sizes)[0] for sizes in points] or [model]
    kernels = kernels_of([model.mod for model in models], [model.name for model in models])
    return replace(prepared, models=models, kernels=kernels)
