"""Runs a library beside ONNX Runtime or PyTorch, and says whether they agree."""

import logging
from dataclasses import replace
from pathlib import Path

from tunebook import _scratch
from tunebook._check.client import run_worker
from tunebook._check.first_difference import SEARCH_S, Rebuild, first_difference
from tunebook._check.job import Job
from tunebook._check.pytorch import check_program
from tunebook._check.reference import as_file
from tunebook._check.samples import GivenInputs, Samples, fitted, read_samples, write_samples
from tunebook._check.verdict import Check
from tunebook._compiler.frontend.builder.sizes import spell
from tunebook._compiler.frontend.dimensions import Dims, limits
from tunebook._compiler.frontend.model import Origin
from tunebook._compiler.frontend.models import origin_of, read
from tunebook._errors import TunebookError
from tunebook._runtime.library import open_ours
from tunebook._runtime.signature import Signature
from tunebook._runtime.sizes import range_text

_progress = logging.getLogger("tunebook.progress")


def check_file(
    model: Path, library: Path, inputs: GivenInputs, dims: Dims, threads: int | None
) -> Check:
    """Check and time a library that exists already. ``dims`` narrows the sizes that are tried."""
    if (origin := origin_of(read(model))) is None:
        raise TunebookError(
            f"{model} is neither ONNX nor a PyTorch program, so it has no reference. "
            "Give the file that the library was compiled from."
        )
    _, signature = open_ours(library, in_place=True)
    for name, extent in dims.items():
        low, high = limits(extent, f"the dimension {name}")
        if name not in signature.bounds and low == high:
            continue  # It was fixed when the library was compiled.
        least, most = signature.bounds.get(name, (1, 0))
        if not least <= low <= high <= most:
            ranges = ", ".join(f"{n}={range_text(ends)}" for n, ends in signature.bounds.items())
            takes = ranges or "fixed sizes"
            raise TunebookError(f"{library} takes {takes}, and not {name}={spell([extent])}")
        signature = replace(signature, bounds=signature.bounds | {name: (low, high)})
    return check_library(origin, library, signature, read_samples(inputs), threads, is_timed=True)


def check_library(
    origin: Origin,
    library: Path,
    signature: Signature,
    samples: Samples,
    threads: int | None = None,
    is_timed: bool = False,
    rebuild: Rebuild | None = None,
    level: str | None = None,
) -> Check:
    """With ``rebuild``, a failure also names the first node that differs."""
    reference = "ONNX Runtime" if origin.program is None else "PyTorch"
    _progress.info("checking against %s", reference)
    with _scratch.Folder() as folder:
        if (model := as_file(origin.onnx, Path(folder))) is None:
            return Check("skipped", reason="a model of over 2 GB can be checked only as a file")
        if given := str(Path(folder, "inputs")) if samples else None:
            write_samples(fitted(samples, signature), Path(given))
        job = Job(str(folder), str(library), str(model), given, signature.bounds, threads, is_timed)
        job.finds_cliffs, job.level = not is_timed, level
        if origin.program is None:
            check = run_worker(job)
        else:
            check = check_program(job, origin.program, signature)
        check = replace(check, reference=reference)
        if check.status == "failed" and rebuild and job.failing_inputs_path.exists():
            check = _located(check, job, rebuild)
    return check


def _located(check: Check, job: Job, rebuild: Rebuild) -> Check:
    _progress.warning(
        "The compiled model does not match %s: %s. Looking for the first node that differs, "
        "for up to %.0f s.",
        *(check.reference, check.reason, SEARCH_S),
    )
    failing = job.failing_inputs_path.rename(Path(job.folder, "first-failing.npz"))
    job = replace(job, inputs=str(failing), is_timed=False, finds_cliffs=False)
    if (found := first_difference(job, rebuild, check.wrong_outputs)) is None:
        return check
    if found.is_rounding:
        cause = f"on these inputs, rounding decides what node {found} gives; all before it agrees"
        return Check("skipped", reason=cause, reference=check.reference)
    return replace(check, reason=f"{check.reason}. The first node that differs is {found}")
