"""Reads a PyTorch program, and has ``aten`` translate it to ONNX.

TVM can import programs too, but this way one set of converters serves all models.
"""

import logging
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook import _scratch
from tunebook._compiler.frontend.builder.sizes import LARGEST, spell
from tunebook._compiler.frontend.dimensions import GivenSizes, limits
from tunebook._compiler.frontend.model import Origin
from tunebook._errors import TunebookError, require_extra
from tunebook._tvm.messages import reason

_progress = logging.getLogger("tunebook.progress")


def read(path: Path) -> Any:
    """Load a ``.pt2`` file. PyTorch may run code from it."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise TunebookError(
            f"cannot read {path}: {error}; it may be cut short. Download or export it again."
        ) from error
    if names.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        raise TunebookError(
            f"{path} is an archive, but no exported PyTorch program. Save one with "
            "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
        )
    require_extra("torch", "a PyTorch program")
    import torch

    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # PyTorch lets through whatever its readers raise
        raise TunebookError(f"cannot read {path}: {reason(error)}") from error
    _drop_ranges_of_formulas(program)
    return program


def _drop_ranges_of_formulas(program: Any) -> None:
    """PyTorch's loader files a size such as ``n + 1`` among the symbols, and its exporter fails."""
    for value in input_values(program).values():
        if shapes := getattr(getattr(value, "fake_mode", None), "shape_env", None):
            for formula in [size for size in shapes.var_to_range if not size.is_Symbol]:
                del shapes.var_to_range[formula]


def exported(program: Any) -> Origin:
    _progress.info("exporting from PyTorch")
    require_extra("torch", "a PyTorch program")
    from tunebook._compiler.frontend.aten.export import write_onnx

    folder = _scratch.Folder()
    try:
        with warnings.catch_warnings(action="ignore"):
            write_onnx(program, path := folder.path / "model.onnx")
    except Exception as error:  # PyTorch's errors wrap the true cause in pages of advice
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, TunebookError):
            cause = cause.__cause__
        if isinstance(cause, TunebookError):
            raise TunebookError(f"the program cannot be compiled: {cause}") from error
        raise TunebookError(f"PyTorch cannot export the program: {reason(cause)}") from error
    return Origin(path, program, folder)


def input_values(program: Any) -> dict[str, Any]:
    """Return what stands for each flattened input: a fake tensor, a symbol or a constant."""
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return {n.name: n.meta.get("val") for n, spec in pairs if spec.kind.name == "USER_INPUT"}


def output_names(program: Any) -> tuple[str, ...]:
    """Name each output by where it is in the result: ``logits``, ``cache.0`` or ``output.1``."""
    from torch.utils import _pytree as pytree

    specs = [s for s in program.graph_signature.output_specs if s.kind.name == "USER_OUTPUT"]
    places = pytree.tree_unflatten(range(len(specs)), program.call_spec.out_spec)
    names = {}
    for path, place in pytree.tree_leaves_with_path(places):
        steps = [str(step).strip("[]'.") for step in path]
        is_named = path and not isinstance(path[0], pytree.SequenceKey)
        if getattr(specs[place].arg, "value", True) is not None:
            names[place] = ".".join(steps if is_named else ["output", *steps])
    return tuple(name for _, name in sorted(names.items()))


def with_bounds(program: Any, given: GivenSizes) -> GivenSizes:
    """Add the ranges that the program was exported for, where the user gave no size.

    A size outside them is refused, since the program may have taken another branch there.
    """
    asked = [(name, f"the dimension {name}", extent) for name, extent in given.dims.items()]
    for name, value in input_values(program).items():
        pairs = zip(getattr(value, "shape", ()), given.shapes.get(name, ()), strict=False)
        for axis, (size, extent) in enumerate(pairs):
            asked.append((str(size), f"dimension {axis} of input {name!r}", extent))
    dims = dict(given.dims)
    sizes = (n for value in input_values(program).values() for n in getattr(value, "shape", ()))
    of_inputs = {s for n in sizes if not isinstance(n, int) for s in n.node.expr.free_symbols}
    for symbol, allowed in program.range_constraints.items():
        if not symbol.is_integer or allowed.lower < 0:
            continue
        low, high = int(allowed.lower), int(min(allowed.upper, LARGEST))
        own = [(subject, extent) for name, subject, extent in asked if name == str(symbol)]
        for subject, extent in own:
            least, most = limits(extent, subject)
            # PyTorch traces with sizes of at least 2, and then lets 0 and 1 through as well.
            if most > high or (low > 2 and least < low):
                ends = f"from {low}" + f" to {high}" * (high < LARGEST)
                raise TunebookError(
                    f"{subject} cannot be {spell([extent])}: it was exported for sizes {ends}"
                )
        if symbol.is_Symbol and not own and (high < LARGEST or symbol in of_inputs):
            dims[str(symbol)] = min(max(low, 1), high), high
    return replace(given, dims=dims)
