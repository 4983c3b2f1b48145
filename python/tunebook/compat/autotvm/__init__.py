"""AutoTVM's records, with the signatures and the selection rules of TVM 0.19."""

from tunebook.compat.autotvm import measure, record, task
from tunebook.compat.autotvm.measure import MeasureErrorNo, MeasureInput, MeasureResult
from tunebook.compat.autotvm.record import load_from_file, pick_best, split_workload
from tunebook.compat.autotvm.task import ApplyHistoryBest, ConfigEntity

apply_history_best = ApplyHistoryBest

__all__ = [
    "ApplyHistoryBest",
    "ConfigEntity",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "apply_history_best",
    "load_from_file",
    "measure",
    "pick_best",
    "record",
    "split_workload",
    "task",
]
