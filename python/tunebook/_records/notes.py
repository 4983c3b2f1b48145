"""The notes file of a database: what MetaSchedule's two files have no field for.

A note names its record by content, so it survives renumbering, re-timing and other tools' appends.
A line of version 1 is about one trial. Those of version 2 say what a run's finals found: each
kernel's winner, and the whole model's times. Readers of version 1 pass them on unread.
"""

import hashlib
import json
import re
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from tunebook import _core
from tunebook._records.loading import column
from tunebook._records.sources import Source

VERSION, FINALS_VERSION = 1, 2

#: How a kernel was timed: alone with all its data in the caches, alone with its weights as far out
#: of them as its model leaves them, or inside that model. Times of two kinds do not compare.
WARM, COLD, IN_MODEL = "warm", "cold", "model"

# Lines that start as ours do are indexed without being parsed.
_START = re.compile(rb'\{"version":1,"workload":"(\w{32})","trial":"(\w{32})","recorded":(t|f)')


# Not frozen, since that would triple the time to make one, and a database has tens of thousands.
@dataclass(slots=True)
class TrialNotes:
    """What we note about one trial. A field is None where it is unknown or does not apply."""

    date: str | None = None
    #: The kernel's name in its model, its calls in one run, and its operations in one call.
    kernel: str | None = None
    weight: float | None = None
    flops: float | None = None
    #: The run's tuner and seed, and the names of the user's templates if it searched those.
    tuner: str | None = None
    seed: int | None = None
    space: str | None = None
    #: default, guess, borrowed, translated, sibling, replay, or the tuner's name.
    origin: str | None = None
    #: The record, as FILE:LINE, or the sibling kernel that the schedule came from.
    source: str | None = None
    sketch: str | None = None
    point: dict[str, Any] | None = None
    #: The values that a template took, if it skipped a knob or could not offer the point's value.
    knobs: dict[str, Any] | None = None
    #: A hash of the scheduled module, which two points with one program share.
    program: str | None = None
    threads: int | None = None
    #: The key of the remote devices that timed it.
    key: str | None = None
    vector_math: bool | None = None
    #: The task scheduler's round.
    round: int | None = None
    #: The seconds from the start of its run to its end.
    elapsed_s: float | None = None
    #: The seconds that each part of the trial took.
    search_s: float | None = None
    build_s: float | None = None
    check_s: float | None = None
    timing_s: float | None = None
    #: Its mean time with the machine's drift taken out, or else why it failed.
    steady_s: float | None = None
    reason: str | None = None
    #: How the trial, and so ``steady_s``, was timed: WARM or COLD. Without it, WARM.
    timing: str | None = None
    #: How its record's times were taken, if they have since been replaced by another kind.
    retimed: str | None = None
    #: What those were multiplied by, so that whoever takes the lowest gets the finals' winner.
    scaled_by: float | None = None
    #: From the tuner ``round``: its place in the rank model's order, and its group.
    rank: int | None = None
    group: str | None = None
    #: From a replay: names the record that was measured again, and says if it was translated.
    replayed: str | None = None
    translated: bool | None = None

    @property
    def knob_values(self) -> dict[str, Any] | None:
        return self.point if self.knobs is None else self.knobs

    @property
    def trial_timing(self) -> str:
        return self.timing or WARM

    @property
    def record_timing(self) -> str:
        return self.retimed or self.trial_timing

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = _sound(stored, _TYPES)
        return cls(source=fields.pop("from", None), **fields)

    def updated(self, other: "TrialNotes") -> Self:
        """Return these notes, with each field that ``other`` has taken from there."""
        values = {name: getattr(other, name) for name in TrialNotes.__annotations__}
        return replace(self, **{name: value for name, value in values.items() if value is not None})

    def to_json(self) -> dict[str, Any]:
        values = {key: getattr(self, "source" if key == "from" else key) for key in _TYPES}
        return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class KernelInModel:
    """One kernel's part in a run of its model. Each time is that of one call."""

    name: str
    calls: int
    #: With the schedule that ``compile`` picks, and with the default.
    tuned_s: float
    default_s: float
    #: The least that this machine's arithmetic and memory allow, if that is known.
    limit_s: float | None = None
    #: Its workload key, or None for a kernel that is not in the database.
    workload: str | None = None


