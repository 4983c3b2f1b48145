"""The inputs that a plan is judged on, with the reference's outputs, and the margin it needs."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tunebook._check.errors import Errors, Expected, Key, sums_of
from tunebook._check.inputs import Engine, Inputs, usual_inputs
from tunebook._check.joins import BY_VALUES
from tunebook._check.sizes import Sizes
from tunebook._check.traits import Traits
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import random_inputs
from tunebook._runtime.signature import Signature

#: With fewer samples, no format of 8 bits is used; with fewer than the second, the margin is wide.
FEWEST_SAMPLES, ENOUGH_SAMPLES = 4, 16
_MADE_UP = 4
# The samples that rank the layers: this share of all, up to this many.
_RANKING_SHARE, _MOST_RANKING = 0.25, 4
# Other data may have a larger error than the samples, and the more so the more they differ among
# themselves. So the margin is a factor that grows with their variation, up to the widest.
_LEAST_MARGIN, _DEVIATIONS, _WIDEST_MARGIN = 1.1, 4.0, 3.0
# Made-up inputs and a handful of samples show no such variation. They understate the error most in
# an output of few values, such as a classifier's two, so the second is divided by their number.
_BLIND_MARGIN, _FEW_VALUES_MARGIN = 2.5, 25.0


class Case(NamedTuple):
    inputs: Inputs
    expected: list[Expected]


class Verdict(NamedTuple):
    error: float
    #: The error with its margin, which is what must be within the budget.
    bound: float


@dataclass(frozen=True)
class Jury:
    #: The inputs that decide which layers are widened first, and the others, which judge a plan.
    ranking: list[Case]
    cases: list[Case]
    reference: str
    is_made_up: bool
    #: Made-up inputs beside real samples. They show how a plan fares on data of another kind.
    unusual: Sequence[Case] = ()

    def verdict(self, engine: Engine, is_safe: bool) -> Verdict:
        """``is_safe`` says that the engine has no format of 8 bits."""
        errors = _errors(engine, self.cases)
        error = errors.worst()[0]
        if not is_safe:
            # That a few labels stayed the same shows little, so one more is taken to differ.
            errors.calls.append(dict.fromkeys(self._labels(), (1.0, 1.0)))
        bounds = (
            own.error * self._margin(key, own.variation) for key, own in errors.by_part().items()
        )
        # A model may make no sense of such inputs, so they ask for the widest margin at most.
        try:
            elsewhere = min(_errors(engine, self.unusual).worst()[0], _WIDEST_MARGIN * error)
        except TunebookError:  # a library refuses some inputs that ONNX Runtime lets pass
            elsewhere = 0.0
        return Verdict(error, max([elsewhere, *bounds]))

    def _margin(self, key: Key, variation: float) -> float:
        if self.is_made_up or len(self.cases) < FEWEST_SAMPLES - 1:
            count = self.cases[0].expected[key.output].values.size
            return _BLIND_MARGIN + _FEW_VALUES_MARGIN / max(count, 1)
        return min(_LEAST_MARGIN + 1 / len(self.cases) + _DEVIATIONS * variation, _WIDEST_MARGIN)

    def _labels(self) -> Iterator[Key]:
        """Yield the outputs of whole numbers that vary between samples."""
        for first, *others in zip(*(case.expected for case in self.cases), strict=True):
            is_count = first.values.dtype.kind in "biu"
            if is_count and not all(np.array_equal(first.values, x.values) for x in others):
                yield Key(first.place, 0, True)


def _errors(engine: Engine, cases: Sequence[Case]) -> Errors:
    return Errors([sums_of(engine(case.inputs), case.expected) for case in cases])


def distinct(samples: Iterable[Inputs]) -> list[Inputs]:
    """A copy of a sample is no further evidence."""

    def digest(array: Array) -> tuple[object, ...]:
        return array.shape, hashlib.sha256(array.tobytes()).digest()

    return list({tuple(map(digest, sample.values())): sample for sample in samples}.values())


def made_up(
    signature: Signature, sizes: Sequence[Sizes], traits: Traits | None
) -> Iterator[Inputs]:
    """Yield inputs of the two most telling kinds, then those that more models accept."""
    if traits is None:
        names = [entry.name for entry in signature.inputs]
        for seed in range(_MADE_UP):
            yield dict(zip(names, random_inputs(signature, seed), strict=True))
        return
    for kinds, seed in itertools.product(((0, 2), (2, 4)), range(_MADE_UP)):
        usual = usual_inputs(signature, sizes[seed % len(sizes)], traits, seed)
        for inputs in itertools.islice(usual, *kinds):
            yield inputs | _full_lengths(inputs) if kinds[0] == 0 else inputs


def _full_lengths(inputs: Inputs) -> Inputs:
    """Errors grow along a sequence, and a small made-up length would mask most of it."""
    longest = max((size for array in inputs.values() for size in array.shape[1:]), default=0)
    return {
        name: np.full_like(array, longest)
        for name, array in inputs.items()
        if longest and "len" in name.lower() and array.ndim <= 1 and array.dtype in ("i4", "i8")
    }


def convene(
    offered: Iterable[Inputs], reference: Engine, name: str, traits: Traits | None, is_made_up: bool
) -> Jury:
    """Run the reference. Raise if its outputs could not show an error."""
    cases, refusal = list[Case](), "an output is empty or not a number"
    joins = {place: own.join for place, own in enumerate(traits.outputs if traits else ())}
    for inputs in offered:
        try:
            outputs = reference(inputs)
        except TunebookError as error:
            if not is_made_up:
                raise
            refusal = str(error)
            continue
        if not is_made_up or not any(array.size and _is_blank(array) for array in outputs):
            expected = [Expected(n, x, joins.get(n, BY_VALUES)) for n, x in enumerate(outputs)]
            cases.append(Case(inputs, expected))
        if is_made_up and len(cases) == _MADE_UP:
            break
    by_output = zip(*(case.expected for case in cases), strict=True)
    if not cases or any(all(_is_blank(each.values) for each in own) for own in by_output):
        where = "made-up inputs" if is_made_up else "these samples"
        raise TunebookError(f"on {where}, {refusal}")
    if is_made_up or len(cases) < FEWEST_SAMPLES:
        return Jury(cases[:1], cases, name, is_made_up)
    random.Random(0).shuffle(cases)  # neighbouring files are often alike
    count = min(int(_RANKING_SHARE * len(cases)), _MOST_RANKING)
    return Jury(cases[:count], cases[count:], name, is_made_up)


def _is_blank(output: Array) -> bool:
    return not np.isfinite(output).any()
