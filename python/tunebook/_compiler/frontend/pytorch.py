"""Takes a PyTorch program through PyTorch's own exporter to ONNX.

TVM can import programs too, but this way one set of converters serves all models.
"""

import logging
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook import _scratch
from tunebook._compiler.frontend.builder.sizes import LARGEST
from tunebook._compiler.frontend.dimensions import GivenSizes, limits, spell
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
        raise TunebookError(
            f"cannot read {path}: {error}; it may be cut short. Download or export it again."
        ) from error
    if names.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        raise TunebookError(
            f"{path} is an archive, but no exported PyTorch program. Save one with "
            "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
        )
    torch = _torch()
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
    torch, folder = _torch(), _scratch.Folder()
    path = folder.path / "model.onnx"
    _progress.info("exporting from PyTorch")
    try:
        with warnings.catch_warnings(action="ignore"):
            result = torch.onnx.export(program, dynamo=True, verbose=False)
            result.save(path, external_data=True)
    except Exception as error:  # its errors wrap the true cause in pages of advice
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise TunebookError(f"PyTorch cannot export the program: {reason(cause)}") from error
    # Changes in place show in a signature only once the exporter has decomposed the program.
    _refuse_changes(result.exported_program.graph_signature)
    return Origin(path, program, folder)


def _refuse_changes(signature: Any) -> None:
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        raise TunebookError(
            f"the program changes its {name!r} as it runs, and a library keeps no state. "
            "Call eval() before exporting, or pass the state in and out"
        )
    for name in signature.user_inputs_to_mutate.values():
        raise TunebookError(
            f"the program changes its input {name!r}, which a library never does. "
            "Change a clone() of it, and return that"
        )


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
        if symbol.is_Symbol and not own and high < LARGEST:
            dims[str(symbol)] = min(max(low, 1), high), high
    return replace(given, dims=dims)
