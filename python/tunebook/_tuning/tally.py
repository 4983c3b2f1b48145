"""What has been tried for one kernel, in this run and in earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunebook._records.notes import TrialNotes

# The weight of the newest trial in the moving average ``trial_s``.
_SMOOTHING = 1 / 3


@dataclass
class Tally:
    """Counts of a kernel's trials. Only its task adds to them."""

    trials: int = 0
    failed: int = 0
    #: Successful trials that are translations of Ansor or AutoTVM records.
    translated: int = 0
    #: This run's trials since the last gain.
    since_gain: int = 0
    #: An estimate of the seconds that its next trial adds to the run.
    trial_s: float = 0.3
    #: The best time after each of the scheduler's rounds that it took part in, by their number.
    rounds: dict[int, float | None] = field(default_factory=dict)
    #: The kernel's last round in earlier runs, in any timing mode.
    last_round: int = 0
    #: The samples of each program or trace that needs no second trial, by its digest.
    known: dict[str, Sequence[float]] = field(default_factory=dict)

    def count(self, notes: TrialNotes, samples: Sequence[float]) -> None:
        self.trials += 1
        self.failed += not samples
        self.translated += bool(samples) and notes.origin == "translated"

    def note_duration(self, seconds: float) -> None:
        self.trial_s += _SMOOTHING * (seconds - self.trial_s)
