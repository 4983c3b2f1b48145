"""Our lookup as a MetaSchedule database, for users' own pipelines."""

import itertools
from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, Trace
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tunebook._dispatch.lookup import Answer, Dispatch
from tunebook._errors import TunebookError
from tunebook._records.database import Trial, target_rank
from tunebook._records.sources import PathLike
from tunebook._tvm import meta_schedule, targets
from tunebook._tvm.messages import reason
from tunebook._tvm.workloads import normalize


def _record(answer: Answer, target: Target | None) -> Any:
    """Convert an answer to TVM's ``TuningRecord``. Only an exact record has times."""
    times = None
    if answer.trial is not None:
        times, target = list(answer.trial.run_secs), targets.from_record(answer.trial.target)
    args_info = ms.arg_info.ArgInfo.from_prim_func(answer.schedule.mod["main"])
    workload = ms.database.Workload(answer.workload)
    return ms.database.TuningRecord(answer.schedule.trace, workload, times, target, args_info)


@derived_object
class ApplyHistoryBest(ms.database.PyDatabase):  # type: ignore[misc]
    """A MetaSchedule ``Database`` that returns the best record for the requested target.

    Unlike TVM's ``JSONDatabase``, it opens at once however many records there are, skips damaged
    lines, and never returns a record that the target cannot run. Records committed to it are
    appended to the folder. ``sources`` are further logs to read. With ``include_compatible``, a
    kernel that has no record borrows a schedule.
    """

    def __init__(
        self, db: PathLike, include_compatible: bool = False, *, sources: Iterable[PathLike] = ()
    ) -> None:
        super().__init__()
        self._dispatch = Dispatch(db, sources, include_compatible)
        assert self._dispatch.history is not None
        self._history = self._dispatch.history
        self._pins: list[tuple[Target | None, tvm.IRModule, Trace]] = []

    def update(self, target: targets.TargetLike, workload: Any, schedule: Any) -> None:
        """Pin a ``Schedule``, ``Trace`` or ``TuningRecord`` for a kernel, ahead of every record.

        A target of None stands for any. Pins are not written to the database.
        """
        mod, trace = normalize(workload), getattr(schedule, "trace", schedule)
        if not isinstance(trace, Trace):
            raise TunebookError(f"cannot pin a {type(schedule).__name__}: it has no trace")
        try:
            trace.apply_to_schedule(Schedule(mod), remove_postproc=False)
        except (RuntimeError, ValueError, TypeError) as error:
            raise TunebookError(f"the schedule is not of this kernel: {reason(error)}") from error
        self._pins.insert(0, (None if target is None else targets.resolve(target), mod, trace))

    def _answer(self, mod: tvm.IRModule, target: Target) -> Answer | None:
        mod = normalize(mod)
        for pinned, workload, trace in self._pins:
            is_for = pinned is None or target_rank(str(pinned), str(target)) == 0
            if is_for and tvm_ffi.structural_equal(workload, mod):
                sch = Schedule(workload)
                trace.apply_to_schedule(sch, remove_postproc=False)
                return Answer(workload, sch)
        answer = self._dispatch.answer(mod, target)
        return None if isinstance(answer, str) else answer

    def has_workload(self, mod: tvm.IRModule) -> bool:
        return bool(self._history.find(mod))

    def commit_workload(self, mod: tvm.IRModule) -> Any:
        # TVM also calls this just to look a workload up, so writing waits for the first record.
        found = self._history.find(mod)
        return ms.database.Workload(self._history.module(found[0][1]) if found else mod)

    def commit_tuning_record(self, record: Any) -> None:
        number, _ = self._history.add(record.workload.mod)
        times = tuple(meta_schedule.to_json(record.run_secs) or ())
        target = None if record.target is None else targets.as_json(record.target)
        info = record.args_info and [
            meta_schedule.to_json(arg.as_json()) for arg in record.args_info
        ]
        trial = Trial(meta_schedule.trace_json(record.trace), times, target, info or None, None)
        self._history.database.append(number, trial)

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        """Return the best records for the current target, or for any if none is current."""
        ranked = self._history.exact(workload.mod, Target.current())
        best = itertools.islice(ranked, top_k)
        return [_record(Answer(e.workload, e.schedule, e.trial), None) for e in best]

    def get_all_tuning_records(self) -> list[Any]:
        database, records = self._history.database, []
        for key in database.keys():  # noqa: SIM118 (it is no dict)
            for number, line in database.workloads(key):
                mod = self._history.module(line)
                for trial in database.trials(number) if mod is not None else []:
                    if trial.trace is not None:
                        target = targets.from_record(trial.target) or Target("llvm")
                        sch = meta_schedule.replay(trial.trace, mod, target)
                        records.append(_record(Answer(mod, sch, trial), None))
        return records

    def query_tuning_record(
        self, mod: tvm.IRModule, target: Target, workload_name: str | None = None
    ) -> Any:
        answer = self._answer(mod, target)
        return None if answer is None else _record(answer, target)

    def query_schedule(
        self, mod: tvm.IRModule, target: Target, workload_name: str | None = None
    ) -> Schedule | None:
        answer = self._answer(mod, target)
        return None if answer is None else answer.schedule

    def query_ir_module(
        self, mod: tvm.IRModule, target: Target, workload_name: str | None = None
    ) -> tvm.IRModule | None:
        sch = self.query_schedule(mod, target)
        return None if sch is None else sch.mod

    def __len__(self) -> int:
        return len(self._history.database)
