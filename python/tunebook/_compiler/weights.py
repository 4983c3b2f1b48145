"""Lays a model's weights out in its library, so that kernels read them where the file is mapped.

TVM keeps constants inside the serialised program, and holds four copies of them while it loads
one. So a library's program asks a function of the library for each weight instead. That function
returns a ``DLTensor`` on read-only data, and needs nothing that stock TVM lacks.

Huge pages would gain 2% at most. A GPU's library, a ``.tar`` and one for macOS keep TVM's way.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import tvm
import tvm_ffi
from tvm import relax, tirx

from tunebook._ir.calls import graphs
from tunebook._runtime.signature import WEIGHT_FUNCTION

#: The symbol of the first weight's data.
SYMBOL = "tunebook_weights"
#: Kernels are compiled for data that starts at a multiple of this.
ALIGNMENT = 64
# Fetching a weight costs a call, so small tensors such as biases stay in the program.
_FEWEST_BYTES = 2**14

# The declarations are those of DLPack and tvm/ffi/c_api.h, so that no header is needed. The
# compiler may be one for C++, which would mangle a symbol that has no label.
_SOURCE = """\
struct tensor {{
  const char *data;
  int device_type, device_id, ndim;
  unsigned char code, bits;
  unsigned short lanes;
  const long long *shape, *strides;
  unsigned long long byte_offset;
}};
struct any {{ int type_index, padding; union {{ long long number; const void *pointer; }} value; }};
enum {{ CPU = 1, TENSOR_POINTER = 7 }};

extern const char data[] __asm__("{symbol}");
static const long long sizes[] = {{{sizes}}};
static const struct tensor weights[] = {{
{rows}
}};

int weight(void *, const struct any *, int, struct any *) __asm__("__tvm_ffi_{function}");
int weight(void *self, const struct any *arguments, int count, struct any *result) {{
  result->type_index = TENSOR_POINTER;
  result->value.pointer = &weights[arguments[0].value.number];
  return 0;
}}
"""


def take_out(mods: Sequence[tvm.IRModule]) -> tuple[list[tvm.IRModule], list[Any]]:
    """Return lowered modules that ask for their weights by number, and the distinct tensors.

    Only kernels' arguments are replaced, since another function might keep or return the tensor.
    """
    functions = (item for mod in mods for item in mod.functions_items())
    kernels = {var for var, func in functions if isinstance(func, tirx.PrimFunc)}
    numbers: dict[tvm_ffi.StructuralKey, int] = {}
    weights: list[Any] = []

    def asked_for(argument: Any) -> Any:
        if not _is_weight(argument):
            return argument
        number = numbers.setdefault(tvm_ffi.StructuralKey(argument.value), len(weights))
        if number == len(weights):
            weights.append(argument.value)
        function = relax.ExternFunc(WEIGHT_FUNCTION)
        return tvm.ir.Call(function, [tirx.const(number, "int64")], ret_ty=argument.ty)

    def rewritten(call: Any) -> Any:
        if not isinstance(call.op, tvm.ir.GlobalVar) or call.op not in kernels:
            return call
        return tvm.ir.Call(call.op, [asked_for(each) for each in call.args], ret_ty=call.ty)

    results = [mod.clone() for mod in mods]
    for mod, result in zip(mods, results, strict=True):
        for var, func in graphs(mod):
            result[var] = tvm_ffi.structural_map(func, (tvm.ir.Call, rewritten))
    return results, weights


def write(weights: Sequence[Any], file: BinaryIO) -> str:
    """Write the data of ``SYMBOL``. Return the C source of the function that describes it."""
    sizes: list[int] = []
    rows = []
    for tensor in weights:
        file.write(bytes(-file.tell() % ALIGNMENT))
        shape, dtype = list(tensor.shape), tensor.dtype
        fields = [f"data + {file.tell()}ull", "CPU", 0, len(shape), dtype.type_code, dtype.bits, 1]
        fields += [f"sizes + {len(sizes)}", f"sizes + {len(sizes) + len(shape)}", 0]
        rows.append("  {" + ", ".join(map(str, fields)) + "},")
        sizes += shape + [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        file.write((ctypes.c_char * _bytes_of(tensor)).from_address(tensor.data_ptr()))
    table = {"sizes": ", ".join(map(str, sizes)), "rows": "\n".join(rows)}
    return _SOURCE.format(symbol=SYMBOL, function=WEIGHT_FUNCTION, **table)


def _is_weight(expr: Any) -> bool:
    if not (isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.value, tvm.runtime.Tensor)):
        return False
    tensor = expr.value
    is_plain = tensor.dtype.bits % 8 == 0 and tensor.dtype.lanes == 1 and tensor.is_contiguous()
    return bool(is_plain and tensor.device == tvm.cpu() and _bytes_of(tensor) >= _FEWEST_BYTES)


def _bytes_of(tensor: Any) -> int:
    return int(math.prod(tensor.shape) * tensor.dtype.bits // 8)
