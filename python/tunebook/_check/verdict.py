"""Tries inputs and sizes until each output has shown whether it is right, and gives the verdict."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tunebook._check.errors import Errors, Sums
from tunebook._check.evidence import MATCHED, Evidence
from tunebook._check.inputs import Inputs, extreme_inputs, usual_inputs
from tunebook._check.sizes import Plan, Sizes, plan, spelled
from tunebook._check.trial import Finding, Outcome, Pair, Trial
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.signature import Signature, output_names
from tunebook._units import percent

#: After this long, no further inputs or sizes are tried.
PATIENCE_S = 90.0
_ADVICE = " Give inputs of your own with --inputs."
# Unusual inputs may take a plan past its budget, but only a fault takes it this far.
_FAULTY = 0.5


@dataclass(frozen=True)
class Check:
    status: Literal["passed", "failed", "skipped"]
    #: The largest error, as a share of the largest value in its part of an output, or else the
    #: share of an output's values that differ. None if there is no such number.
    error: float | None = None
    #: The error allowed.
    tolerance: float | None = None
    #: Why it failed or was skipped. If it passed, what was left out, if anything.
    reason: str = ""
    reference: str = ""
    median_s: float | None = None
    reference_s: float | None = None
    #: The size of each varying dimension, in the runs that were timed.
    timed_at: dict[str, int] = field(default_factory=dict)
    #: Whether ``error`` is the share of values that differ.
    is_count: bool = False
    #: The usual tolerance, if more was allowed because rounding alone moves the reference further.
    widened_from: float | None = None
    #: The outputs that are wrong, by their places.
    wrong_outputs: list[int] = field(default_factory=list)
    #: Whether ``error`` and ``tolerance`` are in the sense of ``max_error``.
    has_budget: bool = False
    #: A sentence on each kernel that takes much of the time, far from its limit.
    cliffs: list[str] = field(default_factory=list)


def judge(pair: Pair, signature: Signature, given: Sequence[Inputs]) -> tuple[Check, Inputs | None]:
    """Return the verdict, and the inputs that failed, or else the first that were used."""
    return _Judge(pair, signature, given).verdict()


class _Judge:
    def __init__(self, pair: Pair, signature: Signature, given: Sequence[Inputs]) -> None:
        self._pair, self._signature, self._given = pair, signature, given
        self._deadline = time.monotonic() + PATIENCE_S
        self._names = output_names(signature.outputs, len(pair.traits.outputs))
        self._evidence = list(map(Evidence, pair.traits.outputs))
        self._used: Inputs | None = None
        self._failing: Inputs | None = None
        #: A lone boolean chooses a branch, and only the last of the usual inputs has it false.
        self._has_switch = any(
            entry.dtype == "bool" and entry.shape in ((), (1,)) for entry in signature.inputs
        )
        precision = signature.precision
        self._budget = precision if precision and precision.is_narrow else None
        #: With a budget, the errors at each of the sizes so far.
        self._errors: list[Errors] = []

    def verdict(self) -> tuple[Check, Inputs | None]:
        sizes = plan(self._signature, self._probe) if not self._given else Plan([{}], [])
        notes, refusals = [sizes.note], list[TunebookError]()
        for point in sizes.points:
            where = f"at {spelled(point)}" if point else ""
            if self._used is not None and time.monotonic() > self._deadline:
                notes.append(f"There was no time left to check it {where}")
                continue
            try:
                failure = self._try_sizes(point)
            except TunebookError as refusal:
                # A model that takes only some sizes, such as multiples of 32, rejects the first.
                if self._used is not None and not refusals and point in sizes.ends:
                    cause = f"the model itself cannot run {where}, so narrow its range: {refusal}"
                    return Check("failed", reason=cause), None
                refusals.append(refusal)
                notes.append(f"The model itself cannot run {where}")
                continue
            if failure and failure.tolerance is None and point in sizes.tiny:
                notes.append(f"It takes no call {where}: {failure.reason}")
            elif failure:
                reason = f"{where}, {failure.reason}" if where else failure.reason
                return replace(failure, reason=reason), self._failing or self._used
        if self._used is None:
            advice = _ADVICE if not self._given else ""
            return Check(
                "skipped", reason=f"the reference cannot run: {refusals[0]}.{advice}"
            ), None
        return self._summary(". ".join(filter(None, notes))), self._used

    def _probe(self, sizes: Sizes) -> int | None:
        try:
            _, outputs = next(
                self._accepted(usual_inputs(self._signature, sizes, self._pair.traits))
            )
        except TunebookError:
            return None
        return sum(output.nbytes for output in outputs)

    def _accepted(self, offered: Iterable[Inputs]) -> Iterator[tuple[Inputs, list[Array]]]:
        """Yield the inputs that the reference accepts, with its outputs. Raise if none are."""
        refusals, has_run = [], False
        for inputs in offered:
            try:
                outputs, has_run = self._pair.reference(inputs), True
            except TunebookError as refusal:
                refusals.append(refusal)
            else:
                yield inputs, outputs
            if has_run and time.monotonic() > self._deadline:
                return
        if not has_run:
            raise refusals[0]

    def _offered(self, sizes: Sizes) -> Iterator[Inputs]:
        if self._given:
            yield from self._given
            return
        is_first = self._used is None
        yield from usual_inputs(self._signature, sizes, self._pair.traits)
        is_shown = self._has_switch and all(evidence.is_shown for evidence in self._evidence)
        if is_first and self._used is not None and not is_shown:
            yield from extreme_inputs(self._signature, sizes, self._pair.traits)

    def _try_sizes(self, sizes: Sizes) -> Check | None:
        """Try inputs until each output is settled. Return the verdict if one is wrong."""
        pending = list(range(len(self._names)))
        for evidence in self._evidence:
            evidence.begin_sizes()
        self._errors.append(Errors())
        self._failing = None
        for inputs, wanted in self._accepted(self._offered(sizes)):
            if failure := self._try_inputs(inputs, wanted, pending):
                self._failing = inputs
                return failure
            self._used = inputs if self._used is None else self._used
            if not self._given and not self._has_switch:
                pending = [place for place in pending if not self._evidence[place].is_settled]
            if not pending:
                break
        return self._over_budget()

    def _over_budget(self) -> Check | None:
        error, key = self._errors[-1].worst()
        if self._budget is None or key is None or error <= self._budget.max_error:
            return None
        budget, name = self._budget.max_error, self._names[key.output]
        reason = f"output {name!r} is off by {percent(error)}, where {percent(budget)} is allowed"
        if self._budget.samples and not self._given and error < _FAULTY:
            cause = f"its formats were chosen for real samples. On made-up inputs, {reason}."
            return Check("skipped", reason=cause + _ADVICE)
        shown = error if math.isfinite(error) else None
        return Check("failed", shown, budget, reason, wrong_outputs=[key.output], has_budget=True)

    def _try_inputs(self, inputs: Inputs, wanted: list[Array], places: list[int]) -> Check | None:
        try:
            trial = Trial(self._pair, inputs, wanted, self._budget is not None)
        except TunebookError as refusal:
            return Check("failed", reason=str(refusal))
        found = {place: trial.finding(place) for place in places}
        if wrong := [place for place in places if found[place].outcome is Outcome.WRONG]:
            first = found[wrong[0]]
            reason = f"output {self._names[wrong[0]]!r} {first.comparison.mismatch}"
            check = replace(_measured("failed", first, reason), wrong_outputs=wrong)
            return replace(check, tolerance=self._budget.max_error) if self._budget else check
        sums: Sums = {}
        for place, finding in found.items():
            self._evidence[place].add(finding, wanted[place])
            if self._budget and finding.outcome in MATCHED:
                sums |= trial.sums(place)
        self._errors[-1].calls.append(sums)
        return None

    def _summary(self, note: str) -> Check:
        unshown = [place for place, evidence in enumerate(self._evidence) if not evidence.is_shown]
        if not unshown and self._budget:
            error = max(errors.worst()[0] for errors in self._errors)
            return Check("passed", error, self._budget.max_error, note, has_budget=True)
        if not unshown:
            matches = (finding for evidence in self._evidence for finding in evidence.matches)
            return _measured("passed", max(matches, key=_interest), note)
        obstacle, count = self._evidence[unshown[0]].obstacle, len(self._names)
        reason = f"output {self._names[unshown[0]]!r} {obstacle.value}"
        if obstacle is not Outcome.RANDOM:
            reason += " on these inputs" if self._given else " on made-up inputs"
        if matching := count - len(unshown):
            reason += f"; {matching} of the {count} outputs could be checked, and match"
        is_curable = not self._given and obstacle is not Outcome.RANDOM
        return Check("skipped", reason=f"{reason}.{_ADVICE}" if is_curable else reason)


def _interest(finding: Finding) -> tuple[bool, float, bool]:
    """Rank findings for display: first a widened limit, then the error nearest its limit."""
    result = finding.comparison
    return result.limit > finding.tolerance, result.error / (result.limit or 1), not result.is_count


def _measured(status: Literal["passed", "failed"], finding: Finding, reason: str) -> Check:
    result = finding.comparison
    return Check(
        status,
        result.error if math.isfinite(result.error) else None,
        result.limit,
        reason,
        is_count=result.is_count,
        widened_from=finding.tolerance if result.limit > finding.tolerance else None,
    )
