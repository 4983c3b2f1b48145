"""Reads the error that a user allows."""

import re
from numbers import Real

from tunebook._errors import TunebookError


def read_budget(given: object) -> float:
    """Return the share that a number, or a text such as ``"1%"`` or ``"0.01"``, stands for."""
    text = str(given).strip()
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)", text)
    if not match or not isinstance(given, str | Real):
        raise TunebookError(f"the largest error must be a share such as 1% or 0.01, not {given!r}")
    number, is_percent = float(match[1]), bool(match[2])
    if not is_percent and 1 <= number < 100:
        raise TunebookError(
            f"a largest error of {text} is ambiguous. Did you mean {number:g}%? "
            f"Write {number:g}% or {number / 100:g}."
        )
    if not 0 < (share := number / 100 if is_percent else number) < 1:
        raise TunebookError(f"the largest error must be above 0 and below 100%, not {text}")
    return share
