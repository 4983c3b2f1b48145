"""From what the user gave to prepared modules and their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm.target import Target

from tunebook._compiler import pipeline
from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.frontend.models import ModelLike, load_all
from tunebook._compiler.kernels import Kernel, kernels_of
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
            replace(model, mod=pipeline.prepare(model.mod, target, rewrite)) for model in loaded
        ]
    kernels = kernels_of([model.mod for model in models], [model.name for model in models])
    return Prepared(models, kernels, target, rewrite)
