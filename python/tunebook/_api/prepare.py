"""Shows a model as the kernels that tuning and compiling work on."""

from typing import TYPE_CHECKING

from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.models import ModelLike
from tunebook._compiler.prepared import prepare_all
from tunebook._tvm import targets

if TYPE_CHECKING:
    import tvm


def prepare(
    mod: ModelLike,
    target: targets.TargetLike = None,
    *,
    shapes: Shapes | None = None,
    rewrite: bool = True,
    dims: Dims | None = None,
) -> "tvm.IRModule":
    """Return a model as the fused kernels that ``tune`` and ``compile`` work on.

    The result depends on nothing but the arguments, and preparing it again changes nothing.
    ``rewrite=False`` leaves out folding, layouts and weight packing, and so gives the kernels of
    stock TVM's own pipeline.
    """
    return prepare_all([mod], targets.resolve(target), shapes, rewrite, dims).models[0].mod
