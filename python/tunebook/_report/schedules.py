"""Writes a record's schedule as a few lines that a person can read."""

import json
import re
from collections.abc import Iterator
from typing import Any

_MOST_LINES, _WIDEST = 160, 200
_ANSOR_MARKS = (
    *("none", "unroll", "vectorize", "parallel", "vthread", "blockIdx.x", "threadIdx.x"),
    *("blockIdx.y", "threadIdx.y", "blockIdx.z", "threadIdx.z", "tensorize"),
)
_ANSOR_STEPS = {
    "SP": "split loop {0} of {1} by {2}",
    "FSP": "split loop {0} as step {1} does",
    "FFSP": "split loop {0} by level {2} of steps {1}",
    "RE": "reorder as {0}",
    "FU": "fuse loops {0}",
    "AN": "mark loop {0} {1}",
    "PR": "pragma {1} on loop {0}",
    "CA": "compute at loop {1} of stage {0}",
    "CI": "inline",
    "CR": "compute at the root",
    "CHR": "cache in {0} for stages {1}",
    "CHW": "cache writes in {0}",
    "RF": "factor the reduction over loop {0}",
    "SA": "align loop {0} to {1}, offset {2}",
}


def readable(format: str, record: bytes) -> str:
    """Return an empty text for a schedule of a form that no release of TVM wrote."""
    write = {"autotvm": _autotvm, "ansor": _ansor, "metaschedule": _metaschedule}[format]
    try:
        lines = list(write(json.loads(record)))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return ""
    cut = [line if len(line) <= _WIDEST else f"{line[:_WIDEST]}..." for line in lines[:_MOST_LINES]]
    if len(lines) > _MOST_LINES:
        cut.append(f"... and {len(lines) - _MOST_LINES} more steps")
    return "\n".join(cut)


def _autotvm(record: Any) -> Iterator[str]:
    entities = record["config"]["entity"] if "config" in record else record["i"][5]["e"]
    return (f"{name} = {json.dumps(value)}" for name, _, value in entities)


def _ansor(record: Any) -> Iterator[str]:
    for number, (kind, stage, *fields) in enumerate(record["i"][1][1]):
        if kind == "AN":
            fields[1] = _ANSOR_MARKS[fields[1]]
        yield f"{number:3}  stage {stage}: {_ANSOR_STEPS[kind].format(*fields)}"


def _metaschedule(record: Any) -> Iterator[str]:
    instructions, decisions = record[1][0]
    decided = dict(map(tuple, decisions))
    # A sampled variable is shown as the value that it took.
    values: dict[str, Any] = {}

    def shown(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(shown, value))}]"
        return str(values.get(value, value) if isinstance(value, str) else value)

    for number, (kind, inputs, attributes, outputs) in enumerate(instructions):
        decision = decided.get(number)
        if kind == "SampleCategorical" and decision is not None:
            values[outputs[0]] = attributes[0][decision]
        elif kind == "SamplePerfectTile" and decision is not None:
            values.update(zip(outputs, decision, strict=True))
        else:
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
            # These steps' attributes are flags that say nothing about the schedule.
            is_plain = kind in ("Split", "Fuse", "Merge")
            arguments = [*inputs, *(() if is_plain else attributes)]
            if number in decided:
                arguments.append(decision)
            results = f"{', '.join(outputs)} = " if outputs else ""
            yield f"{results}{name}({', '.join(map(shown, arguments))})"
