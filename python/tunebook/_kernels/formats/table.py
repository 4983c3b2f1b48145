"""The number formats of matmuls and convolutions: packing, instruction, rate and processors.

A kernel names its format by the types of its operands, and a dot product by an annotation too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from tunebook._ir.analysis import Stage
from tunebook._ir.statements import Expr
from tunebook._tvm.processor import Cpu

#: The annotation of a reduction whose operands are laid out for a dot-product instruction. Its
#: value tells whether the weights prove that two neighbouring products always fit in 16 bits.
PAIRS_FIT = "tunebook.pairs_fit"

#: Takes vectors of accumulators, data and weights, and returns the new accumulators.
Instruction = Callable[[Expr, Expr, Expr], Expr]


@dataclass(frozen=True)
class Format:
    name: str
    #: The types of the data and of the stored weights.
    data: str
    weights: str
    #: How many weights along the reduction lie side by side in each lane of a packed vector.
    group: int = 1
    #: What multiplies a group and adds it up. LLVM does not find these in plain loops.
    instruction: Instruction | None = None
    #: Its peak of multiply-adds in a cycle, over that of float32.
    rate: float = 1
    #: The values of ``Cpu.products`` that have the instruction. Without one, any processor will do.
    processors: tuple[str, ...] = ()
    #: Whether it adds pairs in 16 bits first, where they may saturate.
    saturates: bool = False
    #: The registers that it needs beside the accumulators and the operands.
    spare_registers: int = 0
    #: How many bits of a weight's byte may be set, in a format for weights in blocks.
    weight_bits: int = 8
    #: What makes int32 sums of the accumulators, where the instruction keeps two of 16 bits.
    finish: Callable[[Expr], Expr] | None = None

    @property
    def is_widened(self) -> bool:
        """Whether the weights are stored narrow, and become float32 before they are multiplied."""
        return self.data == "float32" != self.weights

    def runs_on(self, cpu: Cpu) -> bool:
        return not self.processors or cpu.products in self.processors


def _lanes(vector: Expr) -> int:
    return int(vector.ty.dtype.lanes)


def _intrinsic(name: str) -> Instruction:
    """``name`` is LLVM's, with a place for the bits of a vector."""
    return lambda sums, *operands: tirx.call_llvm_pure_intrin(
        str(sums.ty.dtype), name.format(32 * _lanes(sums)), sums, *operands
    )


def _word_pairs(sums: Expr, data: Expr, weights: Expr) -> Expr:
    name = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}[_lanes(sums)]
    words = weights.astype(str(data.ty.dtype))
    return sums + tirx.call_llvm_pure_intrin(str(sums.ty.dtype), name, data, words)


def _word_dot(sums: Expr, data: Expr, weights: Expr) -> Expr:
    """No sum saturates. LLVM would split the plain form in two, and spill a register tile."""
    words = weights.astype(str(data.ty.dtype))
    return _intrinsic("llvm.x86.avx512.vpdpwssds.{}")(sums, data, words)


def _pairs(unsigned: Expr, signed: Expr) -> Expr:
    name = {64: "llvm.x86.avx512.pmaddubs.w.512", 32: "llvm.x86.avx2.pmadd.ub.sw"}[_lanes(signed)]
    return tirx.call_llvm_pure_intrin(f"int16x{_lanes(signed) // 2}", name, unsigned, signed)


def _with_pairs(sums: Expr, pairs: Expr) -> Expr:
    return _word_pairs(sums, pairs, tirx.Broadcast(tirx.const(1, "int16"), _lanes(pairs)))


def _byte_pairs(sums: Expr, data: Expr, weights: Expr) -> Expr:
    return _with_pairs(sums, _pairs(data, weights))


def _short_sums(sums: Expr, data: Expr, weights: Expr) -> Expr:
    """Keep two sums of 16 bits in each lane. They hold eight steps with weights of 4 bits."""
    pairs = _pairs(weights, data)
    return tirx.reinterpret(str(sums.ty.dtype), tirx.reinterpret(str(pairs.ty.dtype), sums) + pairs)


def _long_sums(sums: Expr) -> Expr:
    zeros = tirx.Broadcast(tirx.const(0, "int32"), _lanes(sums))
    return _with_pairs(zeros, tirx.reinterpret(f"int16x{2 * _lanes(sums)}", sums))


