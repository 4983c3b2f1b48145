"""Gathers what the trials have shown of one output."""

import numpy as np

from tunebook._check.traits import OutputTraits
from tunebook._check.trial import Finding, Outcome
from tunebook._runtime.arguments import Array

MATCHED = Outcome.RIGHT, Outcome.PARTLY_NAN, Outcome.BLANK


class Evidence:
    """An output shows nothing if other inputs leave it the same, as when only a bias reaches it."""

    def __init__(self, traits: OutputTraits) -> None:
        self._traits, self._findings = traits, list[Finding]()
        self._first: Array | None = None
        #: Whether other inputs have changed it. None until two have been tried.
        self._moves: bool | None = None

    def begin_sizes(self) -> None:
        self._first = None

    def add(self, finding: Finding, wanted: Array) -> None:
        self._findings.append(finding)
        if self._moves or finding.outcome not in MATCHED:
            return
        # The check's noise is the same in each run, and a classifier may give one class for any.
        is_label = wanted.size == 1 and wanted.dtype.kind in "iu"
        if finding.outcome is Outcome.RIGHT and (
            is_label or self._traits.has_noise or not self._traits.varies
        ):
            self._moves = True
        elif self._first is None:
            self._first = wanted if np.isfinite(wanted).any() else None
        elif self._first.shape != wanted.shape:
            self._moves = finding.outcome is not Outcome.BLANK or self._moves
        elif (is_finite := np.isfinite(self._first) & np.isfinite(wanted)).any():
            self._moves = bool((self._first != wanted)[is_finite].any())

    @property
    def matches(self) -> list[Finding]:
        return [finding for finding in self._findings if finding.outcome in MATCHED]

    @property
    def is_shown(self) -> bool:
        if self._moves is None:
            return any(finding.outcome is not Outcome.BLANK for finding in self.matches)
        return self._moves

    @property
    def is_settled(self) -> bool:
        """Whether further inputs of the same sizes would add nothing."""
        last = self._findings[-1].outcome
        is_clean = last in (Outcome.RIGHT, Outcome.BLANK)
        return last is Outcome.RANDOM or (is_clean and bool(self._moves))

    @property
    def obstacle(self) -> Outcome:
        """Why it is not shown."""
        outcomes = (finding.outcome for finding in self._findings)
        return next((outcome for outcome in outcomes if outcome not in MATCHED), Outcome.BLANK)
