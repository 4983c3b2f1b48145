"""A heap inside a sequential kernel, and whole numbers that sort as a tensor's entries do."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunebook._ir.statements import Expr, Variable, as_expr, loop, repeat_while, scalar, store, when

_PLACES = 2**32 - 1


class Heap:
    """Whole numbers in one row of a buffer. The top is one that no other is ``above``."""

    def __init__(self, buffer: Any, row: Sequence[Expr], above: Callable[..., Expr]) -> None:
        self._buffer, self._row, self._above = buffer, tuple(row), above

    def __getitem__(self, place: Any) -> Expr:
        return self._buffer[*self._row, as_expr(place)]

    def __setitem__(self, place: Any, entry: Expr) -> None:
        store(self._buffer, (*self._row, place), entry)

    def arrange(self, size: Any) -> None:
        with loop(as_expr(size) // 2) as step:
            place = as_expr(size) // 2 - 1 - step
            self.sink(self[place], place, size)

    def pop(self, size: Any) -> Expr:
        """Return the top of ``size`` entries, and arrange the others."""
        top = Variable(self[0])
        self.sink(self[size - 1], 0, size - 1)
        return top.value

    def sink(self, entry: Expr, start: Any, size: Any) -> None:
        """Replace what is at ``start`` by an entry, and move that down as far as needed."""
        held, hole, end = Variable(entry), Variable(start), Variable(size)
        with repeat_while(2 * hole.value + 1 < end.value):
            left = 2 * hole.value + 1
            right = tirx.min(left + 1, end.value - 1)
            child = Variable(tirx.Select(self._above(self[right], self[left]), right, left))
            moves = Variable(self._above(self[child.value], held.value), "bool")
            end.set(tirx.Select(moves.value, end.value, as_expr(0)))
            with when(moves.value):
                self[hole.value] = self[child.value]
                hole.set(child.value)
        self[hole.value] = held.value


def has_keys(dtype: str) -> bool:
    return dtype in ("float16", "float32", "int8", "int16", "int32", "uint8", "uint16")


def sort_key(value: Expr, place: Expr, largest: bool) -> Expr:
    """Return an int64 that is higher for a better entry, and of two equal ones for the earlier.

    NaN is above all other values, as in ONNX Runtime, NumPy and PyTorch.
    """
    if "float" in str(value.ty.dtype):
        bits = Variable(tirx.reinterpret("int32", value.astype("float32")), "int32").value
        size = bits & scalar(0x7FFFFFFF, "int32")
        signed = tirx.Select(bits < 0, -size, size)  # the two zeros are equal
        value = tirx.Select(size > 0x7F800000, scalar(0x7FFFFFFF, "int32"), signed)
    rank = value.astype("int64") if largest else ~value.astype("int64")
    return (rank << as_expr(32)) | (as_expr(_PLACES) - place)


def place_of(key: Expr) -> Expr:
    return ~key & as_expr(_PLACES)
