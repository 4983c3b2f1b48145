from collections.abc import Callable, Sequence
from typing import Any, Literal, final

from tunebook._rows import Damage, FailedRecord, Hit, LineCounts, Module, Row, Tally, Workload

__all__ = [
    "FORMATS",
    "STATUSES",
    "Executable",
    "Log",
    "Reader",
    "Target",
    "Walk",
    "Writer",
    "__version__",
    "allow_own_cores",
    "check_line",
    "checksum",
    "compression_suffix",
    "decode_workload_key",
    "describe_workload",
    "distance_factor",
    "flop_rate",
    "install_runtime",
    "line_limit",
    "missing_features",
    "plain_text",
    "read_rate",
    "salvage",
]

__version__: str
FORMATS: list[str]
STATUSES: list[str]

@final
class Walk:
    def __new__(cls, knobs: Sequence[int | Sequence[Sequence[int]]]) -> Walk: ...
    def visit(self, point: Sequence[int]) -> bool: ...
    def visited_count(self) -> int: ...
    def neighbours(self, centre: Sequence[int], limit: int, first_knob: int) -> list[list[int]]: ...

@final
class Target:
    """A target in any spelling: an option string, or the text of a JSON object."""

    def __new__(cls, text: str) -> Target: ...
    @property
    def text(self) -> str:
        """The spelling that all spellings of this target share."""
    @property
    def kind(self) -> str: ...
    @property
    def model(self) -> str: ...
    @property
    def keys(self) -> list[str]:
        """The keys that TVM 0.19 dispatches on."""
    def rank(self, wanted: Target) -> int | None:
        """0 for the same device, 1 for another, None for another kind or architecture."""

