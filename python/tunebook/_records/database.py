"""A MetaSchedule folder that several processes read and append to, and stock TVM opens."""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import files, notes
from tunebook._records.destination import is_current
from tunebook._records.following import Follower
from tunebook._records.loading import column
from tunebook._records.notes import TrialNotes
from tunebook._records.record_parts import record_parts
from tunebook._records.records import parse_target
from tunebook._records.repairing import repair_database
from tunebook._rows import BadLine

_FAILED_RUN_SECS = (1e10,)
_TIMED = ("ok", "empty trace")
_UNICODE_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*\\u")


def workload_key(line: str) -> str:
    """Return the key of a line of a workload file: a hash, then each shape and dtype."""
    return _core.describe_workload(line.encode()).key


def target_rank(
    record_target: dict[str, Any] | str | None, wanted: dict[str, Any] | str
) -> int | None:
    """Return 0 for the same device, 1 for another, None for another kind or architecture."""
    return parse_target(record_target or "").rank(parse_target(wanted))


@dataclass(frozen=True)
class Trial:
    """One candidate."""

    trace: Any | None  # None if it does not apply, which keeps it out of the record file
    run_secs: tuple[float, ...]  # empty for a failure
    target: dict[str, Any] | None
    args_info: Any | None
    notes: TrialNotes | None  # None for another tool's record
    file: str = ""
    line: int = 0
    #: Whether it was read as the winner of a run's finals.
    has_won: bool = False

    def unparsed(self) -> "UnparsedTrial":
        text = None if self.trace is None else notes.trace_text(self.trace)
        return UnparsedTrial(
            text, self.run_secs, self.target, self.args_info, self.notes, self.file, self.line
        )


class UnparsedTrial(NamedTuple):
    """A ``Trial`` whose trace is still text, which is much quicker to read."""

    trace_text: bytes | None
    run_secs: tuple[float, ...]
    target: dict[str, Any] | None
    args_info: Any | None
    notes: TrialNotes | None
    file: str = ""
    line: int = 0

    def parsed(self) -> Trial:
        return self.with_trace(None if self.trace_text is None else json.loads(self.trace_text))

    def with_trace(self, trace: Any) -> Trial:
        return Trial(
            trace, self.run_secs, self.target, self.args_info, self.notes, self.file, self.line
        )


def trial_of(log: _core.Log, row: int) -> Trial:
    """Return a MetaSchedule record, without its notes."""
    stored = log.row(row)
    trace, times, target, args_info = json.loads(log.text(row))[1]
    is_timed = _core.STATUSES[stored.status] in _TIMED
    run_secs = tuple(map(float, times)) if is_timed else ()
    return Trial(trace, run_secs, target, args_info, None, stored.file, stored.line)


