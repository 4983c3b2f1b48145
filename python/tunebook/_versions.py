"""Refuses a TVM that would crash, before anything imports it."""

import re
from importlib import metadata

from tunebook._errors import TunebookError

_SUPPORTED = {"apache-tvm": (0, 27), "apache-tvm-ffi": (0, 1, 14)}
_REMEDY = "Run: pip install 'apache-tvm>=0.27,<0.28' 'apache-tvm-ffi>=0.1.14.post0,<0.1.15'"


def require_compatible_tvm() -> None:
    for package, series in _SUPPORTED.items():
        needed = f"tunebook needs {package} {'.'.join(map(str, series))}"
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise TunebookError(f"{needed}, which is not installed. {_REMEDY}") from None
        if tuple(map(int, re.findall(r"\d+", found)))[: len(series)] != series:
            raise TunebookError(f"{needed}, but {found} is installed. {_REMEDY}")
