"""Makes kernels on bytes of the int32 matmuls and convolutions whose operands came from 8 bits.

The graph has ``product(int32(data) - zero, weights)``. The kernel multiplies the bytes as they are,
pads with the zero point, and takes ``zero * sum(weights)`` off afterwards. All of it is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from tunebook._ir.calls import (
    BYTES,
    Array,
    array_of,
    calls,
    dtype_of,
    op_name,
    rewrite,
    shape_of,
    values_of,
)
from tunebook._ir.flow import Flow
from tunebook._ir.kernel_calls import ANCHOR
from tunebook._ir.statements import Expr, as_expr, scalar
from tunebook._kernels.dense import operators
from tunebook._kernels.dense.operators import LAYOUTS, Window
from tunebook._kernels.formats.integers import integer_weights
from tunebook._kernels.operands import padded
from tunebook._tvm.processor import Cpu, cpu_of

# Every whole number up to this is a float32.
_EXACT_IN_FLOATS = 2**24


@dataclass(frozen=True)
class _Bytes:
    """An operand as it is stored, and its int32 zero point: one for all, or one for each row."""

    values: Any
    zero: Any


def is_integer_product(call: Any) -> bool:
    return (
        op_name(call) in ("matmul", *LAYOUTS)
        and isinstance(call.args[1], tvm.ir.GenericConst)
        and dtype_of(call.args[0]) == dtype_of(call.args[1]) == dtype_of(call) == "int32"
        and 0 not in (shape_of(call.args[1]) or ())
        and bool(shape_of(call.args[0]))
        and shape_of(call) is not None
    )


def pack_integers(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    if not any(map(is_integer_product, calls(mod))):
        return mod
    cpu, flow = cpu_of(target), Flow(mod)

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if not is_integer_product(call) or (data := _bytes(builder, flow, call.args[0])) is None:
            return None
        weights = values_of(call.args[1])
        if op_name(call) == "matmul":
            is_plain = weights.ndim == 2 and (shape_of(data.values) or [])[-1] == len(weights)
            return _Product(builder, cpu, data, None, 1).of(weights.T) if is_plain else None
        window, groups = Window.of(call, weights), int(call.attrs.groups)
        if window is None or not _is_single(data.zero):
            return None
        product = _Product(builder, cpu, data, window, groups)
        if operators.is_depthwise(weights, groups):
            return product.depthwise(weights)
        return product.of(weights)

    return rewrite(mod, rule)


def _is_single(tensor: Any) -> bool:
    return all(size == 1 for size in shape_of(tensor) or ())


def _bytes(builder: relax.BlockBuilder, flow: Flow, operand: Any) -> _Bytes | None:
    if (turn := flow.maker(operand, "permute_dims")) is not None:
        inner = _bytes(builder, flow, turn.args[0])
        if inner is None or not _is_single(inner.zero):
            return None
        return _Bytes(builder.emit(tvm.ir.Call(turn.op, [inner.values], turn.attrs)), inner.zero)
    wide, zero = operand, relax.const(0, "int32")
    if (difference := flow.maker(operand, "subtract")) is not None:
        wide, zero = difference.args
    cast = flow.maker(wide, "astype")
    if cast is None or dtype_of(cast.args[0]) not in BYTES or shape_of(wide) != shape_of(operand):
        return None
    is_by_row = zero.ty.ndim == 0 or (shape_of(zero) or [None])[-1] == 1
    # A zero point that is no byte could not be written into the padding.
    limits, known = np.iinfo(dtype_of(cast.args[0]) or ""), array_of(zero)
    if known is not None:
        is_byte = bool(limits.min <= known.min() and known.max() <= limits.max)
    else:
        origin = flow.maker(zero, "astype")
        is_byte = origin is not None and dtype_of(origin.args[0]) == dtype_of(cast.args[0])
    return _Bytes(cast.args[0], zero) if is_by_row and is_byte else None


class _Product:
    """Emits products of one operand: matmuls if there is no window, or else convolutions."""

    def __init__(
        self,
        builder: relax.BlockBuilder,
        cpu: Cpu,
        data: _Bytes,
        window: Window | None,
        groups: int,
    ) -> None:
        self.builder, self.cpu, self.data, self.window = builder, cpu, data, window
        self.groups = groups
        self.name = "matmul" if window is None else f"conv{len(window.sizes)}d"

    def of(self, weights: Array) -> Any:
        """Take weights with the output channel first. Return None if they span over 8 bits."""
        emit, flat = self.builder.emit, weights.reshape(len(weights), -1)
        low, high = flat.min(1), flat.max(1)
        if (high.astype("int64") - low > 255).any():
            return None
        # Weights with a zero point of their own are moved into the range of int8.
        offsets = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
        sums = self._of_int8((flat - offsets[:, None]).reshape(weights.shape))
        if not offsets.any():
            return sums
        ones = np.ones_like(weights[:1] if self.groups == 1 else weights)
        totals = emit(self._of_int8(ones))
        return relax.op.add(emit(sums), emit(relax.op.multiply(totals, relax.const(offsets))))

    def _of_int8(self, weights: Array) -> Any:
        totals, groups = weights.reshape(len(weights), -1).sum(1, dtype="int32"), self.groups
        if self.window is not None:
            weights, groups = operators.widened_groups(weights, groups, self.cpu.lanes(4))
        depth = weights.shape[1]
        found = integer_weights(np.moveaxis(weights, 1, -1), self.cpu, may_repeat=groups == 1)
        packed, dtype = found.packed, found.format.data
        channels = (groups - 1) * depth + int(np.prod(packed.steps))

        def formula(data: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
            if self.window is None:
                return operators.matmul(data, packed, tensors)
            return operators.convolution(data, self.window, (groups, depth), packed, tensors)

        sums = self._call(formula, packed.constants, dtype, channels, found.repeated, self.name)
        if dtype not in BYTES:
            return sums
        emit, zero, shift = self.builder.emit, self.data.zero, self._shift(dtype)
        if (known := array_of(zero)) is not None:
            taken = np.asarray((known + shift) * totals, "int32")
            return relax.op.subtract(emit(sums), relax.const(taken)) if taken.any() else sums
        zero = emit(relax.op.add(zero, relax.const(shift, "int32"))) if shift else zero
        return relax.op.subtract(emit(sums), emit(relax.op.multiply(zero, relax.const(totals))))

    def depthwise(self, weights: Array) -> Any:
        """No dot product suits this. Floats multiply fastest, where they hold every sum."""
        largest = 255 * np.abs(weights.astype("int64")).reshape(len(weights), -1).sum(1).max()
        dtype = "float32" if largest <= _EXACT_IN_FLOATS else "int32"
        filters = relax.const(np.ascontiguousarray(np.moveaxis(weights[:, 0], 0, -1), dtype))

        def formula(image: te.Tensor, filters: te.Tensor) -> te.Tensor:
            assert self.window is not None
            sums = operators.depthwise(image, self.window, filters)
            return te.compute(sums.shape, lambda *at: sums[at].astype("int32"), "whole")

        name = f"depthwise_{self.name}"
        return self._call(formula, [filters], dtype, len(weights), np.zeros(0, "int32"), name)

    def _shift(self, dtype: str) -> int:
        """Return what is added to the data to make it bytes of the other signedness."""
        return int(np.iinfo(dtype).min - np.iinfo(dtype_of(self.data.values) or "").min)

    def _call(
        self,
        formula: Callable[..., te.Tensor],
        constants: Sequence[Any],
        dtype: str,
        channels: int,
        repeated: Array,
        name: str,
    ) -> Any:
        """Call a formula on the data, once that is padded and has this type and these channels.

        Bytes keep their zero point, and a wider type has it taken off.
        """
        values, zero = self.data.values, self.data.zero
        padding = self.window.padding if self.window else []
        operands = {"data": values}
        if any(padding) or dtype not in BYTES:
            # As a tensor, it lets layers that differ in nothing else share their kernel.
            known = array_of(zero)
            operands["zero"] = zero if known is None or known.ndim else relax.const(known[None])
        if repeated.size:
            operands["repeated"] = relax.const(repeated)
        is_ready = dtype == dtype_of(values) and channels == (shape_of(values) or [])[-1]

        def kernel(*tensors: te.Tensor) -> te.Tensor:
            given = dict(zip(operands, tensors, strict=False))
            if is_ready and not any(padding):
                return formula(given["data"], *tensors[len(operands) :])
            return formula(self._staged(dtype, channels, **given), *tensors[len(operands) :])

        return self.builder.call_te(
            kernel,
            *operands.values(),
            *constants,
            primfunc_name_hint=f"integer_{name}",
            primfunc_attrs=ANCHOR,
        )

    def _staged(
        self,
        dtype: str,
        channels: int,
        data: te.Tensor,
        zero: te.Tensor | None = None,
        repeated: te.Tensor | None = None,
    ) -> te.Tensor:
        *rows, depth = data.shape

        def zero_at(at: Sequence[Expr]) -> Expr:
            assert zero is not None
            own = zip(zero.shape, at[len(at) - len(zero.shape) :], strict=True)
            return zero(*(0 if getattr(size, "value", None) == 1 else i for size, i in own))

        def converted(value: Expr, at: Sequence[Expr]) -> Expr:
            if dtype in BYTES:
                shift = self._shift(dtype)
                return (value.astype("int32") + shift if shift else value).astype(dtype)
            return value.astype(dtype) - zero_at(at).astype(dtype)

        def element(at: list[Expr]) -> Expr:
            own = converted(data[tuple(at)], at)
            if channels == int(depth):
                return own
            extra = scalar(0, dtype)  # its weights are zero
            if repeated is not None:
                extra = converted(data[(*at[:-1], repeated[at[-1] - depth])], at)
            return tirx.if_then_else(at[-1] < depth, own, extra)

        shape = [*rows, as_expr(channels)]
        if self.window is None or not any(self.window.padding):
            return te.compute(shape, lambda *at: element(list(at)), "staged")
        origin = [as_expr(0)] * len(shape)
        filler = converted(zero_at(origin), origin) if dtype in BYTES else scalar(0, dtype)
        return padded(element, shape, self.window.padding, filler)
