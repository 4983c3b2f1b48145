"""Reads each task's history of rounds from databases, for the task scheduler."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import files
from tunebook._records.database import Database, UnparsedTrial, target_rank
from tunebook._records.notes import WARM
from tunebook._records.sources import PathLike
from tunebook._rows import BadLine


@dataclass
class Tally:
    """What the databases hold of one workload."""

    name: str
    key: str
    #: The lowest mean time of each round, or None if nothing succeeded in it, by the round's place.
    rounds: dict[tuple[int, int], float | None] = field(default_factory=dict)
    trials: int = 0
    #: What each trial took, where that is known.
    seconds: list[float] = field(default_factory=list)

    def add(self, place: tuple[int, int], trials: Sequence[UnparsedTrial]) -> None:
        times = [fmean(trial.run_secs) for trial in trials if trial.run_secs]
        self.rounds[place] = min(filter(None, (*times, self.rounds.get(place))), default=None)
        self.trials += len(trials)
        for notes in (trial.notes for trial in trials if trial.notes):
            if notes.build_s is not None and notes.timing_s is not None:
                self.seconds.append(notes.build_s + notes.timing_s)


def read_rounds(
    paths: Iterable[PathLike], target: str | None, round_trials: int
) -> tuple[dict[str, Tally], list[BadLine]]:
    """Return a tally for each workload by its identity, and the lines that were skipped.

    Databases in one folder are one round. A lone database has the rounds of its notes, or else one
    for every ``round_trials`` records of a workload.
    """
    found = [entry for path in map(Path, paths) for entry in _databases(path)]
    places = {parent: at for at, parent in enumerate(dict.fromkeys(p for p, _ in found))}
    tallies: dict[str, Tally] = {}
    bad_lines: list[BadLine] = []
    for parent, folder in dict.fromkeys(found):
        database = Database(folder)
        bad_lines += database.bad_lines
        workloads = [w for key in database.keys() for w in database.workloads(key)]  # noqa: SIM118
        for number, line in workloads:
            module = _core.describe_workload(line.encode())
            is_alone = len(workloads) == 1 and parent != folder
            name = folder.name if is_alone else module.key
            tally = tallies.setdefault(module.identity, Tally(name, module.key))
            trials = database.unparsed_trials(number)
            trials = [t for t in trials if target is None or target_rank(t.target, target) == 0]
            rounds: dict[int, list[UnparsedTrial]] = {} if trials or len(found) == 1 else {0: []}
            # Times of two kinds do not compare, so only the latest kind makes up the history.
            latest = [trial for trial in trials if _timing(trial) == _timing(trials[-1])]
            tally.trials, trials = tally.trials + len(trials) - len(latest), latest
            for at, trial in enumerate(trials):
                noted = trial.notes.round if trial.notes else None
                unnoted = (at - len(trials)) // round_trials if len(found) == 1 else 0
                rounds.setdefault(unnoted if noted is None else noted, []).append(trial)
            for within, own in rounds.items():
                tally.add((places[parent], within), own)
    return tallies, bad_lines


def _timing(trial: UnparsedTrial) -> str:
    return trial.notes.trial_timing if trial.notes else WARM


def _databases(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each database at or below a path, after the folder that stands for its round."""
    if path.is_file() and path.name.startswith((files.WORKLOAD_FILE, files.RECORD_FILE)):
        path = path.parent
    folders = {file.parent for file in path.rglob(f"{files.WORKLOAD_FILE}*")}
    if not folders:
        raise TunebookError(
            f"there is no MetaSchedule database in {path}. `tunebook tune` makes one."
        )
    for folder in sorted(folders, key=_naturally):
        yield (folder if folder == path else folder.parent), folder


def _naturally(path: Path) -> list[str]:
    """Put round 10 after round 9."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]
