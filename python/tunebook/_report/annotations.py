"""What a database's notes add to its records: names, weights, dates, origins and durations."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from tunebook._records import notes
from tunebook._records.loading import Loaded
from tunebook._records.notes import TrialNotes

#: The parts of a trial.
PHASES = ("search", "build", "check", "timing")


@dataclass(frozen=True)
class Label:
    """A kernel as its model knows it."""

    name: str
    weight: float
    flops: float | None


@dataclass
class Annotations:
    #: By workload key.
    labels: dict[str, Label] = field(default_factory=dict)
    by_row: dict[int, TrialNotes] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))


def date_of(noted: TrialNotes) -> float:
    try:
        return datetime.fromisoformat(noted.date or "").timestamp()
    except (ValueError, OverflowError):
        return math.nan


def read_annotations(loaded: Loaded, *, by_row: bool = True) -> Annotations:
    log, found = loaded.log, Annotations()
    keys = {saved.identity: saved.key for saved in map(log.module, range(log.module_count()))}
    recorded: dict[str, list[tuple[str, TrialNotes]]] = defaultdict(list)
    for note in notes.read(loaded.sources):
        if note.workload not in keys or (noted := note.notes()) is None:
            continue
        spent = noted.search_s, noted.build_s, noted.check_s, noted.timing_s
        for phase, seconds in zip(PHASES, spent, strict=True):
            found.seconds[phase] += seconds or 0
        # A replay knows its kernels by their keys alone.
        if noted.kernel is not None and noted.kernel != keys[note.workload]:
            flops = float(noted.flops) if noted.flops else None
            found.labels[keys[note.workload]] = Label(noted.kernel, float(noted.weight or 1), flops)
        if note.recorded and by_row:
            recorded[note.workload].append((note.trial, noted))
    found.by_row = notes.by_row(log, recorded)
    return found
