"""Finds the first node of a model at which a library goes wrong, by compiling parts of it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook._check.client import run_worker
from tunebook._check.job import Job
from tunebook._check.reference import outputs_of, without_weights
from tunebook._compiler.frontend.onnx.evaluate import evaluate
from tunebook._compiler.frontend.onnx.order import name_of, names_read, needed_nodes
from tunebook._errors import TunebookError
from tunebook._runtime.inputs import read_arrays

#: Compiles the model as far as these values, into a library at this path.
Rebuild = Callable[[list[str], Path], None]

#: Operators whose results can jump when an input is rounded differently.
_JUMPING = (
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual"),
    *("Hardmax", "Less", "LessOrEqual", "Mod", "NonMaxSuppression", "Round", "Sign", "TopK"),
)
#: The time for the whole search.
SEARCH_S = 60.0
_progress = logging.getLogger("tunebook.progress")


@dataclass(frozen=True)
class Difference:
    #: The node, or the first and the last of those among which it lies if time ran out.
    nodes: list[Any]
    #: Whether the node is right, and the wrong outputs come from its turning a rounding error in
    #: its inputs into a jump.
    is_rounding: bool = False

    def __str__(self) -> str:
        names = [f"{name_of(node)!r} ({node.op_type})" for node in self.nodes]
        return names[0] if len(names) == 1 else "between {} and {}".format(*names)


class _OutOfTimeError(Exception):
    pass


def first_difference(job: Job, rebuild: Rebuild, wrong_outputs: list[int]) -> Difference | None:
    """``job`` has the inputs that fail. Return None if the model's parts cannot be checked."""
    assert job.model is not None
    model = without_weights(job.model)
    outputs = outputs_of(model)
    outputs = [outputs[place] for place in wrong_outputs] or outputs
    nodes = _depending_on_inputs(needed_nodes(model.graph.node, outputs), model.graph)
    reads = [names_read(node) for node in nodes]
    deadline, step_s = time.monotonic() + SEARCH_S, 0.0

    def fails(values: list[str]) -> bool:
        nonlocal step_s
        # Compiling cannot be interrupted, so a step is begun only if one like the last would fit.
        if (started := time.monotonic()) + step_s >= deadline:
            raise _OutOfTimeError
        part = Path(job.folder, "part.so")
        rebuild(values, part)
        check = run_worker(
            replace(job, library=str(part), values=values, keeps_outputs=True, timeout_s=SEARCH_S)
        )
        step_s = time.monotonic() - started
        return check.status == "failed"

    def alive_after(count: int) -> list[str]:
        later = set(outputs).union(*reads[count:])
        return [name for node in nodes[:count] for name in node.output if name in later]

    right, wrong = 0, len(nodes)
    try:
        while wrong - right > 1:
            _progress.info("looking for the first node that differs, among %d", wrong - right)
            middle = (right + wrong) // 2
            right, wrong = (right, middle) if fails(alive_after(middle)) else (middle, wrong)
        # Where PyTorch was the reference, the fault may be in its export, and so in no node.
        if not nodes or (wrong == len(nodes) and not fails(alive_after(wrong))):
            return None
        node = nodes[wrong - 1]
        is_rounding = (
            node.op_type in _JUMPING
            and all(node in needed_nodes(nodes, [output]) for output in outputs)
            and _follows_its_inputs(job, model, node, fails)
        )
    except _OutOfTimeError:
        if wrong - right > 1:
            return Difference([nodes[right], nodes[wrong - 1]])
        return Difference(nodes[right:wrong]) if wrong < len(nodes) else None
    except TunebookError:
        return None
    return Difference([node], is_rounding)


def _depending_on_inputs(nodes: list[Any], graph: Any) -> list[Any]:
    varying = {value.name for value in graph.input} - {t.name for t in graph.initializer}
    kept = []
    for node in nodes:
        if not varying.isdisjoint(names_read(node)):
            varying.update(node.output)
            kept.append(node)
    return kept


def _follows_its_inputs(
    job: Job, model: Any, node: Any, fails: Callable[[list[str]], bool]
) -> bool:
    """Tell whether the reference, given the library's own inputs to a node, agrees with it."""
    # A node that is right once its inputs are outputs too was wrongly fused or simplified.
    if not fails(list(dict.fromkeys(filter(None, (*node.input, *node.output))))):
        return False
    ours = read_arrays(job.outputs_path)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    theirs = evaluate(node, opset, [ours.get(name) for name in node.input])
    pairs = zip(node.output, theirs or (), strict=False)
    return theirs is not None and all(
        a is None or (name in ours and a.shape == ours[name].shape and (a == ours[name]).all())
        for name, a in pairs
    )
