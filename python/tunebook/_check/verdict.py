"""Runs a library and its reference on the same inputs, and judges the difference."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tunebook._check.inputs import Inputs, candidates, sizes_to_check
from tunebook._check.traits import Traits
from tunebook._comparing import compare
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.signature import Signature

#: Runs a model, and raises ``TunebookError`` if it cannot.
Engine = Callable[[Inputs], list[Array]]

# Values are moved by this share, a few roundings, to see how much the reference's answer moves.
_NUDGE = 1e-6
# Inputs are moved further, as they stand in for the roundings of every layer. They are moved
# several times, as one move may happen to change little.
_INPUT_NUDGE, _INPUT_NUDGES = 4e-6, 4
_UNSTABLE = 0.1
_ADVICE = " Give inputs of your own with --inputs."


@dataclass(frozen=True)
class Check:
    status: Literal["passed", "failed", "skipped"]
    #: The largest error, as a share of its output's largest value. None if there is no such number.
    error: float | None = None
    tolerance: float | None = None
    #: Why it failed or was skipped.
    reason: str = ""
    reference: str = ""
    median_s: float | None = None
    reference_s: float | None = None
    #: The size of each varying dimension, in the runs that were timed.
    timed_at: dict[str, int] = field(default_factory=dict)


def error_of(got: Array, wanted: Array, tolerance: float) -> float:
    if wanted.dtype.kind in "iu" and wanted.dtype.itemsize <= 2 and tolerance >= 0.01:
        got, wanted = got.astype("float32"), wanted.astype("float32")  # they are quantised
    result = compare(got, wanted, tolerance)
    return float(bool(result.mismatch)) if result.is_count else result.error


def _errors(got: Sequence[Array], wanted: Sequence[Array], tolerance: float) -> list[float]:
    return [error_of(a, b, tolerance) for a, b in zip(got, wanted, strict=True)]


def _accepted(reference: Engine, offered: Iterable[Inputs]) -> Iterator[tuple[Inputs, list[Array]]]:
    """Yield the inputs that the reference runs on, with its outputs, and raise if there are none.

    Those that give NaN come last, since it hides what went before it.
    """
    with_nan, failures, has_run = [], [], False
    for inputs in offered:
        try:
            outputs, has_run = reference(inputs), True
        except TunebookError as error:
            failures.append(error)
            continue
        if any(np.isnan(output).any() for output in outputs):
            with_nan.append((inputs, outputs))
        else:
            yield inputs, outputs
    if not has_run:
        raise failures[0]
    yield from with_nan


def nudged(array: Array, rng: np.random.Generator, share: float = _NUDGE) -> Array:
    if array.dtype.kind != "f":
        return array
    return np.asarray(array * rng.uniform(1 - share, 1 + share, array.shape), array.dtype)


def _spreads(
    references: Iterable[Engine], inputs: Inputs, wanted: list[Array], tolerance: float
) -> list[float]:
    """Return how far each of the reference's outputs moves when only roundings change."""
    rng, spreads = np.random.default_rng(0), [0.0] * len(wanted)
    with contextlib.suppress(TunebookError):
        for reference in references:
            moved = reference({name: nudged(x, rng, _INPUT_NUDGE) for name, x in inputs.items()})
            spreads = list(map(max, spreads, _errors(moved, wanted, tolerance)))
    return spreads


def _judge(
    library: Engine,
    reference: Engine,
    names: Sequence[str],
    inputs: Inputs,
    wanted: list[Array],
    tolerance: float,
    variants: Iterable[Engine],
) -> Check:
    try:
        got = library(inputs)
    except TunebookError as refusal:
        return Check("failed", reason=str(refusal))
    if len(got) != len(wanted):
        return Check("failed", reason=f"it gives {len(got)} outputs, not {len(wanted)}")
    errors = _errors(got, wanted, tolerance)
    if max(errors) <= tolerance:
        return Check("passed", max(errors))
    if max(_errors(reference(inputs), wanted, tolerance)) > tolerance:
        return Check("skipped", reason="the model's outputs are random")
    references = itertools.chain([reference] * _INPUT_NUDGES, variants)
    spreads = _spreads(references, inputs, wanted, tolerance)
    names = names if len(names) == len(wanted) else list(map(str, range(len(wanted))))
    for name, ours, theirs, error, spread in zip(names, got, wanted, errors, spreads, strict=True):
        if error <= max(tolerance, 4 * spread):
            continue
        if ours.shape != theirs.shape:
            cause = f"has the shape {list(ours.shape)}, not {list(theirs.shape)}"
        elif math.isinf(error):
            cause = "differs in where it is infinite or not a number"
        else:
            cause = f"is off by {error:.2g} of its largest value, where {tolerance:g} is allowed"
        return Check(
            "failed", error if error < math.inf else None, reason=f"output {name!r} {cause}"
        )
    if max(errors) > _UNSTABLE:
        return Check(
            "skipped", reason="on these inputs, rounding alone changes the model's outputs"
        )
    return Check("passed", max(errors))


def judge(
    library: Engine,
    reference: Engine,
    signature: Signature,
    traits: Traits,
    given: Inputs | None,
    makes_nan: Callable[[Inputs], bool],
    variants: Callable[[], Iterable[Engine]] = tuple,
) -> tuple[Check, Inputs | None]:
    """Return the verdict, and the inputs that failed, or else the first that were used.

    A difference on made-up inputs does not count if they make a NaN inside the model. ``variants``
    gives references that round differently inside, for models whose inputs cannot be nudged.
    """
    names, checks = [output.name for output in signature.outputs], list[tuple[Check, Inputs]]()
    for sizes in [{}] if given is not None else sizes_to_check(signature.bounds):
        offered = [given] if given is not None else candidates(signature, sizes, traits)
        spelled = ", ".join(f"{name}={size}" for name, size in sizes.items())
        where = f"at {spelled}" if sizes else ""
        try:
            for inputs, wanted in _accepted(reference, offered):
                check = _judge(
                    library, reference, names, inputs, wanted, traits.tolerance, variants()
                )
                if check.status != "failed" or given is not None or not makes_nan(inputs):
                    break
                check = Check("skipped", reason=f"made-up inputs give NaN in the model.{_ADVICE}")
        except TunebookError as error:
            if checks:
                cause = f"the model itself cannot run {where}, so narrow its range: {error}"
                return Check("failed", reason=cause), None
            advice = "" if given is not None else _ADVICE
            return Check("skipped", reason=f"the reference cannot run: {error}.{advice}"), None
        if check.status == "failed":
            reason = f"{where}, {check.reason}" if where else check.reason
            return replace(check, reason=reason, tolerance=traits.tolerance), inputs
        checks.append((check, inputs))
    worst = max((check for check, _ in checks), key=lambda c: (c.status == "skipped", c.error or 0))
    return replace(worst, tolerance=traits.tolerance), checks[0][1]
