"""The instructions that multiply a few neighbouring integers and add the products up in one lane.

LLVM does not find them in plain loops, so they are called by name.
"""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunebook._tvm.processor import Cpu

Expr = Any

#: The note on a reduction whose operands are laid out for these instructions. Its value tells
#: whether the weights prove that two neighbouring products always fit in 16 bits.
PAIRS_FIT = "tunebook.pairs_fit"


@dataclass(frozen=True)
class Dot:
    """A way to add ``group`` products of data and int8 weights to each lane of int32 sums."""

    #: The type of the data.
    dtype: str
    group: int
    #: LLVM's name for the instruction, with a place for the bits of a vector.
    intrinsic: str = ""
    #: Whether it adds pairs in 16 bits first, where they may saturate.
    saturates: bool = False
    #: The registers that it needs beside the sums and the operands.
    spare_registers: int = 0


_VNNI = Dot("uint8", 4, "llvm.x86.avx512.vpdpbusd.{}")
_BYTE_PAIRS = Dot("uint8", 4, saturates=True, spare_registers=2)
_WORD_PAIRS = Dot("int16", 2, spare_registers=1)
#: Any processor can do this, with no instruction of ours.
PLAIN = Dot("int16", 1)

#: For each of ``Cpu.products``, its ways, the fastest first.
_WAYS: dict[str, tuple[Dot, ...]] = {
    "avx512vnni": (_VNNI,),
    "avxvnni": (_VNNI,),
    "avx512bw": (_BYTE_PAIRS, _WORD_PAIRS),
    "avx2": (_BYTE_PAIRS, _WORD_PAIRS),
    "i8mm": (Dot("uint8", 4, "llvm.aarch64.neon.usdot"), Dot("int8", 4, "llvm.aarch64.neon.sdot")),
    "dotprod": (Dot("int8", 4, "llvm.aarch64.neon.sdot"),),
}
# The instructions that multiply bytes and words in pairs, by the bytes of a vector.
_PAIRS = {
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
}


def ways_of(cpu: Cpu) -> tuple[Dot, ...]:
    return _WAYS.get(cpu.products, ())


def add_products(dot: Dot, sums: Expr, word: Expr, weights: Expr) -> Expr:
    """Add to each lane of ``sums`` the products of its own weights and the data in one int32."""
    lanes = int(sums.ty.dtype.lanes)
    data = tirx.reinterpret(f"{dot.dtype}x{lanes * dot.group}", tirx.Broadcast(word, lanes))
    whole, halves = f"int32x{lanes}", f"int16x{2 * lanes}"
    if dot.intrinsic:
        name = dot.intrinsic.format(32 * lanes)
        return tirx.call_llvm_pure_intrin(whole, name, sums, data, weights)
    of_bytes, of_words = _PAIRS[4 * lanes]
    if dot.group == 2:
        return sums + tirx.call_llvm_pure_intrin(whole, of_words, data, weights.astype(halves))
    pairs = tirx.call_llvm_pure_intrin(halves, of_bytes, data, weights)
    ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
    return sums + tirx.call_llvm_pure_intrin(whole, of_words, pairs, ones)
