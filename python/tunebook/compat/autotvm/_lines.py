"""Turns AutoTVM lines into records and back."""

import json
import math
from typing import Any

import numpy as np

from tunebook._errors import RecordError
from tunebook.compat._table import Line, Table
from tunebook.compat._values import Target, frozen
from tunebook.compat.autotvm._config import ConfigEntity, Task
from tunebook.compat.autotvm.measure import MeasureInput, MeasureResult

Record = tuple[MeasureInput, MeasureResult]
_FAILED_COSTS_S = (1e9,)


def mean_cost(result: MeasureResult) -> float:
    return float(np.mean(result.costs)) if len(result.costs) else math.nan


def _arguments(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_arguments, value))
    return int(value) if isinstance(value, bool) else frozen(value)


def decode_line(line: Line) -> Record:
    fields = line.fields()
    try:
        if "input" in fields:
            (target, name, args, *_), workload, stored = fields["input"], None, fields["config"]
        else:
            target, name, args, _, workload, old = fields["i"]
            stored = {"index": old["i"], "code_hash": old.get("c"), "entity": old["e"]}
            stored["template"] = old.get("t", "")
        config = ConfigEntity.from_json_dict(stored)
        config._template = stored.get("template", "")
    except KeyError as error:
        raise line.error(f"the config has no {error}") from None
    except (TypeError, ValueError) as error:
        raise line.error(f"expected knobs as [name, type, value]: {error}") from None
    costs, *rest = fields.get("result", fields.get("r", ((), 0, 0.0, 0.0)))
    result = MeasureResult(tuple(costs or ()), *rest)
    config.cost, config._line = mean_cost(result), line
    task = Task(name, _arguments(args), _arguments(workload))
    return MeasureInput(Target(target or ""), task, config), result


def _encode_anew(inp: MeasureInput, result: MeasureResult, tvm_version: object) -> str:
    costs = result.costs if result.error_no == 0 else _FAILED_COSTS_S
    head = [str(inp.target), inp.task.name, inp.task.args, inp.task.kwargs]
    config, outcome = inp.config.to_json_dict(), [costs, *result[1:]]
    fields: dict[str, Any] = {"input": head, "config": config, "result": outcome, "version": 0.2}
    fields["tvm_version"] = tvm_version
    if old_workload := inp.task._old_workload:
        # Version 0.2 has no place for this key, without which no query would find the record.
        old = {"i": config["index"], "t": inp.config._template, "c": config["code_hash"]}
        fields = {"i": [*head, old_workload, old | {"e": config["entity"]}], "r": outcome, "v": 0.1}
    return json.dumps(fields, default=lambda number: number.tolist())  # NumPy's are welcome


def encode_line(inp: MeasureInput, result: MeasureResult) -> str:
    """Return the original line if the record still says what that does, else a new one."""
    line = inp.config._line
    version = line.fields().get("tvm_version", "unknown") if line else "unknown"
    text = _encode_anew(inp, result, version)
    is_unchanged = line and text == _encode_anew(*decode_line(line), version)
    return line.text.decode() if line and is_unchanged else text


def contenders(table: Table) -> dict[int, Record]:
    """Return the records that can affect TVM's choice, by row."""
    try:
        return {row: decode_line(table.line(row)) for row in table.contenders()}
    except RecordError:
        # The reader does not look into knobs. Drop every record with bad ones, and choose again.
        for _ in table.decoded(decode_line):
            pass
        return contenders(table)
