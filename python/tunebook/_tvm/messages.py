"""Turns TVM's long errors into one line."""

import re

#: What TVM raises for a program that it cannot handle.
TVM_ERRORS = (RuntimeError, ValueError, TypeError)

_LONGEST = 300


def reason(error: BaseException) -> str:
    """Return the part of an error that names the cause."""
    text = str(error)
    # A schedule error prints the whole program before it says what is wrong.
    text = text.rpartition("Error message:")[2]
    text = re.sub(r"Check failed: .*? is false: ", "", " ".join(text.split()))
    return text[:_LONGEST] or type(error).__name__
