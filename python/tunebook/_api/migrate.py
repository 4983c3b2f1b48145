"""Writes old MetaSchedule databases as one that today's TVM opens."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Failure, Upgrade
from tunebook._measure.pool import Pool
from tunebook._records import notes
from tunebook._records.database import Trial, trial_of
from tunebook._records.loading import load
from tunebook._records.sources import PathLike, damage, find_sources, require_apart
from tunebook._runtime.threads import usable_cores
from tunebook._versions import require_compatible_tvm

# For one trace, which may have to import every tensor intrinsic first.
_TIMEOUT_S = 300.0
_RECORDS_PER_JOB = 32


@dataclass
class MigratedWorkload:
    """What became of one workload and its records."""

    workload: str
    tvm_version: str
    records: int
    #: Whether the workload was rebuilt, and how many of its records are in the new database.
    rebuilt: bool = False
    carried: int = 0
    #: Why the others are not, with their counts.
    reasons: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class MigrateResult:
    output: str
    records: int
    carried: int
    workloads: tuple[MigratedWorkload, ...]
    warnings: tuple[str, ...]


def migrate(
    *paths: PathLike,
    output: PathLike,
    strict: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> MigrateResult:
    """Add the records of MetaSchedule databases of any release to the database ``output``.

    Each trace is replayed before it is written, as stock TVM will replay it on opening. Times stay
    as they were. ``progress(done, total)`` is told the records.
    """
    require_compatible_tvm()
    sources = find_sources(paths)
    require_apart(output, sources)
    loaded = load(sources, strict=strict)
    log, warnings = loaded.log, damage(*loaded.bad_lines())
    rows: dict[int | None, list[int]] = defaultdict(list)
    for row in range(len(log)):
        rows[log.row(row).module].append(row)
    for format, count in Counter(log.row(row).format for row in rows[None]).items():
        advice = f"are {format} records, which `tunebook replay` and --from translate"
        cause = "have no workload file" if format == "metaschedule" else advice
        warnings.append(f"{count} records were left out: they {cause}")
    if not log.module_count():
        raise TunebookError(f"there is no MetaSchedule workload to migrate. {' '.join(warnings)}")

    with Forkserver() as server:
        migration, reports, done = _Migration(output, server), [], 0
        for module in range(log.module_count()):
            saved = log.module(module)
            reports.append(MigratedWorkload(saved.key, saved.tvm_version, len(rows[module])))
            trials = [trial_of(log, row) for row in rows[module]]
            migration.carry(log.module_line(module).decode(), trials, reports[-1])
            done += len(trials)
            if progress:
                progress(done, len(log) - len(rows[None]))
    if not any(report.rebuilt for report in reports):
        raise TunebookError(
            f"no workload could be migrated: {next(iter(reports[0].reasons))}. "
            "Tune the model again, into a new database."
        )
    if migration.has_intrinsics:
        warnings.append(
            "some traces use tensor intrinsics, so import tvm.s_tir.tensor_intrin before stock "
            "TVM opens the database"
        )
    carried = sum(report.carried for report in reports)
    return MigrateResult(str(output), len(log), carried, tuple(reports), tuple(warnings))


class _Migration:
    """Adds old workloads and their records to the new database."""

    def __init__(self, output: PathLike, server: Forkserver) -> None:
        from tunebook._dispatch.history import History

        self._history = History(output, must_exist=False)
        self._history.database.check_writable()
        # A trace that crashes TVM then costs a worker and its own record, and no more.
        self._pool = Pool(server, usable_cores(), "upgrade", threads=1)
        self._present: dict[int, Counter[Any]] = {}
        self.has_intrinsics = False

    def carry(self, line: str, trials: list[Trial], report: MigratedWorkload) -> None:
        from tunebook._tvm import targets
        from tunebook._tvm.upgrade import read_workload

        try:
            mod = read_workload(line)
        except TunebookError as error:
            _lose(report, str(error), len(trials))
            return
        number, stored = self._history.add(mod)
        report.rebuilt, database = True, self._history.database
        # What an earlier migration wrote is not written again.
        present = self._present.setdefault(number, Counter(map(_name, database.trials(number))))
        usable = []
        for trial in trials:
            target = targets.from_record(trial.target)
            if target is None and trial.target is not None:
                kind, device = trial.target.get("kind"), targets.device_name(trial.target)
                _lose(report, f"today's TVM refuses its target, of the kind {kind}, for {device}")
            else:
                usable.append(replace(trial, target=target and targets.as_json(target)))
        for trial, trace in zip(usable, self._upgraded(stored, usable), strict=True):
            if isinstance(trace, Failure):
                _lose(report, trace.detail if trace.kind == "invalid" else str(trace))
                continue
            new = replace(trial, trace=trace)
            if present[_name(new)] > 0:
                present[_name(new)] -= 1
            else:
                database.append(number, new)
            report.carried += 1
            self.has_intrinsics |= any(step[0] == "Tensorize" for step in trace[0])

    def _upgraded(self, workload: str, trials: list[Trial]) -> list[Any]:
        records = [(trial.trace, json.dumps(trial.target or {"kind": "llvm"})) for trial in trials]
        results: dict[int, Any] = {}
        while left := [at for at in range(len(records)) if at not in results]:
            parts = [
                left[at : at + _RECORDS_PER_JOB] for at in range(0, len(left), _RECORDS_PER_JOB)
            ]
            jobs = [Upgrade(workload, tuple(records[at] for at in part)) for part in parts]
            for part, outcome in zip(
                parts, self._pool.run(jobs, _TIMEOUT_S, math.inf), strict=True
            ):
                assert outcome is not None, "there is no deadline"
                # The job reported each record up to the one that ended it. The rest go again.
                failure = [outcome.value] if isinstance(outcome.value, Failure) else []
                results |= zip(part, outcome.reports + failure, strict=False)
        return [results[at] for at in range(len(records))]


def _name(trial: Trial) -> tuple[str, tuple[float, ...]]:
    return notes.trial_id(trial.trace, trial.target), trial.run_secs


def _lose(report: MigratedWorkload, reason: str, count: int = 1) -> None:
    report.reasons[reason] = report.reasons.get(reason, 0) + count
