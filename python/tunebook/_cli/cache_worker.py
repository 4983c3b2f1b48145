"""The process that compiles and checks one model for the cache. It answers through a file."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import click

from tunebook import _real_onnxruntime as real
from tunebook._cache.interface import interface_of
from tunebook._cache.models import Decoder
from tunebook._cache.store import Notes
from tunebook._cli.output import plain
from tunebook._cli.verbose import show_progress
from tunebook._measure.without_torch import without_torch

with without_torch():
    from tunebook._api.compile import Request, write_library
    from tunebook._api.decoder import write_decoder
    from tunebook._compiler.link import LinkerError
    from tunebook._dispatch.lookup import Dispatch
    from tunebook._errors import TunebookError
    from tunebook._tvm import targets


def _interface(job: dict[str, Any], dims: dict[str, int]) -> Notes:
    options = real.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    # The basic optimiser folds constants, which can settle an output's shape.
    options.graph_optimization_level = real.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    return interface_of(real.InferenceSession(job["model"], options, ["CPUExecutionProvider"]))


def _with_interface(job: dict[str, Any]) -> tuple[Notes, dict[str, int]]:
    """Return a model's interface, if ONNX Runtime can load it, and the given sizes that it has."""
    notes, dims = Notes(), {}
    with contextlib.suppress(Exception):  # ONNX Runtime's errors have no common base
        notes["interface"] = _interface(job, {})
        named = {size for *_, shape in notes["interface"]["inputs"] for size in shape}
        if dims := {name: size for name, size in job["dims"].items() if name in named}:
            notes["interface"] = _interface(job, dims)
    return notes, dims


def _compile(job: dict[str, Any]) -> Notes:
    notes, dims = (Notes(), {}) if job["decoder"] else _with_interface(job)
    dispatch, target = Dispatch(job["db"], (), True), targets.resolve(threads=job["threads"])
    request = Request(dispatch, target, dims=dims, max_error=job["max_error"])
    model, library = Path(job["model"]), Path(job["library"])
    try:
        if job["decoder"]:
            compiled = write_decoder(model, Decoder(*job["decoder"]), request, library)
        else:
            compiled = write_library(model, request, library, None, True)
    except (LinkerError, OSError, MemoryError):
        raise
    except Exception as error:  # a fault of the compiler's would come again, as a refusal does
        is_meant = isinstance(error, TunebookError)
        return notes | {"refusal": str(error) if is_meant else f"the compiler fails: {error!r}"}
    assert compiled.check is not None
    messages = list(compiled.warnings)
    if compiled.check.status == "skipped":
        messages.append(f"the check was skipped: {compiled.check.reason}")
    return notes | {"check": compiled.check.status, "warnings": messages}


def main(job: dict[str, Any], answer: Path) -> None:
    if sys.stderr.isatty():
        click.echo(plain(f"tunebook is compiling {job['name']}, once for this machine."), err=True)
        show_progress()
    try:
        notes = _compile(job)
    except (TunebookError, OSError, MemoryError) as error:
        notes = {"obstacle": str(error) or "there is not enough memory"}
    (draft := answer.with_suffix(".draft")).write_text(json.dumps(notes), "utf-8")
    draft.replace(answer)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):  # the caller gets it too, and reports it
        main(json.loads(sys.argv[1]), Path(sys.argv[2]))
