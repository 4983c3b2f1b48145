"""Takes a PyTorch program through PyTorch's own exporter to ONNX.

TVM can import programs too, but this way one set of converters serves all models.
"""

import logging
import tempfile
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook._compiler.frontend.builder.sizes import LARGEST
from tunebook._compiler.frontend.dimensions import GivenSizes
from tunebook._compiler.frontend.model import Origin
from tunebook._errors import TunebookError, require_extra
from tunebook._tvm.messages import reason

_progress = logging.getLogger("tunebook.progress")


def _torch() -> Any:
    require_extra("torch", "a PyTorch program")
    import torch

    return torch


def read(path: Path) -> Any:
    """Load a ``.pt2`` file. PyTorch may run code from it."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise TunebookError(f"cannot read {path}: {error}; it may be cut short") from error
    if names.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        raise TunebookError(
            f"{path} is an archive, but no exported PyTorch program. Save one with "
            "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
        )
    torch = _torch()
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # PyTorch lets through whatever its readers raise
        raise TunebookError(f"cannot read {path}: {reason(error)}") from error


def exported(program: Any) -> Origin:
    torch, folder = _torch(), tempfile.TemporaryDirectory(prefix="tunebook-")
    if changed := program.graph_signature.buffers_to_mutate:
        raise TunebookError(
            f"the program changes its buffer {next(iter(changed.values()))} as it runs, and a "
            "library keeps no state. Call eval() before exporting, or pass the state in and out"
        )
    path = Path(folder.name, "model.onnx")
    _progress.info("exporting from PyTorch")
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(program, dynamo=True, verbose=False).save(path, external_data=True)
    except Exception as error:  # its errors wrap the true cause in pages of advice
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise TunebookError(f"PyTorch cannot export the program: {reason(cause)}") from error
    return Origin(path, program, folder)


def with_bounds(program: Any, given: GivenSizes) -> GivenSizes:
    """Add the ranges that the program was exported for, where the user gave no size."""
    dims = dict(given.dims)
    for symbol, allowed in program.range_constraints.items():
        if symbol.is_Symbol and allowed.upper <= LARGEST and allowed.lower >= 0:
            dims.setdefault(str(symbol), (int(allowed.lower), int(allowed.upper)))
    return replace(given, dims=dims)
