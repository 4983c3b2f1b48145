"""Answers which config to use for a workload on a target, as TVM 0.19 did."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from tunebook._errors import TunebookError
from tunebook.compat._context import Context
from tunebook.compat._table import FileName, Table, as_path
from tunebook.compat._values import Target, frozen
from tunebook.compat.autotvm._config import ConfigEntity
from tunebook.compat.autotvm._lines import Record, contenders, mean_cost
from tunebook.compat.autotvm.measure import MeasureInput

__all__ = ["ApplyHistoryBest", "ConfigEntity"]

_Records = FileName | Iterable[Any] | None
_Slot = tuple[str, Any]  # a target key or a model, and a workload


def _read_buffer(file: Any) -> Table:
    text = file.read()
    content = text.encode() if isinstance(text, str) else text
    return Table("autotvm").read(Path(str(getattr(file, "name", "<buffer>"))), content)


def _flatten(records: Any) -> Iterator[Record]:
    if isinstance(records, str | bytes | os.PathLike):
        yield from contenders(Table("autotvm").read(as_path(records))).values()
    elif isinstance(records, io.IOBase):
        yield from contenders(_read_buffer(records)).values()
    elif not isinstance(records, Iterable):
        raise TunebookError(f"Expected a log or (input, result) pairs, not {records!r}.")
    elif isinstance(records, tuple) and records and isinstance(records[0], MeasureInput):
        yield records[0], records[1]
    else:
        for item in records:
            yield from _flatten(item)


class ApplyHistoryBest(Context):
    """The best config for each workload among logs, open files and (input, result) pairs."""

    _open: ClassVar[list[Context]] = []

    def __init__(self, records: _Records) -> None:
        super().__init__()
        self.best_by_targetkey: dict[_Slot, Record] = {}
        self.best_by_model: dict[_Slot, Record] = {}
        self._by_user: dict[_Slot, ConfigEntity] = {}
        if records:
            self.load(records)

    def load(self, records: _Records) -> None:
        """Take in more records."""
        for inp, result in _flatten(records):
            if result.error_no != 0:
                continue
            target, cost_s = Target(inp.target), mean_cost(result)
            places = [(self.best_by_targetkey, key) for key in target.keys]
            if target.model != "unknown":
                places.append((self.best_by_model, target.model))
            for best, label in places:
                slot = label, frozen(inp.task.workload)
                if slot not in best or cost_s < mean_cost(best[slot][1]):
                    best[slot] = inp, result

    def query(self, target: object, workload: Any) -> ConfigEntity:
        """Return the best config, or warn and return an empty one whose ``is_fallback`` is true.

        The target's model is tried first and then each of its keys, and at each step what
        :meth:`update` set comes before the records.
        """
        for context in self._chain():
            if (config := context._query_inside(target, workload)) is not None:
                return config
        warnings.warn(f"No record has the workload {workload} on {target}.", stacklevel=2)
        fallback = ConfigEntity(-1, None, {})
        fallback.is_fallback = True
        return fallback

    def _query_inside(self, target: object, workload: Any) -> ConfigEntity | None:
        wanted, workload = Target(target), frozen(workload)
        by_key = [(key, self.best_by_targetkey) for key in wanted.keys]
        for label, best in [(wanted.model, self.best_by_model), *by_key]:
            if (label, workload) in self._by_user:
                return self._by_user[label, workload]
            if (label, workload) in best:
                return best[label, workload][0].config
        return None

    def update(self, target: object, workload: Any, cfg: ConfigEntity) -> None:
        """Prefer ``cfg``, whose cost becomes 0, for the target's model and each of its keys."""
        wanted = Target(target)
        cfg.cost = 0
        for label in (wanted.model, *wanted.keys):
            self._by_user[label, frozen(workload)] = cfg
