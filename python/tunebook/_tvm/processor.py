"""What schedules need to know of the processor behind a target."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm.target import Target

from tunebook._tvm.portable import level_of
from tunebook._tvm.targets import has_feature


@dataclass(frozen=True)
class Cpu:
    """A processor, as far as tile sizes depend on it.

    Cache sizes are the smallest that are common for the instruction set. They come from the target
    and not from this machine, so that one target gives one default schedule everywhere.
    """

    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    cores: int
    #: The best of its instruction sets for sums of 8-bit products, if it has one.
    products: str = ""
    #: Whether it can turn a vector of float16 into float32.
    has_float16: bool = False
    #: Whether it multiplies half as many vectors of integers in a cycle as of floats.
    has_one_multiplier: bool = False
    #: Whether its code shares a library, and so its weights, with that of other x86-64 processors.
    shares_weights: bool = False

    def lanes(self, item_bytes: int) -> int:
        return max(1, self.vector_bytes // item_bytes)

    def block_lanes(self, channels: int) -> int:
        """Return how many of a layer's output channels lie side by side in its packed weights.

        Shared weights have the blocks of the widest vectors, unless those would pad a thin layer.
        """
        is_shared = self.shares_weights and (channels % _WIDEST == 0 or channels > 16 * _WIDEST)
        return _WIDEST if is_shared else self.lanes(4)


_KIB = 1024
# The float32 lanes of AVX-512.
_WIDEST = 16
_FAMILIES: Mapping[str, tuple[int, int, int, int]] = {
    "avx512f": (64, 32, 32 * _KIB, 1024 * _KIB),
    "avx": (32, 16, 32 * _KIB, 512 * _KIB),
    "neon": (16, 32, 32 * _KIB, 512 * _KIB),
}
# For each of those, the sets that work on vectors of its width, the best first.
_PRODUCTS = {
    "avx512f": ("avx512vnni", "avx512bw"),
    "avx": ("avxvnni", "avx2"),
    "neon": ("i8mm", "dotprod"),
}
_ONE_MULTIPLIER = ("haswell", "broadwell", "znver1", "znver2")


def cpu_of(target: Target) -> Cpu:
    # A library that is built on one core, as in a container's build, may be served on more.
    cores = max(2, int(target.attrs.get("num-cores", 1)))
    for feature, sizes in _FAMILIES.items():
        if has_feature(target, feature):
            sets = (name for name in _PRODUCTS[feature] if has_feature(target, name))
            has_float16 = feature == "neon" or has_feature(target, "f16c")
            has_one_multiplier = str(target.attrs.get("mcpu")) in _ONE_MULTIPLIER
            traits = has_float16, has_one_multiplier, level_of(target) is not None
            return Cpu(*sizes, cores, next(sets, ""), *traits)
    return Cpu(16, 16, 32 * _KIB, 256 * _KIB, cores)
