"""Makes a damaged log readable by TVM again, and keeps whatever it takes out."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from tunebook import _core
from tunebook._errors import NotALogError, TunebookError
from tunebook._records import files
from tunebook._records.sources import BadLine, PathLike, Source, column, find_sources, load


@dataclass(frozen=True)
class Repair:
    """What was done to one log or database."""

    file: str
    changed: bool
    records: int
    recovered: int  # whole records found inside damaged lines
    removed: list[BadLine]  # these lines are now in the file's ``.rejected`` file


@dataclass
class _Cleaned:
    """The lines of one file, sorted into those to keep and those to reject."""

    path: Path
    original: bytes = b""
    lines: list[bytes] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)  # the line that each of ``lines`` was on
    rejected: list[tuple[BadLine, bytes]] = field(default_factory=list)
    recovered: int = 0
    is_complete: bool = True

    def keep(self, number: int, line: bytes) -> None:
        self.lines.append(line)
        self.origins.append(number)

    def reject(self, number: int, line: bytes, reason: str) -> None:
        self.rejected.append((BadLine(str(self.path), number, reason), line))

    def is_unchanged(self, lines: list[bytes]) -> bool:
        is_packed = _core.compression_suffix(self.original[:6])
        text = _core.plain_text(self.original)[0] if is_packed else self.original
        return self.is_complete and text == b"\n".join([*lines, b""])


def _clean(path: Path, *, keep_comments: bool, keep_places: bool = False) -> _Cleaned:
    """With ``keep_places``, a line beyond saving leaves a stand-in, so no number shifts."""
    cleaned = _Cleaned(path, path.read_bytes() if path.exists() else b"")
    text, cleaned.is_complete = _core.plain_text(cleaned.original)
    for number, raw in enumerate(text.split(b"\n"), 1):
        line = raw.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r")
        if reason := _core.check_line(line):
            whole = _core.salvage(line)
            cleaned.recovered += len(whole)
            for part in whole or ([b'["'] if keep_places else []):
                cleaned.keep(number, part)
            if b"".join(whole) != line:
                cleaned.reject(number, line, reason)
        elif line.lstrip().startswith(b"#") and not keep_comments:
            cleaned.reject(number, line, "a comment, which MetaSchedule cannot read")
        elif line.strip():
            cleaned.keep(number, line)
    return cleaned


def _read(log: _core.Log, cleaned: _Cleaned, in_database: bool) -> set[int]:
    """Read the kept lines, reject the records that make no sense, and return their positions."""
    listed_before = len(log.bad_lines()[1])
    log.read(str(cleaned.path), content=b"\n".join(cleaned.lines), in_database=in_database)
    reasons = {line: reason for _, line, reason in log.bad_lines()[1][listed_before:]}
    accepted, refused = set(column(log, "line")), set()
    for position, line in enumerate(cleaned.lines):
        if position + 1 not in accepted and not line.lstrip().startswith((b"#", b'["')):
            reason = reasons.get(position + 1, "its workload or target cannot be read")
            cleaned.reject(cleaned.origins[position], line, reason)
            refused.add(position)
    return refused


def _set_aside(replacement: files.Replacement, cleaned: _Cleaned) -> None:
    if not cleaned.is_complete:
        # What follows the break cannot be unpacked here, but a recovery tool may manage.
        whole = cleaned.path.with_name(f"{cleaned.path.name}.original{files.REJECTED_SUFFIX}")
        replacement.draft(whole).write_bytes(cleaned.original)
    if cleaned.rejected:
        path = cleaned.path.with_name(cleaned.path.name + files.REJECTED_SUFFIX)
        earlier = path.read_bytes().splitlines() if path.exists() else []
        replacement.write(path, earlier + [line for _, line in cleaned.rejected])


def keep_damaged_lines(
    replacement: files.Replacement, source: Source, refused: Collection[int] = ()
) -> None:
    """Save the damaged lines of a log that is about to be rewritten without them.

    ``refused`` has the numbers of further lines, which read as records but were of no use.
    """
    log = load([source]).log
    if not log.bad_lines()[0] and not refused:
        return
    for path in filter(None, (source.workloads, source.path)):
        accepted = set(column(log, "line") if path == source.path else ()) - set(refused)
        cleaned = _Cleaned(path, path.read_bytes())
        text, cleaned.is_complete = _core.plain_text(cleaned.original)
        for number, line in enumerate(text.removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1):
            is_no_record = not line.strip() or line.lstrip().startswith((b"#", b'["'))
            if number not in accepted and (not is_no_record or _core.check_line(line)):
                cleaned.reject(number, line, "damaged")
        _set_aside(replacement, cleaned)


def _report(parts: list[_Cleaned], log: _core.Log, changed: bool) -> Repair:
    removed = sorted(bad for part in parts for bad, _ in part.rejected)
    recovered = sum(part.recovered for part in parts)
    return Repair(str(parts[-1].path), changed, len(log), recovered, removed)


def _repair_log(path: Path, dry_run: bool) -> Repair:
    with files.Replacement([path]) as replacement:
        cleaned, log = _clean(path, keep_comments=True), _core.Log()
        has_records = any(not line.lstrip().startswith(b"#") for line in cleaned.lines)
        if not has_records:
            load([Source(path)])  # raises, with what the file looks like, unless it is empty
        if any(line.startswith(b'["') for _, line in cleaned.rejected):
            raise TunebookError(
                f"{path} has a damaged workload, and removing it would misnumber records. "
                "Put the record file beside it, or use `tunebook merge`."
            )
        refused = _read(log, cleaned, in_database=False)
        lines = [line for position, line in enumerate(cleaned.lines) if position not in refused]
        changed = not cleaned.is_unchanged(lines)
        if changed and not dry_run:
            _set_aside(replacement, cleaned)
            replacement.write(path, lines)
    return _report([cleaned], log, changed)


def repair_database(workload_path: Path, record_path: Path, dry_run: bool = False) -> Repair:
    """Leave only what stock TVM can open, with no workload twice. Needs the lock."""
    if not dry_run:
        files.finish_replacing(workload_path, record_path)
    with files.Replacement(pair=(workload_path, record_path)) as replacement:
        workloads = _clean(workload_path, keep_comments=False, keep_places=True)
        records = _clean(files.current_records(workload_path, record_path), keep_comments=False)
        log = _core.Log(hold=True)
        _read(log, workloads, in_database=True)
        _read(log, records, in_database=True)
        modules = list(range(log.module_count()))
        lines = [log.module_line(module) for module in modules]
        changed = not (
            log.numbering() == modules
            and workloads.is_unchanged(lines)
            and records.is_unchanged([log.text(row) for row in range(len(log))])
        )
        if changed and not dry_run:
            _set_aside(replacement, workloads)
            _set_aside(replacement, records)
            replacement.write(workload_path, lines)
            numbers = {module: module for module in modules}
            replacement.write(record_path, log=log, rows=range(len(log)), numbers=numbers)
    return _report([workloads, records], log, changed)


def repair(*paths: PathLike, dry_run: bool = False) -> list[Repair]:
    """Rewrite damaged logs in place, so that TVM's own readers open them.

    Records that were joined on one line are parted, and the order of records is kept. Every line
    that is removed goes to a file beside the log, named like it with ``.rejected`` added.
    A log that needs nothing is not touched.
    """
    done = []
    for source in find_sources(paths):
        if str(source.path) == "-" or not source.path.is_file():
            raise TunebookError(f"Only files can be repaired in place, and {source.path} is none.")
        try:
            if source.workloads:
                with contextlib.nullcontext() if dry_run else files.locked(source.path.parent):
                    done.append(repair_database(source.workloads, source.path, dry_run))
            else:
                if not source.was_named:
                    load([Source(source.path)], top=0)  # spares reading all of a large stranger
                done.append(_repair_log(source.path, dry_run))
        except NotALogError:
            if source.was_named:
                raise
    return done
