"""Gives an old trace's instructions today's names, inputs and attributes."""

import json
from typing import Any

import tvm

from tunebook._records.destination import is_current
from tunebook._tvm.upgrade.nodes import rebuild

# For each instruction that has gained attributes: all of today's, where a value is the one that
# keeps the old behaviour.
_ATTRIBUTES: dict[str, list[Any]] = {
    "Split": [1, 0],
    "Fuse": [1],
    "ComputeAt": [None, -1],
    "ReverseComputeAt": [None, -1],
    "Blockize": [1],
    "Tensorize": [None, 1],
    "TransformLayout": [None, None, None, 0],
}


def upgrade_trace(trace: Any) -> Any:
    """Return a trace as today's TVM reads it. One of today's comes back equal."""
    instructions, decisions = trace
    try:
        return [[_instruction(*instruction) for instruction in instructions], decisions]
    except (LookupError, AttributeError) as error:
        raise ValueError(f"an instruction of the trace is malformed ({error!r})") from error


def _instruction(kind: str, inputs: list[Any], attributes: list[Any], outputs: Any) -> list[Any]:
    kind = "GetSBlock" if kind == "GetBlock" else kind
    if kind in ("CacheRead", "CacheWrite") and len(inputs) == 1:
        inputs = [*inputs, []]  # the blocks that use the cache: none named means all
    if kind == "TransformLayout" and len(inputs) == 1:
        inputs, attributes = [*inputs, attributes[2]], [*attributes[:2], *attributes[3:]]
    attributes = [*attributes, *_ATTRIBUTES.get(kind, [])[len(attributes) :]]
    return [kind, list(map(_embedded, inputs)), list(map(_embedded, attributes)), outputs]


def _embedded(value: Any) -> Any:
    """An index map is saved within a trace as the text of a node table."""
    if not (isinstance(value, str) and value.startswith("{")):
        return value
    table = json.loads(value)
    version = (table.get("metadata") or table.get("attrs") or {}).get("tvm_version", "0.27")
    if is_current(version):
        return value
    return json.dumps(json.loads(tvm.ir.save_json(rebuild(table))), separators=(",", ":"))
