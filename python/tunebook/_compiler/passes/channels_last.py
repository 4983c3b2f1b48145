"""Runs convolutions with channels last, and keeps that layout through the operators after them.

Only the operators in ``_OPERATORS`` ever see the new layout. Each of their results is also
transposed back, for any other user, and the transposes that nobody reads are dropped afterwards.
No entry looks at a size, so symbolic ones are served too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._compiler.passes.pack_integers import is_integer_product
from tunebook._ir.analysis import describe, position
from tunebook._ir.calls import op_name, rewrite, with_attrs
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.statements import is_equal
from tunebook._kernels.dense.operators import is_packable
from tunebook._tvm.messages import TVM_ERRORS

#: For each axis of a tensor as it is stored, the axis that it is in the model.
Order = list[int]


def _channels_last(rank: int) -> Order:
    return [0, *range(2, rank), 1]


@dataclass(frozen=True)
class _Site:
    """A call, and the means to write it anew for operands that have their channels last."""

    call: Any
    order: Order
    #: Returns an operand in the new layout.
    move: Callable[[Any], Any]

    def axis(self, axis: Any) -> int:
        return self.order.index(int(axis) % len(self.order))

    def layout(self, name: Any) -> str:
        return "".join(str(name)[axis] for axis in self.order)

    def on_first(self, **changes: Any) -> Any:
        """Return the call with its first operand moved, and with these attributes."""
        data, *others = self.call.args
        attrs = with_attrs(self.call.attrs, **changes)
        return tvm.ir.Call(self.call.op, [self.move(data), *others], attrs)

    def without(self, axes: Sequence[int]) -> Order:
        """Return the order of what is left when these stored axes are dropped."""
        kept = [axis for place, axis in enumerate(self.order) if place not in axes]
        return [sorted(kept).index(axis) for axis in kept]


#: Returns the new call and the order of its result, or None to leave the call as it is.
_Entry = Callable[[_Site], tuple[Any, Order] | None]


def _elementwise(site: _Site) -> tuple[Any, Order]:
    args = [site.move(arg) if _rank(arg) > 0 else arg for arg in site.call.args]
    return tvm.ir.Call(site.call.op, args, site.call.attrs), site.order


def _with_layouts(*names: str) -> _Entry:
    """For an operator that names its layouts in these attributes."""

    def entry(site: _Site) -> tuple[Any, Order] | None:
        layouts = {name: str(getattr(site.call.attrs, name)) for name in names}
        if not {*layouts.values()} <= {"NCW", "NCHW", "NCDHW"}:
            return None
        return site.on_first(**{k: site.layout(v) for k, v in layouts.items()}), site.order

    return entry


def _convolution(site: _Site) -> tuple[Any, Order] | None:
    is_packed = is_packable(site.call) or is_integer_product(site.call)
    if not is_packed or str(site.call.attrs.kernel_layout) not in ("OIW", "OIHW", "OIDHW"):
        return None
    return _with_layouts("data_layout", "out_layout")(site)


def _along_axis(site: _Site) -> tuple[Any, Order]:
    return site.on_first(axis=site.axis(site.call.attrs.axis)), site.order


def _concat(site: _Site) -> tuple[Any, Order] | None:
    if site.call.attrs.axis is None:
        return None
    parts = [site.move(part) for part in site.call.args[0].fields]
    return relax.op.concat(parts, site.axis(site.call.attrs.axis)), site.order


def _slice(site: _Site) -> tuple[Any, Order] | None:
    data, axes, *bounds = site.call.args
    if not isinstance(axes, relax.Tuple):
        return None
    moved = relax.Tuple([tvm.tirx.const(site.axis(axis.value), "int64") for axis in axes.fields])
    return tvm.ir.Call(site.call.op, [site.move(data), moved, *bounds], site.call.attrs), site.order


def _pad(site: _Site) -> tuple[Any, Order] | None:
    widths = [int(width) for width in site.call.attrs.pad_width]
    if str(site.call.attrs.pad_mode) != "constant" or len(widths) != 2 * len(site.order):
        return None
    moved = [widths[2 * axis + side] for axis in site.order for side in (0, 1)]
    return site.on_first(pad_width=moved), site.order


def _reduction(site: _Site) -> tuple[Any, Order]:
    attrs = site.call.attrs
    axes = sorted(map(site.axis, site.order if attrs.axis is None else attrs.axis))
    return site.on_first(axis=axes), site.order if attrs.keepdims else site.without(axes)


def _squeeze(site: _Site) -> tuple[Any, Order] | None:
    if site.call.attrs.axis is None:
        return None
    axes = sorted(map(site.axis, site.call.attrs.axis))
    result = relax.op.squeeze(site.move(site.call.args[0]), axes)
    return result, site.without(axes)


def _transpose(site: _Site) -> tuple[Any, Order]:
    axes, model_order = site.call.attrs.axes, sorted(site.order)
    moved = [site.axis(axis) for axis in (reversed(model_order) if axes is None else axes)]
    is_undone = moved == model_order
    return site.move(site.call.args[0]) if is_undone else site.on_first(axes=moved), model_order


_ELEMENTWISE = """
    abs add astype ceil clip cos divide equal erf exp floor floor_divide floor_mod greater
    greater_equal isnan less less_equal log logical_and logical_not logical_or maximum minimum
    multiply negative not_equal power round rsqrt sigmoid sign sin sqrt square subtract tanh where
    nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.silu nn.softplus
