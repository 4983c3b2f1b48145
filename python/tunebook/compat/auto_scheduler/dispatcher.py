"""Answers which schedule to use for a workload on a target, as TVM 0.19 did."""

import functools
import math
import os
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from tunebook import _core
from tunebook.compat._context import Context
from tunebook.compat._table import FileName
from tunebook.compat._values import Target
from tunebook.compat.auto_scheduler._best import Best, Keys
from tunebook.compat.auto_scheduler._task import State
from tunebook.compat.auto_scheduler.measure_record import _read, _Record

__all__ = ["ApplyHistoryBest"]

_Records = FileName | Iterable[FileName | _Record | None] | None


class ApplyHistoryBest(Context):
    """The best state for each workload among ``records``: logs, or (input, result) pairs.

    ``n_lines`` stops after that many records. With ``include_compatible``, a workload that has no
    record of its own gets that of one whose sizes divide its own.
    """

    _open: ClassVar[list[Context]] = []

    def __init__(
        self, records: _Records, n_lines: int | None = None, include_compatible: bool = False
    ) -> None:
        super().__init__()
        self.include_compatible = include_compatible
        self._keys = Keys()
        self._by_key, self._by_model, self._by_user = Best(), Best(), Best()
        self.best_by_targetkey = self._by_key.entries
        self.best_by_model = self._by_model.entries
        self.load(records, n_lines)

    def load(self, records: _Records, n_lines: int | None = None) -> None:
        """Take in more records, or the first ``n_lines`` of them, failed ones counted."""
        is_one = records is None or isinstance(records, str | bytes | os.PathLike)
        sources: Any = [records] if is_one else records
        left = n_lines
        for source in sources:
            if left is not None and left <= 0:
                break
            if source is None:
                continue
            if isinstance(source, str | bytes | os.PathLike):
                count = self._load_file(source, left)
            else:
                count = 1
                self._load_record(source)
            left = None if left is None else left - count

    def _load_file(self, filename: FileName, limit: int | None) -> int:
        table = _read(filename)
        workloads, targets = table.log.workloads(), table.log.targets()
        for row in table.contenders(limit):
            target, key = targets[table.target[row]], workloads[table.workload[row]].key
            self._offer(target, key, State(table.line(row)), float(table.mean_s[row]))
        return len(table.rows)

    def _load_record(self, record: _Record) -> None:
        inp, result = record
        if result.error_no == 0:
            cost_s = float(np.mean(result.costs)) if result.costs else math.nan
            self._offer(Target(inp.task.target), inp.task.workload_key, inp.state, cost_s)

    def _offer(self, target: Target | _core.Target, text: str, state: State, cost_s: float) -> None:
        key = self._keys.add(text)
        for label in target.keys:
            self._by_key.offer(label, key, state, cost_s)
        if target.model != "unknown":
            self._by_model.offer(target.model, key, state, cost_s)

    def query(
        self,
        target: object,
        workload_key: str,
        has_complex_op: bool = True,
        dag: object = None,
        func_name: str | None = None,
    ) -> Any:
        """Return the best state, or None. The last three arguments never affect the answer.

        The target's model is tried first and then each of its keys, and at each step what
        :meth:`update` set comes before the records.
        """
        answers = (each._query_inside(target, workload_key, func_name) for each in self._chain())
        return next((state for state in answers if state is not None), None)

    def _query_inside(self, target: object, workload_key: str, func_name: object = None) -> Any:
        wanted, key = Target(target), self._keys.decode(workload_key)
        factors = functools.cache(lambda: self._keys.compatible(workload_key))
        steps = [(wanted.model, self._by_model), *((label, self._by_key) for label in wanted.keys)]
        for label, measured in steps:
            for best in (self._by_user, measured):
                state = None
                if held := best.get(label, key):
                    state = held[0]
                elif self.include_compatible and label in best.entries:
                    state = best.nearest(label, factors())
                if state is not None:
                    return state
        return None

    def update(self, target: object, workload_key: str, state: object) -> None:
        """Prefer ``state`` to the records, for the target's model and each of its keys."""
        wanted, key = Target(target), self._keys.add(workload_key)
        for label in (wanted.model, *wanted.keys):
            self._by_user.put(label, key, state, 1)
