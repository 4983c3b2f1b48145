"""Ansor's records, with the signatures and the selection rules of TVM 0.19."""

from tunebook.compat.auto_scheduler import dispatcher, measure, measure_record, utils
from tunebook.compat.auto_scheduler.dispatcher import ApplyHistoryBest
from tunebook.compat.auto_scheduler.measure import (
    MeasureErrorNo,
    MeasureInput,
    MeasureResult,
    recover_measure_input,
)
from tunebook.compat.auto_scheduler.measure_record import (
    RecordReader,
    RecordToFile,
    distill_record_file,
    dump_record_to_string,
    load_best,
    load_best_record,
    load_record_from_string,
    load_records,
    save_records,
)
from tunebook.compat.auto_scheduler.utils import calc_workload_dis_factor, decode_workload_key

__all__ = [
    "ApplyHistoryBest",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "RecordReader",
    "RecordToFile",
    "calc_workload_dis_factor",
    "decode_workload_key",
    "dispatcher",
    "distill_record_file",
    "dump_record_to_string",
    "load_best",
    "load_best_record",
    "load_record_from_string",
    "load_records",
    "measure",
    "measure_record",
    "recover_measure_input",
    "save_records",
    "utils",
]
