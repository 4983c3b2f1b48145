"""Finds a kernel's records in a database, and serves them to TVM's own pipelines."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._kernels import stock
from tunebook._kernels.targets import as_json, from_record
from tunebook._kernels.tasks import workload_line, workload_module
from tunebook._records import files
from tunebook._records.database import Database, Trial, workload_key

PathLike = str | os.PathLike[str]


def stored_module(line: str) -> tvm.IRModule | None:
    """Return a stored workload, or None if this TVM cannot read it."""
    try:
        return workload_module(line)
    except (RuntimeError, ValueError, TypeError):
        return None


class History:
    """A database, seen as modules and schedules."""

    def __init__(self, path: PathLike, *, must_exist: bool = True) -> None:
        folder = Path(path)
        if folder.is_file() and folder.name.startswith((files.WORKLOAD_FILE, files.RECORD_FILE)):
            folder = folder.parent
        if must_exist and not folder.is_dir():
            raise TunebookError(f"there is no database folder {folder}; `tunebook tune` makes one")
        self.database = Database(folder)
        self._modules: dict[str, tvm.IRModule | None] = {}

    def module(self, line: str) -> tvm.IRModule | None:
        if line not in self._modules:
            self._modules[line] = stored_module(line)
        return self._modules[line]

    def _is_same(self, line: str, mod: tvm.IRModule) -> bool:
        stored = self.module(line)
        return stored is not None and bool(tvm_ffi.structural_equal(stored, mod))

    def find(self, mod: tvm.IRModule) -> list[tuple[int, str]]:
        """Return the number and line of each stored workload that is this kernel.

        Equal kernels may name their blocks differently, so a trace must be applied to the stored
        workload that it was made for.
        """
        same_key = self.database.workloads(workload_key(workload_line(mod)))
        return [(number, line) for number, line in same_key if self._is_same(line, mod)]

    def add(self, mod: tvm.IRModule) -> tuple[int, str]:
        self.database.add_workload(workload_line(mod), lambda line: self._is_same(line, mod))
        return self.find(mod)[0]

    def ranked(
        self, mod: tvm.IRModule, target: Target | None
    ) -> Iterator[tuple[Trial, tvm.IRModule, Schedule]]:
        """Yield the records that serve the target, best first, each with its workload and schedule.

        Only as many traces are replayed as the caller takes.
        """
        found = self.find(mod)
        wanted = None if target is None else as_json(target)
        for trial in self.database.ranked([number for number, _ in found], wanted):
            if target is not None and not stock.can_serve(trial.trace, target):
                continue
            for _, line in found:
                stored = self.module(line)
                try:
                    sch = stock.replay(trial.trace, stored, target or from_record(trial.target) or Target("llvm"))
                except (RuntimeError, ValueError, TypeError):
                    continue
                yield trial, stored, sch
                break


def _record(trial: Trial, mod: tvm.IRModule, sch: Schedule) -> Any:
    target = from_record(trial.target)
    args_info = ms.arg_info.ArgInfo.from_prim_func(sch.mod["main"])
    workload = ms.database.Workload(mod)
    return ms.database.TuningRecord(sch.trace, workload, list(trial.run_secs), target, args_info)


@derived_object
class ApplyHistoryBest(ms.database.PyDatabase):  # type: ignore[misc]
    """A MetaSchedule ``Database`` that answers with the best record for the target asked about.

    Unlike stock's, it opens at once however many records there are, skips damaged lines, and never
    serves a record that the target cannot run. Records committed to it are appended to the folder.
    """

    def __init__(self, db: PathLike) -> None:
        super().__init__()
        self._history = History(db)

    def has_workload(self, mod: tvm.IRModule) -> bool:
        return bool(self._history.find(mod))

    def commit_workload(self, mod: tvm.IRModule) -> Any:
        # TVM also calls this just to look a workload up, so writing waits for the first record.
        found = self._history.find(mod)
        return ms.database.Workload(self._history.module(found[0][1]) if found else mod)

    def commit_tuning_record(self, record: Any) -> None:
        number, _ = self._history.add(record.workload.mod)
        times = tuple(stock.to_json(record.run_secs) or ())
        target = None if record.target is None else as_json(record.target)
        info = record.args_info and [stock.to_json(arg.as_json()) for arg in record.args_info]
        trial = Trial(stock.trace_json(record.trace), times, target, info or None, None)
        self._history.database.append(number, trial)

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        """Return the best records for the current target, or for any if none is current."""
        ranked = self._history.ranked(workload.mod, Target.current())
        return [_record(*found) for found in itertools.islice(ranked, top_k)]

    def get_all_tuning_records(self) -> list[Any]:
        database, records = self._history.database, []
        for key in database.keys():  # noqa: SIM118 (it is no dict)
            for number, line in database.workloads(key):
                mod = self._history.module(line)
                for trial in database.trials(number) if mod is not None else []:
                    if trial.trace is not None:
                        sch = stock.replay(trial.trace, mod, from_record(trial.target) or Target("llvm"))
                        records.append(_record(trial, mod, sch))
        return records

    def query_tuning_record(
        self, mod: tvm.IRModule, target: Target, workload_name: str | None = None
    ) -> Any:
        best = next(self._history.ranked(mod, target), None)
        return None if best is None else _record(*best)

    def query_schedule(
        self, mod: tvm.IRModule, target: Target, workload_name: str | None = None
    ) -> Schedule | None:
        return next((sch for _, _, sch in self._history.ranked(mod, target)), None)

    def query_ir_module(
        self, mod: tvm.IRModule, target: Target, workload_name: str | None = None
    ) -> tvm.IRModule | None:
        sch = self.query_schedule(mod, target)
        return None if sch is None else sch.mod

    def __len__(self) -> int:
        return len(self._history.database)
