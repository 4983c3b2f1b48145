"""The rule for which records a target may use. Every lookup, in any database or log, follows it.

**Exact.** A successful record of the same kernel, for the same kind of target and the same
architecture, whose trace replays and needs no instruction that the target lacks. Exact records are
ranked by these criteria, in order:

- The same device comes first.
- The same number of threads comes first, since times on different threads cannot be compared.
- The winner of the latest finals inside a model comes first, since its time cannot be compared with
  times taken outside the model.
- The lower mean time comes first.

**Borrowed.** Any other successful record for the same kind of target, even for another
architecture. A sketch makes a new schedule from its decisions; see ``transfer``.

**Refused.** A failed record, or one for another kind of target.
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
    """A record whose trace applies to the kernel unchanged."""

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
        """Return the record's thread count if it differs from the target's, or else None."""
        theirs, ours = (_threads(config) for config in (trial.target, self.wanted))
        return theirs if ours is not None and theirs != ours else None

    def order(self, trial: Trial) -> tuple[int, bool, bool, float]:
        """Return a key that puts the best of the exact records first."""
        has_other_threads = self.other_threads(trial) is not None
        rank = self.device_rank(trial.target) or 0
        return rank, has_other_threads, not trial.has_won, fmean(trial.run_secs)

    def objection(self, trial: Trial) -> str:
        """Return why a kernel's record is not exact, or "" if it is, provided that it replays."""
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

        ``trials`` must be sorted by device and then by time, so that few are read to find the best.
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
    """Replay a record on the first of some equal workloads whose block names match its trace."""
    for workload in workloads:
        try:
            return Exact(trial, workload, meta_schedule.replay(trial.trace, workload, target))
        except (RuntimeError, ValueError, TypeError):
            continue
    return None


def _threads(config: Any) -> int | None:
    count = config.get("num-cores") if isinstance(config, dict) else None
    return count if isinstance(count, int) else None
