"""Sizes that vary: their bounds on a module, and the model at one size of its range."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._compiler.frontend.model import Model
from tunebook._compiler.signature import inputs_of
from tunebook._errors import TunebookError
from tunebook._ir.analysis import constant
from tunebook._ir.calls import op_name, rewrite
from tunebook._ir.flow import USUAL_RANGES, bounds_of, likely_size, shape_at, sizes_of
from tunebook._ir.statements import scalar, substituted
from tunebook._kernels.kind import SAMPLE
from tunebook._runtime.formulas import with_formulas
from tunebook._runtime.sizes import Bounds, is_open, usual_ranges

#: For some dimensions, the sizes that matter most.
Wanted = Mapping[str, Sequence[int]]
# An open dimension is taken to fill every tensor by this size.
_LONGEST_WINDOW = 2**14


def with_bounds(model: Model) -> Model:
    """Note the bounds on ``main``, where TVM looks for them to plan memory."""
    if not model.bounds:
        return model
    mod = model.mod.clone()
    lowest, highest = ({name: ends[side] for name, ends in model.bounds.items()} for side in (0, 1))
    attrs: dict[str, Any] = {"tir_var_lower_bound": lowest, "tir_var_upper_bound": highest}
    if any(map(is_open, model.bounds.values())):
        attrs[USUAL_RANGES] = usual_ranges((i.shape for i in inputs_of(model)), model.bounds)
    mod["main"] = mod["main"].with_attrs(attrs)
    return replace(model, mod=mod)


def sample_sizes(model: Model, wanted: Wanted | None = None) -> list[dict[str, int]]:
    """Return the sizes at which to tune: the wanted ones, or else a middling and a larger one."""
    lists: dict[str, Sequence[int]] = {}
    usual = {**model.bounds, **bounds_of(model.mod)}
    for name, (low, high) in model.bounds.items():
        least = _least_filling(model, name, usual)
        top = max(usual[name][1], 4 * least) if is_open((low, high)) else high
        middle = likely_size(least, top)
        lists[name] = [middle] if wanted else [likely_size(middle, top), middle]
        if wanted and name in wanted:
            lists[name] = wanted[name]
        if outside := [size for size in lists[name] if not low <= size <= high]:
            raise TunebookError(f"the size {name}={outside[0]} is outside its range, {low}..{high}")
    points: list[dict[str, int]] = []
    for place in range(max(map(len, lists.values()))):
        point = with_formulas({name: own[min(place, len(own) - 1)] for name, own in lists.items()})
        points += [point] * (point not in points)
    return points


def _least_filling(model: Model, name: str, usual: Bounds) -> int:
    """Return a dimension's lowest size that leaves no tensor empty, as a wide window may."""
    main, (low, high) = model.mod["main"], usual[name]
    high = max(high, _LONGEST_WINDOW) if is_open(model.bounds[name]) else high
    values = [binding.var for block in main.body.blocks for binding in block.bindings]
    tensors = {str(sizes_of(value)): value for value in values}.values()
    highest = {own: ends[1] for own, ends in usual.items()}

    def count_empty(size: int) -> int:
        shapes = (shape_at(tensor, highest | {name: size}) for tensor in tensors)
        return sum(min(shape) < 1 for shape in shapes if shape)

    always_empty = count_empty(high)
    return low + bisect.bisect_left(
        range(low, high), True, key=lambda size: count_empty(size) <= always_empty
    )


def sampled(model: Model, sizes: Mapping[str, int]) -> tuple[Model, dict[str, str]]:
    """Return a prepared model at these sizes, and the sample that stands for each of its kernels.

    A sample is an ordinary kernel of fixed sizes, which can be timed and stored like any other.
    """
    inputs = (entry for entry in inputs_of(model) if entry.name not in model.branch_inputs)
    named = {size for entry in inputs for size in entry.shape or ()}
    values = {name: scalar(size, "int64") for name, size in sizes.items() if name in named}
    mod = relax.transform.BindSymbolicVars(values, "main")(model.mod)
    if formulas := _formula_values(mod["main"]):
        mod = relax.transform.BindSymbolicVars(formulas, "main")(mod)
    samples, numbers = dict[str, str](), itertools.count()
    made: dict[tuple[Any, ...], Any] = {}

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if op_name(call) != "call_tir":
            return None
        name, (kind,) = str(call.args[0].name_hint), call.ty_args
        func, arguments = mod[name], list(call.args[1].fields)
        kinds = [argument.ty for argument in arguments] + list(getattr(kind, "fields", [kind]))
        given = [
            _fixed(kinds[place].shape.values if tirx.is_buffer_var(param) else [arguments[place]])
            for place, param in enumerate(func.params)
        ]
        if None in given:
            return None  # its sizes depend on the data
        pairs = zip(func.params, given, strict=True)
        if any(size < 1 for p, own in pairs if tirx.is_buffer_var(p) for size in own or ()):
            return None  # it has an empty tensor, so its time would say nothing
        if (name, *given) not in made:
            special = _specialized(func, given)
            if special is None:
                return None
            made[name, *given] = builder.add_func(special, f"{name}_at{next(numbers)}")
            samples.setdefault(name, str(made[name, *given].name_hint))
        tensors = [a for a in arguments if isinstance(a.ty, relax.TensorType)]
        return relax.call_tir(
            made[name, *given],
            tensors,
            kind if len(kinds) - len(arguments) == 1 else list(kind.fields),
        )

    mod = relax.transform.DeadCodeElimination()(rewrite(mod, rule))
    return replace(model, mod=mod, bounds={}), samples


def _formula_values(main: Any) -> dict[Any, Any]:
    """Work out the sizes that the frontend has named, such as that of a slice of a table."""
    copies, values = {}, dict[Any, Any]()
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        value = binding.value
        if isinstance(value, tvm.ir.Call) and op_name(value) == "call_pure_packed":
            copies[binding.var] = value.args[-1]
        shape = copies.get(value) if isinstance(binding, relax.MatchCast) else None
        if isinstance(shape, relax.ShapeExpr):
            for name, formula in zip(binding.var.ty.values or (), shape.values, strict=False):
                if isinstance(name, tvm.ir.Var) and (
                    size := _fixed([substituted(formula, values)])
                ):
                    values.setdefault(name, scalar(size[0], "int64"))
    return values


def _fixed(sizes: Sequence[Any]) -> tuple[int, ...] | None:
    numbers = [constant(tvm.sym.Analyzer().simplify(size)) for size in sizes]
    return None if None in numbers else tuple(number or 0 for number in numbers)


def _specialized(func: tirx.PrimFunc, given: Sequence[Any]) -> tirx.PrimFunc | None:
    """Return a kernel at the sizes of one call, or None if it has those sizes already."""
    values = {}
    for param, sizes in zip(func.params, given, strict=True):
        if not tirx.is_buffer_var(param):
            values[param] = scalar(sizes[0], "int64")
        elif any(isinstance(size, tvm.ir.Var) for size in param.shape):
            pairs = zip(param.shape, sizes, strict=True)
            values |= {n: scalar(size, "int64") for n, size in pairs if isinstance(n, tvm.ir.Var)}
    if not values:
        return None
    # Only a parameter can be specialised, so each size is made one first.
    extra = [size for size in values if not any(map(size.same_as, func.params))]
    widened = tirx.PrimFunc([*func.params, *extra], func.body, func.ret_type, func.attrs)
    return tvm.s_tir.renew_defs(widened.specialize(values)).with_attr(SAMPLE, True)
