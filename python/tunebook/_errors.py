"""The errors that tunebook raises on purpose."""

import importlib
from typing import Any


class TunebookError(Exception):
    """A job could not be done. The message names the cause and, where there is one, the remedy."""


class RecordError(TunebookError):
    """A line of a log cannot be read. Lines count from 1."""

    def __init__(self, file: str, line: int, reason: str) -> None:
        super().__init__(file, line, reason)
        self.file = file
        self.line = line
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


class NotALogError(TunebookError):
    """No record of any format was found in a file."""

    def __init__(self, file: str, appearance: str, is_read_whole: bool = True) -> None:
        super().__init__(file, appearance, is_read_whole)
        self.file = file
        self.appearance = appearance
        self.is_read_whole = is_read_whole

    @property
    def is_unreadable_log(self) -> bool:
        """Whether the file seems to be a log after all, though none of it can be read."""
        return self.appearance.startswith(("damaged", "pickled", "a Git LFS"))

    def __str__(self) -> str:
        where = "" if self.is_read_whole else " at its start, and was read no further"
        return (
            f"{self.file} holds no tuning record{where}. It looks like {self.appearance}. "
            "Give a log of AutoTVM, Ansor or MetaSchedule, or a database folder."
        )


#: Each extra, and the module that it brings.
EXTRAS = {
    "xgboost": "xgboost",
    "dask": "distributed",
    "rpc": "tornado",
    "torch": "onnxscript",
    "generate": "transformers",
}


def install_command(extra: str) -> str:
    return f"pip install 'tunebook[{extra}]'"


def require_extra(extra: str, purpose: str) -> Any:
    """Import an extra's module, or say how to install it."""
    try:
        return importlib.import_module(EXTRAS[extra])
    except ImportError:
        needs = f"{purpose} needs the package {EXTRAS[extra]}"
        raise TunebookError(f"{needs}. Run: {install_command(extra)}") from None