"""
_POOLS = [
    "nn.adaptive_avg_pool2d",
    *(f"nn.{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)),
]
#: The operators that bring the layout in.
_SOURCES: dict[str, _Entry] = {f"nn.conv{rank}d": _convolution for rank in (1, 2, 3)}
#: The operators that are known to be right in it.
_OPERATORS: dict[str, _Entry] = {
    **_SOURCES,
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("max", "mean", "min", "prod", "sum"), _reduction),
    "concat": _concat,
    "image.resize2d": _with_layouts("layout"),
    **dict.fromkeys(_POOLS, _with_layouts("layout", "out_layout")),
    "nn.pad": _pad,
    "nn.prelu": _along_axis,
    "nn.softmax": _along_axis,
    "permute_dims": _transpose,
    "squeeze": _squeeze,
    "strided_slice": _slice,
}


def channels_last(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    # Only dataflow variables are listed. Their users are in their own block, and so see the twin.
    twins: dict[Any, Any] = {}
    flow = Flow(mod)

    def relaid(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        """Give a kernel that only moves or blends elements the new layout."""
        kernel, operands = call.args
        moved = [n for n, x in enumerate(operands.fields) if x in twins and _rank(x) == _rank(var)]
        if not moved or not isinstance(var, relax.DataflowVar):
            return None
        order = _channels_last(_rank(var))
        if (func := _in_order(mod[kernel], moved, order)) is None:
            return None
        given = [twins[x] if n in moved else x for n, x in enumerate(operands.fields)]
        kind = relax.TensorType([var.ty.shape.values[axis] for axis in order], var.ty.dtype)
        twins[var] = builder.emit(
            relax.call_tir(builder.add_func(func, kernel.name_hint), given, kind)
        )
        return relax.op.permute_dims(twins[var], _inverse(order))

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        name = op_name(call)
        if name == "call_tir" and _moves_elements(mod, call):
            return relaid(builder, var, call)
        if name == "permute_dims" and call.args[0] not in twins and _comes_from_channels_last(call):
            if isinstance(var, relax.DataflowVar) and isinstance(call.args[0], relax.Var):
                twins[var] = call.args[0]
            return None
        if name == "reshape" and (tokens := _tokens_of(flow, var, call)) is not None:
            batch, channels, *pixels = var.ty.shape.values
            twins[var] = builder.emit(relax.op.reshape(tokens, [batch, *pixels, channels]))
            return relax.op.permute_dims(twins[var], _inverse(_channels_last(_rank(var))))
        if name == "permute_dims" and (image := _image_of(flow, var)) in twins:
            return relax.op.reshape(twins[image], var.ty.shape)
        lead = _leading_operand(call, twins) if name in _OPERATORS else None
        if lead is None or not (name in _SOURCES or lead in twins):
            return None
        order = _channels_last(_rank(lead))

        def move(operand: Any) -> Any:
            if _rank(operand) == len(order) and operand in twins:
                return twins[operand]
            if missing := len(order) - _rank(operand):
                operand = builder.emit(relax.op.expand_dims(operand, list(range(missing))))
            return builder.emit(relax.op.permute_dims(operand, order))

        moved = _OPERATORS[name](_Site(call, order, move))
        if moved is None:
            return None
        result, result_order = moved
        if result_order == sorted(result_order):
            return result
        twin = builder.emit(result)
        if isinstance(var, relax.DataflowVar) and result_order == _channels_last(_rank(var)):
            twins[var] = twin
        return relax.op.permute_dims(twin, _inverse(result_order))

    return rewrite(mod, rule)


def _rank(expr: Any) -> int:
    """Return a tensor's rank, or -1 if that is unknown or it is no tensor."""
    return int(expr.ty.ndim) if isinstance(expr.ty, relax.TensorType) else -1


