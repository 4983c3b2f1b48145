"""From what the user gave to prepared modules and their kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm.target import Target

from tunebook._kernels import graph, targets
from tunebook._kernels.messages import quiet
from tunebook._kernels.models import Model, ModelLike, Shapes, load_all
from tunebook._kernels.tasks import Kernel, kernels_of


@dataclass(frozen=True)
class Prepared:
    models: list[Model]
    kernels: list[Kernel]
    target: Target
    rewrite: bool


def prepare_all(
    sources: Sequence[ModelLike], target: Target, shapes: Shapes | None, rewrite: bool
) -> Prepared:
    with quiet():
        loaded = load_all(sources, shapes)
        models = [replace(model, mod=graph.prepare(model.mod, target, rewrite)) for model in loaded]
    kernels = kernels_of([model.mod for model in models], [model.name for model in models])
    return Prepared(models, kernels, target, rewrite)


def prepare(
    mod: ModelLike,
    target: targets.TargetLike = None,
    *,
    shapes: Shapes | None = None,
    rewrite: bool = True,
) -> tvm.IRModule:
    """Return a model as the fused kernels that ``tune`` and ``compile`` work on.

    The result depends on nothing but the arguments, and preparing it again changes nothing.
    ``rewrite=False`` leaves out folding, layouts and weight packing, and so gives the kernels of
    stock TVM's own pipeline.
    """
    return prepare_all([mod], targets.resolve(target), shapes, rewrite).models[0].mod
