"""How random operators make their noise, which the check repeats for its reference.

Each element is a hash of its place and of a 32-bit key. A node with a ``seed`` has a fixed key, and
any other draws one from the operating system in each run.
"""

import zlib

#: While this environment variable is set, a node with no seed takes its key from its name.
FIXED_NOISE = "TUNEBOOK_FIXED_NOISE"
#: The shift and the factor of each round of the hash, which is Chris Wellons's lowbias32.
HASH_ROUNDS = (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)
#: The hash's top bits that make a float32 between 0 and 1.
FRACTION_BITS = 23


def fixed_key(name: str, seed: float | None, draw: int) -> int:
    """``draw`` tells apart the uniform tensors of a node that needs several."""
    return zlib.crc32(f"{name if seed is None else seed} {draw}".encode())
