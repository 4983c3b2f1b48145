"""Lets a kernel read through the slices, joins, pads and enlargements that made its input."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te, tirx

from tunebook._ir.analysis import constant
from tunebook._ir.calls import op_name, shape_of
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.statements import Expr, as_expr, scalar
from tunebook._kernels.choices import ask, site_at


@dataclass(frozen=True)
class Operand:
    #: The tensors that hold the elements.
    sources: list[Any]
    #: Takes something that can be indexed for each source, and an index. Returns that element.
    element: Callable[[Mapping[Any, Any], list[Expr]], Expr]

    def placeholders(self) -> dict[Any, te.Tensor]:
        """Return a kernel's parameter for each source."""
        return {
            x: te.placeholder(_shape(x), "float32", f"in{n}") for n, x in enumerate(self.sources)
        }

    def as_stage(self, tensor: Any) -> tuple[te.Tensor, list[te.Tensor]]:
        """Return a stage named "source" that makes ``tensor``, and a parameter for each source."""
        held = self.placeholders()
        stage = te.compute(_shape(tensor), lambda *at: self.element(held, list(at)), "source")
        return stage, list(held.values())


def _shape(tensor: Any) -> list[Expr]:
    return [as_expr(size) for size in sizes_of(tensor) or ()]


def padded(
    element: Callable[[list[Expr]], Expr],
    shape: Sequence[Any],
    padding: Sequence[int],
    filler: Expr,
) -> te.Tensor:
    """Return an image with channels last, inside a border."""
    rank = len(padding) // 2
    before, after = [0, *padding[:rank], 0], [0, *padding[rank:], 0]

    def inside(*at: Any) -> Any:
        moved = [i - width for i, width in zip(at, before, strict=True)]
        tests = [tirx.all(moved[a] >= 0, moved[a] < shape[a]) for a in range(1, rank + 1)]
        value = element(moved)
        return tirx.if_then_else(tirx.all(*tests), value, filler) if any(padding) else value

    sizes = [as_expr(size + (a + b)) for size, a, b in zip(shape, before, after, strict=True)]
    return te.compute(sizes, inside, "padded")


def as_it_is(tensor: Any) -> Operand:
    return Operand([tensor], lambda held, at: held[tensor][tuple(at)])


def operand_of(flow: Flow, tensor: Any, lanes: int, may_choose: bool) -> Operand:
    """Follow an image with channels last. Only with ``may_choose`` may reading it take a test.

    A copy that others read too must be made anyway, unless it is a slice, which costs nothing.
    """
    itself = as_it_is(tensor)
    call = flow.maker(tensor, "strided_slice", "concat", "nn.pad", "image.resize2d")
    if call is None or sizes_of(tensor) is None:
        return itself
    if op_name(call) == "strided_slice":
        return _slice(operand_of(flow, call.args[0], lanes, False), call) or itself
    if not may_choose or len(flow.users(tensor)) > 1:
        return itself
    if op_name(call) == "concat":
        parts = list(call.args[0].fields)
        widths = [(sizes_of(part) or [None])[-1] for part in parts]
        # The test must come out the same in all lanes of a vector.
        is_even = all(isinstance(width, int) and width % lanes == 0 for width in widths)
        if call.attrs.axis != tensor.ty.ndim - 1 or not is_even:
            return itself
        return _concat([operand_of(flow, part, lanes, True) for part in parts], widths)
    inner, sizes = operand_of(flow, call.args[0], lanes, True), sizes_of(call.args[0]) or []
    changed = _pad if op_name(call) == "nn.pad" else _enlarged
    return changed(inner, call, sizes) or itself


def chosen_operand(
    mod: tvm.IRModule, flow: Flow, var: Any, convolution: Any, lanes: int, *, pads: bool
) -> Operand:
    """Return a direct convolution's image: read through the copies before it, or as it is."""
    image, sizes = convolution.args[0], sizes_of(convolution.args[1]) or []
    through, is_fixed = (
        operand_of(flow, image, lanes, True),
        None not in (shape_of(image) or [None]),
    )
    if not is_fixed or through.sources[0].same_as(image):
        return as_it_is(image)
    copy = op_name(flow.maker(image))
    form = f"{copy} of {len(through.sources)}, weights {'x'.join(map(str, sizes))}"
    site = site_at(mod, "operand", form + ", padded" * pads, convolution)
    assert site is not None
    costs = dict.fromkeys(("read through", "copied"), math.prod([*site.sizes, *sizes[1:]]))
    # A kernel that pads copies its input anyway. So it takes in the copies before it.
    default = "read through" if pads or copy == "nn.pad" else "copied"
    return as_it_is(image) if ask(site, costs, default, [var]) == "copied" else through


def _slice(inner: Operand, call: Any) -> Operand | None:
    axes, begins, _, *steps = ([constant(n) for n in part.fields] for part in call.args[1:])
    if any(n is None or n < 0 for n in (*axes, *begins)) or any(
        n != 1 for own in steps for n in own
    ):
        return None
    shifts = dict(zip(axes, begins, strict=True))

    def element(held: Mapping[Any, Any], at: list[Expr]) -> Expr:
        return inner.element(held, [i + shifts.get(axis, 0) for axis, i in enumerate(at)])

    return Operand(inner.sources, element)


def _concat(parts: list[Operand], widths: list[Any]) -> Operand:
    def element(held: Mapping[Any, Any], at: list[Expr], first: int = 0, start: int = 0) -> Expr:
        own, end = parts[first].element(held, [*at[:-1], at[-1] - start]), start + widths[first]
        if first == len(parts) - 1:
            return own
        return tirx.if_then_else(at[-1] < end, own, element(held, at, first + 1, end))

    return Operand(list(dict.fromkeys(s for part in parts for s in part.sources)), element)


def _pad(inner: Operand, call: Any, sizes: list[Any]) -> Operand | None:
    widths = [int(width) for width in call.attrs.pad_width]
    if str(call.attrs.pad_mode) != "constant" or len(widths) != 2 * len(sizes) or any(widths[-2:]):
        return None

    def element(held: Mapping[Any, Any], at: list[Expr]) -> Expr:
        moved = [i - before for i, before in zip(at, widths[::2], strict=True)]
        padded = [axis for axis in range(len(at)) if any(widths[2 * axis : 2 * axis + 2])]
        inside = tirx.all(
            True, *(tirx.all(moved[a] >= 0, moved[a] < as_expr(sizes[a])) for a in padded)
        )
        filler = scalar(float(call.attrs.pad_value), "float32")
        return tirx.if_then_else(inside, inner.element(held, moved), filler)

    return Operand(inner.sources, element) if all(isinstance(n, int) for n in sizes) else None


def _enlarged(inner: Operand, call: Any, sizes: list[Any]) -> Operand | None:
    """Follow a resize that repeats each pixel a whole number of times."""
    attrs, pairs = call.attrs, list(zip(sizes_of(call) or [], sizes, strict=True))
    settings = (
        attrs.layout,
        attrs.method,
        attrs.coordinate_transformation_mode,
        attrs.rounding_method,
    )
    is_whole = all(isinstance(a, int) and isinstance(b, int) and b and a % b == 0 for a, b in pairs)
    if (
        list(map(str, settings)) != ["NHWC", "nearest_neighbor", "asymmetric", "floor"]
        or not is_whole
    ):
        return None

    def element(held: Mapping[Any, Any], at: list[Expr]) -> Expr:
        return inner.element(held, [i // (a // b) for i, (a, b) in zip(at, pairs, strict=True)])

    return Operand(inner.sources, element)