def _inverse(order: Order) -> Order:
    return [order.index(axis) for axis in sorted(order)]


def _comes_from_channels_last(transpose: Any) -> bool:
    """Some models keep images with channels last themselves, between their convolutions."""
    axes = [int(axis) for axis in transpose.attrs.axes or ()]
    return len(axes) == 4 and axes == _inverse(_channels_last(4))


def _swaps_tokens(call: Any) -> bool:
    return call is not None and [int(axis) for axis in call.attrs.axes or ()] == [0, 2, 1]


def _keeps_channels(reshape: Any) -> bool:
    """Tell whether a reshape leaves the batch and the channels, and only regroups the pixels."""
    before, after = sizes_of(reshape.args[0]) or [], sizes_of(reshape) or []
    return min(len(before), len(after)) > 2 and all(map(is_equal, before[:2], after[:2]))


def _tokens_of(flow: Flow, var: Any, reshape: Any) -> Any:
    """Return the tokens that an image is made from. They are that image with channels last."""
    swap = flow.maker(reshape.args[0], "permute_dims")
    is_image = isinstance(var, relax.DataflowVar) and _swaps_tokens(swap)
    return swap.args[0] if is_image and _keeps_channels(reshape) else None


def _image_of(flow: Flow, tokens: Any) -> Any:
    """Return the image whose pixels these tokens are, if there is one."""
    swap = flow.maker(tokens, "permute_dims")
    reshape = flow.maker(swap.args[0], "reshape") if _swaps_tokens(swap) else None
    return reshape.args[0] if reshape is not None and _keeps_channels(reshape) else None


def _in_order(func: Any, operands: Sequence[int], order: Order) -> Any:
    """Return a kernel of one stage with its loops, its result and these operands reordered."""
    sch = tvm.s_tir.Schedule(func)
    (block,) = sch.get_child_blocks(sch.get_sblock(func.body.block.name_hint))
    layout = tvm.tirx.IndexMap.from_func(
        lambda *at: [at[axis] for axis in order], ndim=len(order), index_dtype="int64"
    )
    reads = [region.source for region in sch.get(block).reads]
    slots = [("read", position(reads, func.params[place])) for place in operands]
    try:
        for slot in (*slots, ("write", 0)):
            sch.transform_layout(block, slot, layout, assume_injective_transform=True)
        sch.transform_block_layout(block, layout)
    except TVM_ERRORS:
        return None
    return tvm.s_tir.renew_defs(sch.mod["main"])


def _moves_elements(mod: tvm.IRModule, call: Any) -> bool:
    stages = describe(mod[call.args[0]]) or []
    return len(stages) == 1 and not stages[0].reduced


def _leading_operand(call: Any, twins: dict[Any, Any]) -> Any:
    """Return the operand whose layout the call follows: a computed one of the highest rank."""
    args = call.args[0].fields if isinstance(call.args[0], relax.Tuple) else call.args
    tensors = [arg for arg in args if isinstance(arg.ty, relax.TensorType)]
    ranks = [_rank(tensor) for tensor in tensors]
    if not tensors or min(ranks) < 0:
        return None
    leading = (t for t in tensors if _rank(t) == max(ranks) and isinstance(t, relax.Var))
    return max(leading, key=lambda tensor: tensor in twins, default=None)
