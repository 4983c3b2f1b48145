"""Checks a library against the PyTorch program that it was compiled from."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunebook._check.client import run_worker
from tunebook._check.inputs import Engine, Inputs, sizes_of
from tunebook._check.job import Job
from tunebook._check.reference import doubts_of, outputs_of, without_weights
from tunebook._check.samples import fitted, read_samples
from tunebook._check.traits import traits_of
from tunebook._check.trial import Pair
from tunebook._check.verdict import Check, judge
from tunebook._compiler.frontend.pytorch import input_values
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import read_arrays, write_arrays
from tunebook._runtime.signature import Signature
from tunebook._runtime.timing import timed


def program_engine(program: Any) -> Engine:
    import torch
    from torch.utils import _pytree as pytree

    from tunebook._compiler.frontend.aten.guards import require_guards

    # PyTorch's own test of the guards rules out sizes of 1, which a library takes.
    module = program.module(check_guards=False)
    # The exporter keeps the tensors and symbols among a program's inputs, and drops its constants.
    leaves, structure = input_values(program).values(), program.call_spec.in_spec

    def reference(inputs: Inputs) -> list[Array]:
        arrays = iter(inputs.values())

        def given(leaf: Any) -> Any:
            if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
                return next(arrays).item()
            if not isinstance(leaf, torch.Tensor):
                return leaf
            array = next(arrays)
            array = array if array.dtype.isbuiltin == 1 else array.astype("float32")
            return torch.tensor(array, dtype=leaf.dtype, device=leaf.device)

        require_guards(program, values := [given(leaf) for leaf in leaves])
        arguments, named = pytree.tree_unflatten(values, structure)
        try:
            with torch.no_grad():
                results = pytree.tree_leaves(module(*arguments, **named))
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise TunebookError(str(error).partition("\n")[0]) from error
        tensors = (torch.as_tensor(result).cpu() for result in results if result is not None)
        return [np.asarray(t.float() if t.dtype == torch.bfloat16 else t) for t in tensors]

    return reference


def check_program(job: Job, program: Any, signature: Signature) -> Check:
    """The program runs here, where PyTorch is loaded already, and the library in a worker."""
    assert job.model is not None
    reference, scratch = program_engine(program), Path(job.folder, "given.npz")
    runs: list[Check] = []

    def in_worker(inputs: Inputs, is_timed: bool) -> Check:
        write_arrays(scratch, inputs)
        alone = replace(job, model=None, inputs=str(scratch), is_timed=is_timed)
        finds_cliffs = job.finds_cliffs and not runs
        runs.append(
            check := run_worker(
                replace(alone, keeps_outputs=not is_timed, finds_cliffs=finds_cliffs)
            )
        )
        if check.reason:
            raise TunebookError(check.reason)
        return check

    def library(inputs: Inputs) -> list[Array]:
        in_worker(inputs, is_timed=False)
        return list(read_arrays(job.outputs_path).values())

    model = without_weights(job.model)
    outputs = outputs_of(model)
    traits = traits_of(model, outputs, finds_joins=signature.precision is not None)
    pair = Pair(library, reference, traits, partial(doubts_of, job.model, outputs))
    del model
    given = fitted(read_samples(job.inputs), signature)
    check, used = judge(pair, signature, list(given.values()))
    if used is not None and check.status == "failed":
        write_arrays(job.failing_inputs_path, used)
    if used is not None and job.is_timed and check.error is not None:
        theirs = statistics.median(seconds for seconds, _ in timed(lambda: reference(used), None))
        check = replace(
            check,
            median_s=in_worker(used, True).median_s,
            reference_s=theirs,
            timed_at=sizes_of(used, signature),
        )
    return replace(check, cliffs=runs[0].cliffs) if runs else check
