"""Carries a shuffle of channels through slices and joins, into the weights of a convolution.

A shuffled image is kept as it lies, with the order of its channels. Each such image is also made
for any other user, and those that nobody reads are dropped afterwards.
"""

from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax, te
from tvm.target import Target

from tunebook._ir.analysis import constant
from tunebook._ir.calls import Array, op_name, rewrite, values_of
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.statements import is_equal
from tunebook._kernels.dense.operators import LAYOUTS, is_packable

# A slice whose channels lie in more runs than this is gathered.
_MOST_RUNS = 12


class _Shuffled(NamedTuple):
    stored: Any
    #: For each of its channels, the stored one.
    order: Array


def fold_shuffles(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    flow, shuffled = Flow(mod), dict[Any, _Shuffled]()

    def seen(image: Any) -> _Shuffled:
        return shuffled.get(image) or _Shuffled(image, np.arange((sizes_of(image) or [])[1]))

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        name, result = op_name(call), None
        if name == "reshape" and (found := _shuffle(flow, call)):
            image = seen(found[0])
            result = _Shuffled(image.stored, image.order.reshape(found[1], -1).T.ravel())
        elif name == "strided_slice" and call.args[0] in shuffled:
            result = _slice(builder, shuffled[call.args[0]], call)
        elif name == "concat" and call.attrs.axis == 1 and _has_fixed_channels(call):
            if any(part in shuffled for part in getattr(call.args[0], "fields", ())):
                result = _joined(builder, [*map(seen, call.args[0].fields)])
        elif name in LAYOUTS and call.args[0] in shuffled and _takes_any_order(call):
            image = shuffled[call.args[0]]
            weights = np.ascontiguousarray(values_of(call.args[1])[:, image.order.argsort()])
            return tvm.ir.Call(call.op, [image.stored, relax.const(weights)], call.attrs)
        if result is None:
            return None
        if isinstance(var, relax.DataflowVar):
            shuffled[var] = result
        return builder.call_te(_shuffle_channels, result.stored, relax.const(result.order, "int32"))

    return rewrite(mod, rule)


def _has_fixed_channels(image: Any) -> bool:
    sizes = sizes_of(image) or []
    return len(sizes) > 2 and isinstance(sizes[1], int)


def _takes_any_order(call: Any) -> bool:
    layouts = str(call.attrs.data_layout)[:2], str(call.attrs.kernel_layout)[:2]
    return is_packable(call) and call.attrs.groups == 1 and layouts == ("NC", "OI")


def _shuffle(flow: Flow, reshape: Any) -> tuple[Any, int] | None:
    """Return the image and the number of groups, if a reshape ends a shuffle of its channels."""
    swap = flow.maker(reshape.args[0], "permute_dims")
    split = None if swap is None else flow.maker(swap.args[0], "reshape")
    if split is None or not _has_fixed_channels(reshape) or not _has_fixed_channels(split):
        return None
    before, apart, after = (sizes_of(own) or [] for own in (split.args[0], split, reshape))
    if [int(axis) for axis in swap.attrs.axes or ()] != [0, 2, 1, *range(3, len(after) + 1)]:
        return None
    pairs = zip([*before, apart[0], *apart[3:]], [*after, after[0], *after[2:]], strict=False)
    is_same = len(before) == len(after) and all(is_equal(*pair) for pair in pairs)
    return (split.args[0], apart[1]) if is_same and after[1] else None


def _slice(builder: Any, image: _Shuffled, call: Any) -> _Shuffled | None:
    axes, *bounds = ([constant(n) for n in getattr(part, "fields", ())] for part in call.args[1:])
    if axes != [1] or any(own in ([], [None]) for own in bounds):
        return None
    taken = image.order[slice(*(own[0] for own in bounds))]
    runs = np.split(stored := np.sort(taken), np.flatnonzero(np.diff(stored) > 1) + 1)
    if not taken.size or len(runs) > _MOST_RUNS:
        return None
    parts = [
        builder.emit(relax.op.strided_slice(image.stored, [1], [int(run[0])], [int(run[-1]) + 1]))
        for run in runs
    ]
    joined = builder.emit(relax.op.concat(parts, 1)) if parts[1:] else parts[0]
    return _Shuffled(joined, np.searchsorted(stored, taken))


def _joined(builder: Any, parts: list[_Shuffled]) -> _Shuffled:
    starts = np.cumsum([0, *(len(part.order) for part in parts)])
    order = np.concatenate([part.order + n for part, n in zip(parts, starts, strict=False)])
    return _Shuffled(builder.emit(relax.op.concat([part.stored for part in parts], 1)), order)


def _shuffle_channels(stored: te.Tensor, order: te.Tensor) -> te.Tensor:
    return te.compute(stored.shape, lambda *at: stored[at[0], order[at[1]], *at[2:]], "shuffled")
