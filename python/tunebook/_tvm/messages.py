"""Turns TVM's long errors into one line, and keeps its log off the terminal."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator

_LONGEST = 300


def reason(error: BaseException) -> str:
    """Return the part of an error that names the cause."""
    text = str(error)
    # A schedule error prints the whole program before it says what is wrong.
    text = text.rpartition("Error message:")[2]
    text = re.sub(r"Check failed: .*? is false: ", "", " ".join(text.split()))
    return text[:_LONGEST] or type(error).__name__


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Discard what TVM prints, from C++ or Python. It affects the whole process."""
    streams = {1: sys.stdout, 2: sys.stderr}
    with tempfile.TemporaryFile() as sink, contextlib.ExitStack() as restore:
        for number, stream in streams.items():
            stream.flush()
            saved = os.dup(number)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, number)
            restore.callback(stream.flush)
            os.dup2(sink.fileno(), number)
        yield