def _encode(number: int, trial: Trial) -> bytes:
    """Return a line of the record file, in the part of JSON that TVM's own tokenizer knows."""
    if not all(0 <= time < float("inf") for time in trial.run_secs):
        raise TunebookError(f"Cannot store the run times {trial.run_secs}: they are not times.")
    run_secs = [float(time) for time in trial.run_secs or _FAILED_RUN_SECS]
    record = [number, [trial.trace, run_secs, trial.target, trial.args_info]]
    try:
        text = json.dumps(record, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        line = text.encode()
    except ValueError as error:
        raise TunebookError(f"Cannot store a record that TVM could not read: {error}.") from None
    has_escape = "\\u" in text and _UNICODE_ESCAPE.search(text)
    if reason := "it has a control character" if has_escape else _core.check_line(line):
        raise TunebookError(f"Cannot store a record that TVM could not read: {reason}.")
    if trial.target is not None:
        parse_target(trial.target)
    return line


class Database:
    """One folder. Opening it writes nothing, and every call sees what others have written since.

    A workload's number is its line in the workload file when first seen, not counting repeats.
    It stays valid for this object even if the files are renumbered later.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._log = _core.Log(hold=True)
        self._resets = 0
        self._reset()
        self._refresh()

    def _reset(self) -> None:
        self._log.clear()
        self._resets += 1
        self._paths = (
            files.find(self.folder, files.WORKLOAD_FILE),
            files.find(self.folder, files.RECORD_FILE),
        )
        self._workloads = Follower(self._paths[0])
        self._records = Follower(files.current_records(*self._paths))
        self._notes = Follower(self.folder / files.NOTES_FILE)
        self._notes_by_identity: dict[str, list[notes.Note]] = defaultdict(list)
        self._winners_by_identity: dict[str, list[str]] = defaultdict(list)
        self._rows_by_workload: dict[int, list[int]] = defaultdict(list)
        self._rows_counted = 0
        self._numbers: dict[int, int] = {}
        self._by_key: dict[str, list[int]] = {}
        self._versions: set[str] = set()
        self._is_damaged = False

    def __len__(self) -> int:
        self._refresh()
        return len(self._log)

    @property
    def bad_lines(self) -> list[BadLine]:
        self._refresh()
        return self._log.bad_lines().listed

    @property
    def record_file(self) -> Path:
        return self._paths[1]

    def keys(self) -> list[str]:
        self._refresh()
        return list(self._by_key)

    def workloads(self, key: str) -> list[tuple[int, str]]:
        """Return the number and the line of each workload with this key."""
        self._refresh()
        return [(n, self._log.module_line(n).decode()) for n in self._by_key.get(key, ())]

    def trials(self, workload: int) -> list[Trial]:
        """Return every trial of a workload, in the order they were added."""
        return [trial.parsed() for trial in self.unparsed_trials(workload)]

    def unparsed_trials(self, workload: int) -> list[UnparsedTrial]:
        """As ``trials``, for a caller that needs few of the traces."""
        self._refresh()
        unclaimed: dict[str, list[tuple[int, TrialNotes]]] = defaultdict(list)
        unrecorded = []
        for position, note in enumerate(self._notes_of(workload)):
            if (fields := note.fields()) is None:
                continue
            noted = TrialNotes.from_json(fields["notes"])
            if note.recorded:
                unclaimed[note.trial].append((position, noted))
            else:
                times, target = tuple(fields.get("run_secs", ())), fields.get("target")
                trial = UnparsedTrial(None, times, target, fields.get("args_info"), noted)
                unrecorded.append((position, trial))

        placed: list[tuple[tuple[int, int], UnparsedTrial]] = []
        rows_by_note, file = {}, str(self._paths[1])
        lines, statuses = column(self._log, "line"), column(self._log, "status")
        for row in self._rows(workload):
            parts, claimed = record_parts(self._log.text(row)), None
            if queue := unclaimed.get(parts.trial_id):
                position, claimed = queue.pop(0)
                rows_by_note[position] = row
            is_timed = _core.STATUSES[statuses[row]] in _TIMED
            times = tuple(map(float, parts.times)) if is_timed else ()
            trial = UnparsedTrial(
                parts.trace_text, times, parts.target, parts.args_info, claimed, file, lines[row]
            )
            placed.append(((row, -1), trial))
        # A trial with no record goes after the record whose note is the last before its own.
        row, start = -1, 0
        for position, trial in unrecorded:
            row = max(row, *(rows_by_note.get(p, -1) for p in range(start, position + 1)))
            placed.append(((row, position), trial))
            start = position
        return [trial for _, trial in sorted(placed, key=lambda entry: entry[0])]

    def ranked(self, workloads: Sequence[int], target: dict[str, Any] | None) -> Iterator[Trial]:
        """Yield the successful records that can serve ``target``: its own device's, then others'.

        If this object has to read the files anew meanwhile, it goes on with the records not yet
        given.
        """
        wanted = None if target is None else parse_target(target)
        given: set[bytes] = set()
        self._refresh()
        resets = None
        while resets != self._resets:
            resets, earlier = self._resets, frozenset(given)
            for row in memoryview(self._log.ranked(workloads, wanted)).cast("I"):
                body = self._log.text(row).partition(b",")[2]
                if body not in earlier:
                    given.add(body)
                    yield self._noted_trial(row)
                if resets != self._resets:
                    break

    def winners(self, workload: int) -> Iterator[Trial]:
        """Yield the records that the notes name as winners of a run's finals, the latest first."""
        self._refresh()
        self._notes_of(workload)
        names = self._winners_by_identity[self._log.module(workload).identity]
        for name in dict.fromkeys(reversed(names)):
            rows = memoryview(self._log.ranked([workload], None)).cast("I")  # it is near the top
            found = (row for row in rows if record_parts(self._log.text(row)).trial_id == name)
            if (row := next(found, None)) is not None:
                yield replace(self._noted_trial(row), has_won=True)

    def check_writable(self) -> None:
        """Raise if records cannot be added to this folder."""
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not nearest.is_dir():
            raise TunebookError(
                f"A database is a folder, but {nearest} is a file. "
                "Name a folder; --from takes schedules from a log."
            )
        self._refresh()
        for path in (nearest, *self._paths, self._notes.path):
            if path.exists() and not os.access(path, os.W_OK):
                raise TunebookError(
                    f"Cannot write to the database: {path} is read-only. "
                    "Change its permissions, or use a new folder and name this one with --from."
                )
        for follower in (self._workloads, self._records):
            if not follower.is_plain and files.compression(follower.path):
                raise TunebookError(
                    f"Cannot add to the database: {follower.path} is compressed. Unpack it first."
                )
        if self._records.lines and self._log.bad_lines().total and not self._workloads.lines:
            raise TunebookError(
                f"The database {self.folder} has records but no workloads. "
                f"Restore its {files.WORKLOAD_FILE}, or tune into a new folder."
            )
        for version in self._versions:
            if not is_current(version):
                raise TunebookError(
                    f"The database {self.folder} has workloads of TVM {version}, which today's "
                    "TVM cannot open. Use a new folder and name this one with --from, or convert "
                    "it with `tunebook migrate`."
                )

    def add_workload(self, line: str, same: Callable[[str], bool]) -> int:
        """Return the number of a workload, adding it unless ``same`` holds for one with its key.

        TVM's structural equality ignores the names of blocks, but traces do not: a trace must
        apply to the line that is stored.
        """
        text = line.strip().encode()
        key = _core.describe_workload(text).key
        if b"\n" in text:
            raise TunebookError("A workload must be one line.")
        with self._writing():
            for number in self._by_key.get(key, ()):
                if same(self._log.module_line(number).decode()):
                    return number
            workload = self._log.add_module(text)
            self._number_in_file(workload)
            return workload

    def append(self, workload: int, trial: Trial) -> None:
        identity = self._log.module(workload).identity
        with self._writing():
            number = self._number_in_file(workload)
            additions = []
            if trial.notes is not None or trial.trace is None:
                date = datetime.now(UTC).isoformat(timespec="seconds")
                noted = (trial.notes or TrialNotes()).to_json()
                fields: dict[str, Any] = {"notes": {"date": date, **noted}}
                if trial.trace is None:
                    fields |= {"run_secs": trial.run_secs, "target": trial.target}
                    fields |= {"args_info": trial.args_info}
                name = notes.trial_id(trial.trace, trial.target)
                note = notes.encode(identity, name, trial.trace is not None, **fields)
                # The note goes first: after a crash, one without its record is ignored.
                additions.append((self._notes.path, note + b"\n"))
            if trial.trace is not None:
                additions.append((self._paths[1], _encode(number, trial) + b"\n"))
            files.append(*additions)

    def note_finals(
        self, winners: Sequence[tuple[int, Trial]], models: Sequence[notes.ModelTimes]
    ) -> None:
        """Name the winner of each of some workloads, and store what their models took."""
        lines = [
            notes.encode_finals(
                workload=self._log.module(workload).identity,
                winner=notes.trial_id(trial.trace, trial.target),
            )
            for workload, trial in winners
        ]
        if lines := lines + list(map(notes.encode_model, models)):
            with self._writing():
                files.append((self._notes.path, b"\n".join([*lines, b""])))

    def retime(self, changes: Sequence[tuple[int, Trial, Sequence[float]]]) -> None:
        """Give earlier trials new times. One that has left the record file is passed over.

        A trial's notes say how its new times were taken, and that goes to the notes file.
        """
        if not changes:
            return
        timings = {
            (self._log.module(workload).identity, notes.trial_id(t.trace, t.target)): t.notes
            for workload, t, _ in changes
            if t.notes
        }
        with self._writing(), files.Replacement([self._paths[1]]) as replacement:
            if timings and self._notes.path.exists():
                content = self._notes.path.read_bytes()
                if (noted := notes.with_timings(content, timings)) != content.splitlines():
                    replacement.write(self._notes.path, noted)
            self._refresh()  # anything appended from here on stops the replacement
            lines = [self._log.text(row) for row in range(len(self._log))]
            for workload, trial, run_secs in changes:
                row = self._find(workload, trial)
                if row is not None:
                    retimed = replace(self._trial(row), run_secs=tuple(run_secs))
                    lines[row] = _encode(self._numbers[workload], retimed)
            replacement.write(self._paths[1], lines)

    def _find(self, workload: int, trial: Trial) -> int | None:
        """Return the row of a trial. Among repeats of its trace, prefer the one with its times."""
        name, rows = notes.trial_id(trial.trace, trial.target), self._rows(workload)
        if trial.line - 1 in rows:  # usually still right, which spares parsing the others
            stored = self._trial(trial.line - 1)
            if replace(stored, notes=trial.notes, file=trial.file) == trial:
                return trial.line - 1
        first = None
        for row in reversed(rows):  # a trial with no line yet is among the newest
            if record_parts(self._log.text(row)).trial_id == name:
                if self._trial(row).run_secs == tuple(trial.run_secs):
                    return row
                first = row
        return first

    def _rows(self, workload: int) -> list[int]:
        if self._rows_counted != len(self._log):
            modules = column(self._log, "module")
            for row in range(self._rows_counted, len(modules)):
                self._rows_by_workload[modules[row]].append(row)
            self._rows_counted = len(modules)
        return self._rows_by_workload[workload]

    def _trial(self, row: int) -> Trial:
        return replace(trial_of(self._log, row), file=str(self._paths[1]))

    def _noted_trial(self, row: int) -> Trial:
        trial, workload = self._trial(row), self._log.row(row).module
        assert workload is not None
        name = notes.trial_id(trial.trace, trial.target)
        found = (note.notes() for note in self._notes_of(workload) if note.trial == name)
        # Of a trace that was tried twice, the note of the success is the one that fits.
        fitting = min(filter(None, found), key=lambda n: n.reason is not None, default=None)
        return replace(trial, notes=fitting)

    def _notes_of(self, workload: int) -> list[notes.Note]:
        while (added := self._notes.read()) is None:
            self._notes = Follower(self._notes.path)
            self._notes_by_identity.clear()
            self._winners_by_identity.clear()
        for identity, name in notes.winners(added):
            self._winners_by_identity[identity].append(name)
        for note in notes.parse(added):
            self._notes_by_identity[note.workload].append(note)
        return self._notes_by_identity[self._log.module(workload).identity]

    def _number_in_file(self, workload: int) -> int:
        """Return the workload's line from 0, adding it if it is not there, or no longer."""
        if workload not in self._numbers:
            workloads, records = self._paths
            files.append((records, b""), (workloads, self._log.module_line(workload) + b"\n"))
            self._refresh()
        return self._numbers[workload]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the lock, with the files read to their ends and fit for stock TVM."""
        self.check_writable()
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self.folder):
            self._refresh()
            is_plain = self._workloads.is_plain and self._records.is_plain
            if self._is_damaged or not is_plain or self._records.path != self._paths[1]:
                repair_database(*self._paths)
                self._reset()
                self._refresh()
            yield

    def _refresh(self) -> None:
        """Read what was appended, without the lock: start again if a file was replaced."""
        while True:
            # Records first, because a workload is always written before its records.
            records, workloads = self._records.read(), self._workloads.read()
            in_step = self._records.path == files.current_records(*self._paths)
            in_step = in_step and not self._records.is_replaced()
            if records is not None and workloads is not None and in_step:
                break
            self._reset()
        if workloads:
            self._take(self._workloads, workloads)
            self._index_workloads()
        if records:
            self._take(self._records, records)

    def _take(self, follower: Follower, content: bytes) -> None:
        counts = self._log.read(
            str(follower.path), content=content, lines_before=follower.lines, in_database=True
        )
        follower.lines += counts.lines
        self._is_damaged |= bool(counts.fillers or counts.bad_lines)

    def _index_workloads(self) -> None:
        for number, workload in enumerate(self._log.numbering()):
            if workload is not None and workload not in self._numbers:
                module = self._log.module(workload)
                self._numbers[workload] = number
                self._by_key.setdefault(module.key, []).append(workload)
                self._versions.add(module.tvm_version)
