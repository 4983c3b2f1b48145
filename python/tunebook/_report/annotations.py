"""What a database's notes add to its records: names, weights, dates, origins and durations."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tunebook._records import notes
from tunebook._records.loading import Loaded, column

#: The parts of a trial, and the notes that give their seconds.
PHASES = {"search": "search_s", "build": "build_s", "check": "check_s", "timing": "timing_s"}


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
    by_row: dict[int, dict[str, Any]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))


def positive(value: Any) -> float | None:
    """A side file is only text, so anything may stand where a number should."""
    return float(value) if type(value) in (int, float) and 0 < value < 1e30 else None


def date_of(fields: dict[str, Any]) -> float:
    try:
        return datetime.fromisoformat(fields["date"]).timestamp()
    except (LookupError, TypeError, ValueError, OverflowError):
        return math.nan


def read_annotations(loaded: Loaded, *, by_row: bool = True) -> Annotations:
    log, found = loaded.log, Annotations()
    keys = {saved.identity: saved.key for saved in map(log.module, range(log.module_count()))}
    recorded: dict[str, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    for note in notes.read(loaded.sources):
        if note.workload not in keys or not (whole := note.fields()):
            continue
        fields = whole["notes"]
        for phase, name in PHASES.items():
            found.seconds[phase] += positive(fields.get(name)) or 0
        # A replay knows its kernels by their keys alone.
        if isinstance(kernel := fields.get("kernel"), str) and kernel != keys[note.workload]:
            weight, flops = positive(fields.get("weight")), positive(fields.get("flops"))
            found.labels[keys[note.workload]] = Label(kernel, weight or 1, flops)
        if note.recorded and by_row:
            recorded[note.workload].append((note.trial, fields))

    rows_of: dict[int, list[int]] = defaultdict(list)
    for row, module in enumerate(column(log, "module") if recorded else ()):
        rows_of[module].append(row)
    for module, rows in rows_of.items():
        if module < 0 or not (own := recorded.get(log.module(module).identity)):
            continue
        # Hashing every record is slow, and needless if notes and records are still in step.
        samples = range(0, len(rows), 1 + len(rows) // 16)
        if len(own) == len(rows) and all(
            notes.record_id(log.text(rows[at])) == own[at][0] for at in (*samples, -1)
        ):
            found.by_row.update(zip(rows, (fields for _, fields in own), strict=True))
            continue
        by_trial = dict(own)
        for row in rows:
            if fields := by_trial.get(notes.record_id(log.text(row))):
                found.by_row[row] = fields
    return found
