"""The one rule for which records serve a target, wherever they are stored and whoever asks.

**Exact.** A successful record of the very kernel, for the same kind of target and the same
architecture, whose trace replays and needs no instruction that the target lacks. The same device
comes before another; then the same number of threads before another, since times that were taken
on different threads do not compare; then the winner of the latest finals inside a model, since
times that were taken outside one do not compare with its own; then the lower mean time.

**Borrowed.** Any other successful record for the same kind of target, one for another architecture
included. It lends its decisions, from which a sketch makes a new schedule; see ``transfer``.

**Refused.** A failed record, and one for another kind of target.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._records.database import Trial, target_rank
from tunebook._tvm import meta_schedule, targets


@dataclass(frozen=True)
class Exact:
    """A record that serves a kernel as it stands."""

    trial: Trial
    #: The stored workload, whose names the trace uses.
    workload: tvm.IRModule
    schedule: Schedule


class Rule:
    """The rule, for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        #: A target that leaves its architecture out means this machine's, not any.
        self.wanted = targets.as_json(target)
        if targets.is_cpu(target):
            self.wanted["mtriple"] = targets.triple(target)

    def device_rank(self, record_target: dict[str, Any] | str | None) -> int | None:
        """Return 0 for the same device, 1 for another, and None if it can never be exact."""
        return target_rank(record_target, self.wanted)

    def other_threads(self, trial: Trial) -> int | None:
        """Return the threads that a record was timed on, if it states others than the target."""
        theirs, ours = (_threads(config) for config in (trial.target, self.wanted))
        return theirs if ours is not None and theirs != ours else None

    def order(self, trial: Trial) -> tuple[int, bool, bool, float]:
        """Return a key that puts the best of the exact records first."""
        has_other_threads = self.other_threads(trial) is not None
        rank = self.device_rank(trial.target) or 0
        return rank, has_other_threads, not trial.has_won, fmean(trial.run_secs)

    def objection(self, trial: Trial) -> str:
        """Say why a kernel's record is not exact. If nothing is said, it only has to replay."""
        if not trial.run_secs:
            return "failed"
        if self.device_rank(trial.target) is None:
            kind = trial.target.get("kind") if isinstance(trial.target, dict) else None
            is_same_kind = kind == self.wanted["kind"]
            return f"is for another {'architecture' if is_same_kind else 'kind of target'}"
        if not meta_schedule.can_serve(trial.trace, self.target):
            return "uses instructions that the target lacks"
        return ""

    def serving(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Yield those of a kernel's records that may be exact, best first.

        They must come by device and then by time, so that few need be read to find the best.
        """
        usable = (trial for trial in trials if not self.objection(trial))
        for _, of_one_rank in itertools.groupby(usable, lambda t: self.device_rank(t.target)):
            later = []
            for trial in of_one_rank:
                if self.other_threads(trial) is None:
                    yield trial
                else:
                    later.append(trial)
            yield from later

    def remark(self, trial: Trial) -> str:
        """Say how the conditions of an exact record differ from the target's."""
        remarks = []
        if self.device_rank(trial.target):
            remarks.append(f"on another device ({targets.device_name(trial.target)})")
        if threads := self.other_threads(trial):
            remarks.append(f"with {threads} thread{'' if threads == 1 else 's'}")
        return f"tuned {' '.join(remarks)}" if remarks else ""


def replayed(trial: Trial, workloads: Iterable[tvm.IRModule], target: Target) -> Exact | None:
    """Apply a record to the first of some equal workloads whose names its trace knows."""
    for workload in workloads:
        try:
            return Exact(trial, workload, meta_schedule.replay(trial.trace, workload, target))
        except (RuntimeError, ValueError, TypeError):
            continue
    return None


def _threads(config: Any) -> int | None:
    count = config.get("num-cores") if isinstance(config, dict) else None
    return count if isinstance(count, int) else None
