"""Finds a few modest sizes of the open dimensions at which a model runs.

A file does not say which sizes its model takes, so the reference is asked.
"""

import itertools
from collections.abc import Callable, Iterator

from tunebook._runtime.formulas import with_formulas
from tunebook._runtime.signature import Signature
from tunebook._runtime.sizes import BATCH, LENGTH, SIDE, Role, roles_of

Sizes = dict[str, int]

#: For a middling, the smallest and a larger call: the batch, a length and an image's side to try,
#: in order. Primes come first, since no tile divides one, and then what stricter models ask for.
_CALLS = (
    ((3, 13, 67), (2, 16, 64), (1, 16, 96), (2, 77, 224), (1, 197, 384)),
    ((1, 1, 32),),
    ((1, 131, 131), (2, 64, 160), (1, 576, 256), (1, 1024, 512), (2, 4099, 640), (1, 16000, 1024)),
)
# Each of this many lengths is tried as the sum of the others.
_MOST_SUMS = 3


def modest_sizes(signature: Signature, probe: Callable[[Sizes], int | None]) -> list[Sizes]:
    """Return up to three sets of sizes. If the reference runs at none, return one all the same."""
    roles = roles_of((entry.shape for entry in signature.inputs), signature.bounds)
    found: list[Sizes] = []
    for number, options in enumerate(_CALLS):
        # The largest are costly, so they serve only a model that has run at nothing smaller.
        tried = options[:2] if found and number else options
        unique = {
            tuple(sizes.items()): sizes
            for option in tried
            for sizes in _variations(signature, roles, *option)
        }
        fitting = (s for s in unique.values() if s not in found and probe(s) is not None)
        found += itertools.islice(fitting, 1)
    return found or [next(_variations(signature, roles, *_CALLS[0][0]))]


def _variations(
    signature: Signature, roles: dict[str, Role], batch: int, length: int, side: int
) -> Iterator[Sizes]:
    """Yield sizes that differ by axis, then equal ones, then each with one length as a total."""
    axes = {
        name: axis
        for entry in reversed(signature.inputs)
        for axis, name in enumerate(entry.shape or ())
    }

    def sizes(is_uneven: bool) -> Sizes:
        base = {BATCH: batch, LENGTH: length, SIDE: side}
        step = {BATCH: 0, LENGTH: 4 * (length > 1), SIDE: 32 * (side > 1)}
        return {
            name: max(base[role], signature.bounds[name][0])
            + step[role] * (is_uneven and axes.get(name, 0) % 2 == 0)
            for name, role in roles.items()
        }

    yield with_formulas(sizes(True))
    yield (even := with_formulas(sizes(False)))
    # A decoder's mask is as long as its past and its new tokens together.
    for name in [name for name, role in roles.items() if role is LENGTH][:_MOST_SUMS]:
        yield even | {name: even[name] + 1}
        yield even | {name: 2 * even[name]}