@dataclass(frozen=True)
class ModelTimes:
    """One run of a whole model with its winners and with its defaults, timed in alternation."""

    name: str
    tuned_s: float
    default_s: float
    #: The median, over ``runs`` pairs of runs, of the default's time over the tuned one's.
    speedup: float
    runs: int
    #: Every kernel that ran, the largest share first.
    kernels: tuple[KernelInModel, ...] = ()
    threads: int | None = None
    date: str | None = None


def _json_types(annotation: Any) -> tuple[type, ...]:
    kind = (typing.get_args(annotation) or [annotation])[0]
    return _NUMBERS if kind is float else (typing.get_origin(kind) or kind,)


def _sound(stored: dict[str, Any], types: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    """Anyone can edit the file, so a value of the wrong kind is dropped."""
    return {
        key: value
        for key, value in stored.items()
        if (kind := type(value)) in types.get(key, ())
        and (kind not in _NUMBERS or 0 <= value < 1e30)
    }


_NUMBERS = (float, int)
# The types that each stored key may have. Python reserves the word "from", hence ``source``.
_TYPES = {
    "from" if name == "source" else name: _json_types(annotation)
    for name, annotation in TrialNotes.__annotations__.items()
}


class Note(NamedTuple):
    """One line of the notes file, not yet parsed."""

    workload: str  # the identity of the module
    trial: str
    recorded: bool  # whether the trial has a line in the record file
    line: bytes

    def fields(self) -> dict[str, Any] | None:
        """Return the whole line's fields, or None if it is damaged."""
        try:
            fields: dict[str, Any] = json.loads(self.line)
        except (ValueError, RecursionError):
            return None
        return fields if isinstance(fields.get("notes"), dict) else None

    def notes(self) -> TrialNotes | None:
        """Return what the line says of its trial, or None if it is damaged."""
        fields = self.fields()
        return TrialNotes.from_json(fields["notes"]) if fields else None

    def failure(self) -> str | None:
        """Return the kind of failure: the part of the reason before its detail."""
        notes = self.notes()
        return notes.reason.partition(":")[0] if notes and notes.reason else None


def trace_text(trace: object) -> bytes:
    """Return a trace as it stands in a record file."""
    return json.dumps(trace, separators=(",", ":"), ensure_ascii=False).encode()


def trace_digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def trial_id(trace: object, target: object) -> str:
    content = json.dumps([trace, target], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def record_id(record: bytes) -> str:
    trace, _, target, _ = json.loads(record)[1]
    return trial_id(trace, target)


def encode(workload: str, trial: str, recorded: bool, **fields: object) -> bytes:
    start = {"version": VERSION, "workload": workload, "trial": trial, "recorded": recorded}
    return json.dumps(start | fields, separators=(",", ":")).encode()


def parse(content: bytes) -> Iterator[Note]:
    """Yield the notes of this version. Damaged lines and other versions are passed over."""
    for line in content.removeprefix(b"\xef\xbb\xbf").splitlines():
        if start := _START.match(line):
            yield Note(start[1].decode(), start[2].decode(), start[3] == b"t", line)
        elif (fields := _parse_line(line)).get("version") == VERSION:
            workload, trial = str(fields.get("workload")), str(fields.get("trial"))
            yield Note(workload, trial, bool(fields.get("recorded")), line)


def later_versions(content: bytes) -> list[bytes]:
    """Return the lines that are not about one trial, which a rewrite must pass on unread."""
    unknown = (line for line in content.splitlines() if not _START.match(line))
    return [line for line in unknown if _parse_line(line).get("version", VERSION) != VERSION]


def with_timings(content: bytes, changes: Mapping[tuple[str, str], TrialNotes]) -> list[bytes]:
    """Return a file's lines, with the named trials saying how their records are timed now."""

    def changed(line: bytes) -> bytes:
        note = next(parse(line), None)
        new = note and note.recorded and changes.get((note.workload, note.trial))
        if not (note and new and (fields := note.fields())) or "reason" in fields["notes"]:
            return line
        noted = fields["notes"] | {"retimed": new.retimed, "scaled_by": new.scaled_by}
        fields["notes"] = {key: value for key, value in noted.items() if value is not None}
        return json.dumps(fields, separators=(",", ":")).encode()

    return list(map(changed, content.splitlines()))


def encode_finals(**fields: object) -> bytes:
    return json.dumps({"version": FINALS_VERSION, **fields}, separators=(",", ":")).encode()


def encode_model(times: ModelTimes) -> bytes:
    return encode_finals(model=asdict(times))


def _finals(content: bytes) -> Iterator[dict[str, Any]]:
    found = map(_parse_line, later_versions(content))
    return (fields for fields in found if fields["version"] == FINALS_VERSION)


def winners(content: bytes) -> Iterator[tuple[str, str]]:
    """Yield the workload's identity and the trial's name for each winner, the oldest first."""
    for fields in _finals(content):
        if "winner" in fields:
            yield str(fields.get("workload")), str(fields["winner"])


def read_model_times(sources: Iterable[Source]) -> list[ModelTimes]:
    """Return the latest times of each model, for each number of threads that it was tuned on."""
    stored = (fields.get("model") for content in contents(sources) for fields in _finals(content))
    found = sorted(filter(None, map(_model_times, stored)), key=lambda times: times.date or "")
    return list({(times.name, times.threads): times for times in found}.values())


def _model_times(stored: Any) -> ModelTimes | None:
    """Return None unless it is whole."""

    def sound(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
        return _sound(fields, {name: _json_types(a) for name, a in kind.__annotations__.items()})

    try:
        kernels = tuple(KernelInModel(**sound(KernelInModel, one)) for one in stored["kernels"])
        return ModelTimes(**sound(ModelTimes, stored), kernels=kernels)
    except (TypeError, KeyError, AttributeError):
        return None


def _parse_line(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def contents(sources: Iterable[Source]) -> list[bytes]:
    """Return the content of each notes file among ``sources``."""
    paths = dict.fromkeys(source.notes for source in sources)
    return [path.read_bytes() for path in paths if path]


def read(sources: Iterable[Source]) -> Iterator[Note]:
    return (note for content in contents(sources) for note in parse(content))


def by_row(
    log: _core.Log, recorded: Mapping[str, list[tuple[str, TrialNotes]]]
) -> dict[int, TrialNotes]:
    """Match rows with notes, which are listed for each workload with the names of their trials."""
    found: dict[int, TrialNotes] = {}
    rows_of: dict[int, list[int]] = defaultdict(list)
    for row, module in enumerate(column(log, "module") if recorded else ()):
        rows_of[module].append(row)
    for module, rows in rows_of.items():
        if module < 0 or not (own := recorded.get(log.module(module).identity)):
            continue
        # Hashing every record is slow, and needless if notes and records are still in step.
        samples = range(0, len(rows), 1 + len(rows) // 16)
        if len(own) == len(rows) and all(
            record_id(log.text(rows[at])) == own[at][0] for at in (*samples, -1)
        ):
            found.update(zip(rows, (noted for _, noted in own), strict=True))
            continue
        by_trial = dict(own)
        for row in rows:
            if noted := by_trial.get(record_id(log.text(row))):
                found[row] = noted
    return found


def failures(log: _core.Log, notes: Iterable[Note]) -> dict[int, str]:
    """Return the kind of failure for each failed row that a note explains."""
    kinds = {(n.workload, n.trial): n.failure() for n in notes if b'"reason"' in n.line}
    if not kinds:
        return {}
    found = {}
    pairs = zip(column(log, "status"), column(log, "module"), strict=True)
    for row, (status, module) in enumerate(pairs):
        if status and module >= 0:
            kind = kinds.get((log.module(module).identity, record_id(log.text(row))))
            if kind:
                found[row] = kind
    return found
