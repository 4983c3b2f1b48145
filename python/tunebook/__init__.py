"""Fast schedules for Apache TVM models, and one tool for every TVM tuning log."""

import importlib
from typing import TYPE_CHECKING, Any

from tunebook._core import __version__
from tunebook._errors import RecordError, TunebookError

if TYPE_CHECKING:
    from tunebook import search
    from tunebook._api.compile import compile
    from tunebook._api.migrate import migrate
    from tunebook._api.plan import plan
    from tunebook._api.prepare import prepare
    from tunebook._api.replay import replay
    from tunebook._api.report import report
    from tunebook._api.train import train
    from tunebook._api.tune import tune
    from tunebook._dispatch.apply_history_best import ApplyHistoryBest
    from tunebook._generation.generator import Generator
    from tunebook._records.counting import stats
    from tunebook._records.exporting import export
    from tunebook._records.records import Record, Records, read
    from tunebook._records.repairing import repair
    from tunebook._records.rewriting import distill, merge, split
    from tunebook._report.comparing import diff
    from tunebook._runtime.model import load
    from tunebook._schedules.knobs import Knobs
    from tunebook._tuning.results import KernelResult, TuneResult

# Names load on first use: TVM takes seconds to import, and a log command must start at once.
_HOMES: dict[str, str] = {
    "ApplyHistoryBest": "tunebook._dispatch.apply_history_best",
    "Generator": "tunebook._generation.generator",
    "KernelResult": "tunebook._tuning.results",
    "Knobs": "tunebook._schedules.knobs",
    "TuneResult": "tunebook._tuning.results",
    "compile": "tunebook._api.compile",
    "load": "tunebook._runtime.model",
    "prepare": "tunebook._api.prepare",
    "tune": "tunebook._api.tune",
    "migrate": "tunebook._api.migrate",
    "plan": "tunebook._api.plan",
    "replay": "tunebook._api.replay",
    "train": "tunebook._api.train",
    "stats": "tunebook._records.counting",
    "distill": "tunebook._records.rewriting",
    "merge": "tunebook._records.rewriting",
    "split": "tunebook._records.rewriting",
    "export": "tunebook._records.exporting",
    "Record": "tunebook._records.records",
    "Records": "tunebook._records.records",
    "read": "tunebook._records.records",
    "repair": "tunebook._records.repairing",
    "diff": "tunebook._report.comparing",
    "report": "tunebook._api.report",
}

__all__ = [
    "ApplyHistoryBest",
    "Generator",
    "KernelResult",
    "Knobs",
    "Record",
    "RecordError",
    "Records",
    "TuneResult",
    "TunebookError",
    "__version__",
    "compile",
    "diff",
    "distill",
    "export",
    "load",
    "merge",
    "migrate",
    "plan",
    "prepare",
    "read",
    "repair",
    "replay",
    "report",
    "search",
    "split",
    "stats",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name in ("compat", "search"):
        return importlib.import_module(f"tunebook.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tunebook' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
