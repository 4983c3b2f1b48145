"""Gives the symbolic inputs of a Relax module the sizes that the user asked for."""

import tvm
from tvm import relax, tirx

from tunebook._compiler.frontend.dimensions import GivenSizes, check_shape, limits
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.pipeline import has_main
from tunebook._ir.analysis import constant


def from_module(mod: tvm.IRModule, given: GivenSizes) -> Model:
    """A dimension that is neither fixed nor bounded stays symbolic."""
    if not has_main(mod):
        return Model(mod)
    params = {str(param.name): param for param in mod["main"].params}
    shapes = {
        name: list(param.ty.shape.values)
        for name, param in params.items()
        if isinstance(getattr(param.ty, "shape", None), relax.ShapeExpr)
    }
    variables = [n for shape in shapes.values() for n in shape if isinstance(n, tirx.Var)]
    extents = {v: given.dims[str(v.name)] for v in variables if str(v.name) in given.dims}
    for name in shapes.keys() & given.shapes.keys():
        check_shape(name, [constant(n) or str(n) for n in shapes[name]], given.shapes[name])
        pairs = zip(shapes[name], given.shapes[name], strict=False)
        extents |= {size: extent for size, extent in pairs if isinstance(size, tirx.Var)}
    ranges = {v: limits(extent, f"the dimension {v.name}") for v, extent in extents.items()}
    if fixed := {v: tirx.const(low, "int64") for v, (low, high) in ranges.items() if low == high}:
        mod = relax.transform.BindSymbolicVars(fixed, "main")(mod)
    return Model(
        mod,
        inputs=tuple(params),
        bounds={str(v.name): ends for v, ends in ranges.items() if v not in fixed},
        dimensions=tuple(dict.fromkeys(str(v.name) for v in variables)),
    )
