"""The notes file of a database: what MetaSchedule's two files have no field for.

A note names its record by content, so it survives renumbering, re-timing and other tools' appends.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tunebook import _core
from tunebook._records.sources import Source, column

VERSION = 1

# Lines that start as ours do are indexed without being parsed.
_START = re.compile(rb'\{"version":1,"workload":"(\w{32})","trial":"(\w{32})","recorded":(t|f)')


class Note(NamedTuple):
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

    def failure(self) -> str | None:
        """Return the kind of failure: the part of the reason before its detail."""
        fields = self.fields()
        reason = fields["notes"].get("reason") if fields else None
        return reason.partition(":")[0] if isinstance(reason, str) else None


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
            kind = kinds.get((log.module(module)[1], record_id(log.text(row))))
            if kind:
                found[row] = kind
    return found
