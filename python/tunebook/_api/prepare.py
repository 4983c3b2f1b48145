"""Shows a model as the kernels that tuning and compiling work on."""

from typing import TYPE_CHECKING

from tunebook._compiler.frontend.dimensions import Dims, Shapes
from tunebook._compiler.frontend.models import ModelLike
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.lookup import Dispatch
from tunebook._records.sources import PathLike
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
    db: PathLike | None = None,
) -> "tvm.IRModule":
    """Return a model as the fused kernels that ``tune`` and ``compile`` work on.

    The result depends on nothing but the arguments, and preparing it again changes nothing.
    ``rewrite=False`` leaves out folding, layouts and weight packing, and so gives the kernels of
    stock TVM's own pipeline. With ``db``, the graph is rewritten as ``tune`` chose for it.
    """
    resolved = targets.resolve(target)
    answers = Dispatch(db, (), True).choices(resolved)
    return prepare_all([mod], resolved, shapes, rewrite, dims, answers).models[0].mod
