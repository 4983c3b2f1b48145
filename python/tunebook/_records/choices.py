"""The choices file of a database: how its models' graphs are prepared, one site or plan a line."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tunebook._records import files, plans
from tunebook._records.plans import StoredPlan
from tunebook._records.sources import PathLike, source_of

VERSION = 1


@dataclass(frozen=True)
class StoredChoice:
    """The option that one site takes on one target, whose threads are part of it."""

    target: dict[str, Any]
    kind: str
    form: str
    sizes: list[int]
    chosen: str
    #: What the rule would have taken.
    default: str
    #: For each option that was timed: its seconds with the machine's drift taken out, and what the
    #: rule took it to cost. Both are empty if the line only says what the kernels were tuned for.
    seconds: dict[str, float] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)

    def line(self) -> bytes:
        return json.dumps({"version": VERSION} | asdict(self), separators=(",", ":")).encode()


_BY_VERSION: dict[int, Any] = {VERSION: StoredChoice, plans.VERSION: StoredPlan}


def parse(content: bytes) -> Iterator[StoredChoice | StoredPlan]:
    """Yield the choices and the plans. Damaged lines and other versions are passed over."""
    for line in _lines(content):
        try:
            fields = json.loads(line)
            kind = _BY_VERSION[fields["version"]]
            choice = kind(**{name: fields[name] for name in kind.__annotations__})
        except (ValueError, RecursionError, LookupError, TypeError):
            continue
        if choice.is_sound() if kind is StoredPlan else _is_sound(choice):
            yield choice


def read(path: Path) -> list[StoredChoice | StoredPlan]:
    """Return a file's choices. A lost one changes a model's kernels, so the user is told."""
    content = path.read_bytes()
    found = list(parse(content))
    if count := len(_lines(content)) - len(found):
        warnings.warn(
            f"Skipped {count} line(s) of {path}, which are damaged or from a later release. "
            "Those choices about the graph take their defaults until you tune again.",
            stacklevel=2,
        )
    return found


def _is_sound(choice: StoredChoice) -> bool:
    texts = choice.kind, choice.form, choice.chosen, choice.default
    tables = choice.target, choice.seconds, choice.costs
    return (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(table, dict) for table in tables)
        and isinstance(choice.sizes, list)
        and all(type(size) is int for size in choice.sizes)
        and choice.seconds.keys() == choice.costs.keys()
        and all(
            type(number) in (int, float) and 1e-30 < number < 1e30
            for number in (*choice.sizes, *choice.seconds.values(), *choice.costs.values())
        )
    )


def _lines(content: bytes) -> list[bytes]:
    return [line for line in content.removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip()]


def files_at(paths: Iterable[PathLike]) -> list[Path]:
    """Return the choices files of the databases that these paths name or hold."""
    found: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            found += sorted(path.rglob(files.CHOICES_FILE), key=lambda p: (len(p.parts), p))
        elif path.is_file() and source_of(path).workloads:
            found.append(path.with_name(files.CHOICES_FILE))
    return [path for path in dict.fromkeys(found) if path.is_file()]


def merged(paths: Iterable[Path]) -> list[bytes]:
    """Return the distinct lines of these files in order, whether this release can read them."""
    return list(dict.fromkeys(line for path in paths for line in _lines(path.read_bytes())))


def add(folder: Path, lines: Sequence[bytes]) -> None:
    """Add to a database the lines that it lacks."""
    if not lines:
        return
    path = folder / files.CHOICES_FILE
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder), files.Replacement([path]) as replacement:
        held = merged([path] if path.exists() else [])
        if not set(lines) <= set(held):
            replacement.write(path, list(dict.fromkeys([*held, *lines])))
