"""The named tuples in which the Rust core gives its results.

`rust/bindings/src/rows.rs` fills them by position, so the two files change together.
"""

from typing import NamedTuple


class Row(NamedTuple):
    """One record of a table."""

    file: str
    line: int
    format: str
    workload: str  # its key
    target: str
    mean_s: float  # NumPy's mean of the stored times, even of a failure's
    status: int  # an index into STATUSES; 0 is a success
    timestamp: float  # NaN if the record has none
    module: int | None  # None unless it is a MetaSchedule record with a workload file


class FailedRecord(NamedTuple):
    """What it takes to find the note of a failed MetaSchedule record."""

    position: int  # among the rows that came with it
    identity: str  # of its module
    text: bytes


class Workload(NamedTuple):
    format: str
    key: str


class Module(NamedTuple):
    """A line of a MetaSchedule workload file."""

    key: str
    identity: str  # differs between modules that share a key but are not the same
    tvm_version: str


class Tally(NamedTuple):
    """The counts of one workload, or of one of its modules, on one target."""

    workload: int
    target: int
    records: int
    failed: int
    best_s: float | None


class Hit(NamedTuple):
    """A row that answers a query."""

    row: int
    factor: float  # how many times larger the wanted workload is
    distance: int  # 0 for the wanted device, 1 for another, 2 for another kind of target


class LineCounts(NamedTuple):
    lines: int
    fillers: int  # blank lines and comments
    bad_lines: int


class BadLine(NamedTuple):
    """A damaged line that was skipped."""

    file: str
    line: int
    reason: str


class Damage(NamedTuple):
    total: int
    listed: list[BadLine]  # the first thousand