def _weights_first(name: str) -> Instruction:
    return lambda sums, data, weights: _intrinsic(name)(sums, weights, data)


_VNNI, _X86 = ("avx512vnni", "avxvnni"), ("avx512bw", "avx2")

FLOAT32 = Format("float32", "float32", "float32")
FLOAT16_WEIGHTS = Format("float16 weights", "float32", "float16")
#: A bfloat16 is kept as its bits.
BFLOAT16_WEIGHTS = Format("bfloat16 weights", "float32", "uint16")
#: Each word holds several weights of 2, 4 or 8 bits, and each block of words has a scale.
BLOCK_WEIGHTS = Format("block weights", "float32", "uint32")
#: The formats for data and weights of 8 bits, the fastest first.
INT8 = (
    Format("int8", "uint8", "int8", 4, _intrinsic("llvm.x86.avx512.vpdpbusd.{}"), 4, _VNNI),
    Format("int8", "uint8", "int8", 4, _intrinsic("llvm.aarch64.neon.usdot"), 4, ("i8mm",)),
    Format("int8", "int8", "int8", 4, _intrinsic("llvm.aarch64.neon.sdot"), 4, ("i8mm", "dotprod")),
    Format("int8", "uint8", "int8", 4, _byte_pairs, 2.7, _X86, saturates=True, spare_registers=2),
)
#: Those for data of 16 bits, with weights of 16 or of 8.
INT16 = tuple(
    format
    for name, weights in (("int16", "int16"), ("int8 weights", "int8"))
    for format in (
        Format(name, "int16", weights, 2, _word_dot, 2, _VNNI),
        Format(name, "int16", weights, 2, _word_pairs, 2, _X86, spare_registers=1),
        Format(name, "int16", weights),
    )
)
_blocks = partial(Format, "int8 blocks", "int8", "uint8", 4)
#: Those for signed bytes of data, with unsigned weights that the kernel unpacks from blocks.
INT8_BLOCKS = (
    _blocks(_weights_first("llvm.x86.avx512.vpdpbusd.{}"), 4, _VNNI),
    _blocks(_weights_first("llvm.aarch64.neon.usdot"), 4, ("i8mm",)),
    _blocks(_weights_first("llvm.aarch64.neon.sdot"), 4, ("dotprod",), weight_bits=4),
    _blocks(_short_sums, 3, _X86, spare_registers=1, weight_bits=4, finish=_long_sums),
)
FORMATS = (FLOAT32, FLOAT16_WEIGHTS, BFLOAT16_WEIGHTS, BLOCK_WEIGHTS, *INT8, *INT16, *INT8_BLOCKS)


def named(name: str, cpu: Cpu) -> Format | None:
    """Return a processor's fastest way to run one of a plan's formats, if it has one."""
    fitting = (own for own in FORMATS if own.name == name and own.runs_on(cpu))
    return next((as_shared(own, cpu) for own in fitting), None)


def as_shared(format: Format, cpu: Cpu) -> Format:
    """Shared weights of 8 bits must suit the processors that add pairs in 16 bits too."""
    return replace(format, saturates=True) if cpu.shares_weights and format.group == 4 else format


def gain(format: Format, cpu: Cpu) -> float:
    """Return the speed that a large matmul keeps up in a format, over that of float32."""
    if format.instruction is None:
        return 1 if format.data == "float32" else 0.6
    if format.spare_registers == 0:  # one instruction does all
        return 0.95 * format.rate
    # The sums take instructions of their own, which compete with the multiplications.
    sustained = {"avx2": (1.45, 1.7), "avx512bw": (1.12, 1.6)}[cpu.products][format.group == 4]
    return sustained / (1.5 if cpu.has_one_multiplier else 1)


def format_of(stage: Stage, cpu: Cpu) -> Format:
    """Return a reduction's format. One of other types counts as float32, and keeps its formula."""
    pairs_fit = stage.notes.get(PAIRS_FIT)

    for format in FORMATS if len(stage.reads) > 1 else ():
        data, *others = stage.reads
        is_laid_out = (format.group > 1) == (pairs_fit is not None)
        is_exact = bool(pairs_fit) or not format.saturates
        weights = max(others, key=lambda read: len(read.strides))  # the others are its scales
        is_same = (data.dtype, weights.dtype) == (format.data, format.weights)
        if is_same and is_laid_out and is_exact and format.runs_on(cpu):
            return format
    return FLOAT32
