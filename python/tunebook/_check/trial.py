"""Runs a library and its reference on one set of inputs, and judges each output by itself."""

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tunebook._check.errors import Expected, Sums
from tunebook._check.inputs import Engine, Inputs, nudged
from tunebook._check.lineage import Lineage
from tunebook._check.nans import Doubt
from tunebook._check.rounded_data import compared_with_rivals
from tunebook._check.traits import Traits
from tunebook._comparing import Comparison, compare
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array

# Inputs are moved several times, as one move may happen to change little.
_NUDGES = 4
_ANY_ERROR = 1e9


@dataclass(frozen=True)
class Pair:
    """A library and its reference."""

    library: Engine
    reference: Engine
    traits: Traits
    #: For each output, what a NaN inside the model leaves open on these inputs.
    doubts: Callable[[Inputs], Sequence[Doubt]]
    #: References whose weights are moved by a few roundings.
    variants: Callable[[], Iterable[Engine]] = tuple
    #: References that round data to 8 bits wherever the model allows it, each a little differently.
    rivals: Callable[[], Iterable[Engine]] = tuple


class Outcome(enum.Enum):
    """What one output showed. The value says why it is not enough, after the output's name."""

    WRONG = "is wrong"
    RIGHT = "is right"
    PARTLY_NAN = "is right where it is not NaN"
    BLANK = "is empty, constant or NaN"
    OPEN = "depends on what an operator makes of a NaN inside the model"
    UNSTEADY = "is changed by rounding alone"
    RANDOM = "is random"


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    comparison: Comparison
    #: The error that is allowed before any widening.
    tolerance: float


class _Runs:
    """The outputs of several runs. Each is made once, and only when it is asked for."""

    def __init__(self, coming: Iterator[list[Array]]) -> None:
        self._coming, self._made = coming, list[list[Array]]()

    def __iter__(self) -> Iterator[list[Array]]:
        yield from list(self._made)
        with contextlib.suppress(TunebookError):
            for outputs in self._coming:
                self._made.append(outputs)
                yield outputs


class Trial:
    """Raises ``TunebookError`` if the library refuses the inputs."""

    def __init__(
        self, pair: Pair, inputs: Inputs, wanted: list[Array], is_narrow: bool = False
    ) -> None:
        """A narrow library's error is judged over all trials, so here it may have any size."""
        self._pair, self._inputs, self.wanted, self._is_narrow = pair, inputs, wanted, is_narrow
        self._got = pair.library(inputs)
        if len(self._got) != len(wanted):
            raise TunebookError(f"it gives {len(self._got)} outputs, not {len(wanted)}")
        self._nudged: dict[float, _Runs] = {}
        self._rivals = _Runs(rival(inputs) for rival in pair.rivals())

    def finding(self, place: int) -> Finding:
        traits = self._pair.traits.outputs[place]
        got, wanted = self._got[place], self.wanted[place]
        is_whole = wanted.dtype.kind in "biu"
        is_amount = traits.has_steps(wanted.dtype)
        tolerance = traits.flips if is_whole and not is_amount else traits.tolerance

        if self._is_narrow:
            tolerance = _ANY_ERROR
        usual = tolerance

        def compared(variants: Iterable[Array] = ()) -> Comparison:
            ours, theirs, others = got, wanted, list(variants)
            if is_amount and got.shape == wanted.shape:
                theirs, *others = (array.astype("float32") for array in (wanted, *others))
                # A tie may be rounded either way.
                ours = got - np.clip(got - theirs, -1, 1)
            return compare(ours, theirs, usual, flips=usual, least_scale=0, variants=others)

        result = compared()
        if (result.mismatch or self._is_narrow) and self._is_random(place):
            return Finding(Outcome.RANDOM, result, tolerance)
        if result.mismatch and Lineage.ROUNDED_DATA in traits.lineage:
            rivals = (outputs[place] for outputs in self._rivals)
            result = compared_with_rivals(got, wanted, rivals, tolerance) or result
            tolerance = result.limit
        if result.mismatch:
            unsteady, variants = result, []
            for outputs in self._variants(traits.rounding):  # each takes a run, so stop early
                variants.append(outputs[place])
                if not (unsteady := compared(variants)).mismatch and unsteady.is_decided:
                    break
            is_explained = not unsteady.mismatch or Lineage.ROUNDED_DATA not in traits.lineage
            result = unsteady if is_explained else result
        if result.mismatch and _may_be_residue(got, wanted):
            return Finding(Outcome.UNSTEADY, result, tolerance)
        if result.mismatch:
            is_open = self._doubts[place].excuses(got, wanted)
            return Finding(Outcome.OPEN if is_open else Outcome.WRONG, result, tolerance)
        if not result.is_decided:
            return Finding(Outcome.UNSTEADY, result, tolerance)
        if traits.varies and not _is_telling(wanted):
            return Finding(Outcome.BLANK, result, tolerance)
        has_nan = traits.varies and np.isnan(wanted).any()
        return Finding(Outcome.PARTLY_NAN if has_nan else Outcome.RIGHT, result, tolerance)

    def sums(self, place: int) -> Sums:
        join = self._pair.traits.outputs[place].join
        return Expected(place, self.wanted[place], join).sums(self._got[place])

    def _is_random(self, place: int) -> bool:
        """The two get the same noise, unless the reference is PyTorch or the library an old one."""
        if not self._pair.traits.outputs[place].has_noise:
            return False
        pairs = zip((self._got, self.wanted), self._repeated, strict=True)
        return any(not np.array_equal(a[place], b[place], equal_nan=True) for a, b in pairs)

    @cached_property
    def _repeated(self) -> tuple[list[Array], list[Array]]:
        return self._pair.library(self._inputs), self._pair.reference(self._inputs)

    @cached_property
    def _doubts(self) -> Sequence[Doubt]:
        return self._pair.doubts(self._inputs)

    def _variants(self, share: float) -> _Runs:
        """Return the reference's outputs in runs that differ by roundings of this size."""
        return self._nudged.setdefault(share, _Runs(_nudged_runs(self._pair, self._inputs, share)))


def _nudged_runs(pair: Pair, inputs: Inputs, share: float) -> Iterator[list[Array]]:
    rng = np.random.default_rng(0)
    can_move = any(x.size and x.dtype.kind not in "biu" for x in inputs.values())
    for reference in itertools.chain([pair.reference] * _NUDGES * can_move, pair.variants()):
        yield reference({name: nudged(x, rng, share) for name, x in inputs.items()})


def _may_be_residue(got: Array, wanted: Array) -> bool:
    """Tell whether a lone value may be only the rounding error left when terms near 1 cancel."""
    if got.shape != wanted.shape or wanted.size != 1 or wanted.dtype.kind != "f":
        return False
    return bool(np.abs([got, wanted]).max() <= np.finfo(np.float32).eps)


def _is_telling(output: Array) -> bool:
    """Tell whether a wrong library would be unlikely to give this output too."""
    values = output[np.isfinite(output)]
    if output.size == values.size == 1:
        return values[0] not in (0, 1)
    return bool((values != values[:1]).any())
