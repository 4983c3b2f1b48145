"""The least time that a kernel can take on this machine, for its arithmetic or for its memory."""

from dataclasses import dataclass

from tunebook import _core

#: Beyond this a working set has left every cache, and a larger one would only cost memory.
LARGEST_WORKING_SET = 128 * 2**20
# This much fits the second cache of any core.
_OWN_CACHE = 192 * 2**10


@dataclass(frozen=True)
class Rates:
    """This machine's peak rates per second, on all the threads that kernels run on."""

    flops: float
    #: Bytes read from a model's working set, and from each core's own cache.
    far_bytes: float
    near_bytes: float

    def limit_s(self, flops: float, far_bytes: float, near_bytes: float) -> float:
        memory_s = far_bytes / self.far_bytes + near_bytes / self.near_bytes
        return max(flops / self.flops, memory_s)


def own_caches(threads: int) -> int:
    return threads * _OWN_CACHE


def measure_rates(threads: int, working_set: int, *, on_tvm_pool: bool = False) -> Rates:
    pool, near = 0 if on_tvm_pool else threads, own_caches(threads)
    far = min(max(working_set, near), LARGEST_WORKING_SET)
    return Rates(_core.flop_rate(pool), _core.read_rate(pool, far), _core.read_rate(pool, near))
