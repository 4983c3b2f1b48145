"""The notes file of a database: what MetaSchedule's two files have no field for.

A note names its record by content, so it survives renumbering, re-timing and other tools' appends.
"""

import hashlib
import json
import re
import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tunebook import _core
from tunebook._records.loading import column
from tunebook._records.sources import Source

VERSION = 1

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
    #: default, guess, borrowed, translated, sibling, replay, or the tuner's name.
    origin: str | None = None
    #: The record, as FILE:LINE, or the sibling kernel that the schedule came from.
    source: str | None = None
    sketch: str | None = None
    point: dict[str, Any] | None = None
    #: A hash of the scheduled module, which two points with one program share.
    program: str | None = None
    threads: int | None = None
    #: The key of the remote devices that timed it.
    key: str | None = None
    vector_math: bool | None = None
    #: The task scheduler's round.
    round: int | None = None
    #: The seconds that each part of the trial took.
    search_s: float | None = None
    build_s: float | None = None
    check_s: float | None = None
    timing_s: float | None = None
    #: Its mean time with the machine's drift taken out, or else why it failed.
    steady_s: float | None = None
    reason: str | None = None
    #: From the tuner ``round``: its place in the rank model's order, and its group.
    rank: int | None = None
    group: str | None = None
    #: From a replay: names the record that was measured again, and says if it was translated.
    replayed: str | None = None
    translated: bool | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read stored notes. Anyone can edit the file, so a value of the wrong kind is dropped."""
        fields = {
            key: value
            for key, value in stored.items()
            if (kind := type(value)) in _TYPES.get(key, ())
            and (kind not in _NUMBERS or 0 <= value < 1e30)
        }
        return cls(source=fields.pop("from", None), **fields)

    def updated(self, other: "TrialNotes") -> Self:
        """Return these notes, with each field that ``other`` has taken from there."""
        values = {name: getattr(other, name) for name in TrialNotes.__annotations__}
        return replace(self, **{name: value for name, value in values.items() if value is not None})

    def to_json(self) -> dict[str, Any]:
        values = {key: getattr(self, "source" if key == "from" else key) for key in _TYPES}
        return {key: value for key, value in values.items() if value is not None}


def _json_types(annotation: Any) -> tuple[type, ...]:
    kind = typing.get_args(annotation)[0]
    return _NUMBERS if kind is float else (typing.get_origin(kind) or kind,)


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
    """Return the lines that a later release wrote, which a rewrite must pass on unread."""
    unknown = (line for line in content.splitlines() if not _START.match(line))
    return [line for line in unknown if _parse_line(line).get("version", VERSION) != VERSION]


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