@final
class Log:
    """A table of records. Rows, files, workloads, targets and modules are numbered from 0.

    A module is a distinct MetaSchedule workload line. With ``top``, only that many of the best
    records of each workload and target become rows, at ``settle``. With ``hold``, the text of
    every row stays in memory; otherwise that of very large files is read again when asked for.
    With ``excerpt_from``, paths start from that folder, and each first record becomes a row too.
    With ``drain``, no row is kept: it is handed those of each block of lines as they are read.
    """

    def __new__(
        cls,
        *,
        top: int | None = None,
        hold: bool = False,
        strict: bool = False,
        excerpt_from: str | None = None,
        drain: Callable[[list[Row], list[FailedRecord]], object] | None = None,
    ) -> Log: ...
    def read(
        self,
        path: str,
        *,
        content: bytes | None = None,
        lines_before: int = 0,
        in_database: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> LineCounts:
        """Add a file, or ``content`` under its name."""
    def vet(
        self, line: bytes, in_database: bool
    ) -> tuple[
        Literal["filler", "record", "workload", "damaged", "damaged workload", "unusable"], str
    ]:
        """What ``read`` would take a line for, and why if it is of no use.

        No record is kept, but a workload takes the next number. An unusable line is a whole
        record whose workload or target cannot be told.
        """
    def skip_number(self) -> None:
        """Give the next number to a workload that is lost."""
    def note_hole(self, line: bytes) -> None:
        """If this damaged line of a workload file has a hole, trust no later number."""
    def restart_numbering(self) -> None:
        """Make the next workload line number 0."""
    def settle(self) -> None: ...
    def clear(self) -> None:
        """Forget the records. Workloads, targets and modules keep their numbers."""
    def add_module(self, line: bytes) -> int: ...
    def __len__(self) -> int: ...
    def files(self) -> list[str]: ...
    def workloads(self) -> list[Workload]: ...
    def has_format(self, format: str) -> bool: ...
    def targets(self) -> list[Target]: ...
    def numbering(self) -> list[int | None]:
        """The module on each line of the last workload file; None for a damaged one."""
    def module_count(self) -> int: ...
    def module(self, module: int) -> Module: ...
    def module_line(self, module: int) -> bytes: ...
    def bad_lines(self) -> Damage: ...
    def damaged_lines(self, path: str) -> list[int]:
        """The number of every damaged line of a file, named as it was to ``read``."""
    def statuses(self) -> list[int]:
        """How many records ended in each of STATUSES."""
    def tallies(self) -> list[Tally]: ...
    def column(self, name: str) -> tuple[str, bytes]:
        """The ``struct`` code and the bytes of a column.

        The names: file, line, workload, target, module (-1 for none), format, status, error_no,
        mean_s (NumPy's mean of the stored times, even of a failure's) and timestamp.
        """
    def row(self, row: int) -> Row: ...
    def text(self, row: int) -> bytes:
        """The original line, without its ending."""
    def best(
        self,
        workload: str | None,
        target: Target | None,
        format: str | None,
        widen: tuple[bool, bool],
        top: int,
    ) -> list[Hit]:
        """``widen`` is (compatible, any kind)."""
    def exact(self, key: str) -> list[int]:
        """The workloads that are this key."""
    def compatible(self, key: str) -> list[tuple[int, float]]:
        """Each workload with a finite factor, and the factor, in no set order."""
    def ranked(self, modules: Sequence[int], target: Target | None) -> bytes:
        """The rows that can be compiled for the target, best first, as 32-bit numbers."""
    def distinct_rows(self) -> list[int]: ...
    def write(
        self,
        path: str,
        suffix: str,
        lines: Sequence[bytes],
        rows: Sequence[int],
        numbers: dict[int, int],
    ) -> None:
        """Write lines, then rows with their modules renumbered, compressed as ``suffix`` says."""
    def arrow_stream(self, failures: dict[int, str]) -> object: ...

@final
class Reader:
    """A file's text, unpacked and in UTF-8."""

    def __new__(cls, path: str) -> Reader: ...
    def read(self, size: int) -> bytes: ...
    @property
    def is_utf16(self) -> bool: ...
    @property
    def is_cut_short(self) -> bool:
        """Whether the text ended because the compressed data broke off."""

@final
class Writer:
    """A new file, compressed as ``suffix`` says. It is whole only after ``finish``."""

    def __new__(cls, path: str, suffix: str) -> Writer: ...
    def write(self, content: bytes) -> None: ...
    def finish(self) -> None: ...

def decode_workload_key(key: str) -> tuple[str, str | None]:
    """The name and the flattened arguments, each as JSON."""

def distance_factor(wanted: str, tuned: str) -> float:
    """TVM's factor between two keys, but infinite where that raises or goes negative."""

def describe_workload(line: bytes) -> Module: ...
def check_line(line: bytes) -> str | None:
    """Why a line is damaged, if it is."""

def line_limit(start: bytes) -> int:
    """The most bytes that a line which starts so may have."""

def salvage(line: bytes) -> list[bytes]:
    """The whole records inside a damaged line."""

def plain_text(content: bytes) -> tuple[bytes, bool]:
    """A file's content unpacked and in UTF-8, and whether that is all of it."""

def compression_suffix(start: bytes) -> str: ...

# For each output: its shape, its DLPack type, and an object whose buffer is its memory.
_Outputs = list[tuple[tuple[int, ...], int, Any]]

@final
class Executable:
    @staticmethod
    def open(path: str) -> Executable: ...
    @staticmethod
    def of_module(address: int) -> Executable: ...
    def configure(self, threads: int, device: int, sizes_vary: bool) -> None: ...
    def constant(self, name: str) -> _Outputs | None: ...
    def call(
        self,
        arrays: Sequence[Any],
        dtypes: Sequence[int],
        destinations: Sequence[tuple[int, int]] = ...,
    ) -> _Outputs: ...
    def held_bytes(self) -> int:
        """The memory that finished calls have taken and not freed, living outputs included."""
    def trace(
        self, arrays: Sequence[Any], dtypes: Sequence[int]
    ) -> list[tuple[str, float, list[int]]]: ...

def flop_rate(threads: int) -> float:
    """On this many threads of our pool, or with 0 on TVM's."""

def read_rate(threads: int, working_set: int) -> float: ...
def install_runtime() -> None: ...
def allow_own_cores() -> None:
    """Let the pool run on the cores that this thread may use now."""

def checksum(file: int, start: int, end: int, copy: int | None, threads: int) -> int:
    """Hash these bytes of an open file, and write them at the same offsets of ``copy``."""

def missing_features() -> list[str]: ...
