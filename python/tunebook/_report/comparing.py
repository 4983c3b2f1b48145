"""Compares the best times of two logs, kernel by kernel."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records.counting import by_workload
from tunebook._records.loading import Loaded, WorkloadStats, load
from tunebook._records.sources import PathLike, damage, find_sources
from tunebook._report.annotations import read_annotations

_VERDICTS = ("broken", "slower", "faster", "fixed", "same", "removed", "added")
_progress = logging.getLogger("tunebook.progress")


@dataclass(frozen=True)
class Change:
    name: str
    workload: str
    #: The later log's target, unless only the earlier has the kernel.
    target: str
    before_s: float | None
    after_s: float | None
    #: After over before: above 1 is slower.
    ratio: float | None
    #: slower, faster, same, broken (now has only failures), fixed, removed or added.
    verdict: str


@dataclass(frozen=True)
class Diff:
    #: The worst first.
    kernels: tuple[Change, ...]
    #: Those that are slower or broken.
    regressions: int
    #: The geometric mean of the ratios; None if no kernel has a time in both logs.
    ratio: float | None
    warnings: tuple[str, ...]


def diff(
    before: PathLike, after: PathLike, *, threshold: float = 0.05, strict: bool = False
) -> Diff:
    """Compare each kernel's best stored time. A change within ``threshold`` counts as none.

    Kernels are paired by workload and target, or by workload alone where each log has it for one
    target, so two machines can be compared too.
    """
    if not threshold >= 0:
        raise TunebookError(f"threshold must not be negative: {threshold}")
    logs = []
    for path in (before, after):
        _progress.info("reading %s", path)
        logs.append(load(find_sources([path]), top=0, strict=strict))
    names = {
        key: label.name
        for loaded in logs
        for key, label in read_annotations(loaded, by_row=False).labels.items()
    }
    old, new = map(_by_kernel, logs)
    changes, crossed = [], 0
    for kernel in old | new:
        olds, news = old.get(kernel, {}), new.get(kernel, {})
        pairs = [(olds.get(target), news.get(target)) for target in olds | news]
        if len(olds) == len(news) == 1 < len(pairs):
            pairs, crossed = [(pairs[0][0], pairs[1][1])], crossed + 1
        changes += [_change(*pair, names, threshold) for pair in pairs]
    changes.sort(key=lambda c: (_VERDICTS.index(c.verdict), -abs(math.log(c.ratio or 1))))
    logarithms = [math.log(change.ratio) for change in changes if change.ratio]
    warnings = [message for loaded in logs for message in damage(*loaded.bad_lines())]
    if crossed:
        warnings.append(f"{crossed} of the kernels are compared across two targets")
    return Diff(
        kernels=tuple(changes),
        regressions=sum(change.verdict in ("slower", "broken") for change in changes),
        ratio=math.exp(fmean(logarithms)) if logarithms else None,
        warnings=tuple(warnings),
    )


def _by_kernel(loaded: Loaded) -> dict[object, dict[str, WorkloadStats]]:
    kernels: dict[object, dict[str, WorkloadStats]] = defaultdict(dict)
    for entry in by_workload(loaded):
        kernels[entry.format, _core.decode_workload_key(entry.workload)][entry.target] = entry
    return kernels


def _change(
    old: WorkloadStats | None, new: WorkloadStats | None, names: dict[str, str], threshold: float
) -> Change:
    before_s, after_s = (entry.best_s if entry else None for entry in (old, new))
    ratio = None
    if old is None or new is None:
        verdict = "added" if old is None else "removed"
    elif before_s and after_s:
        ratio = min(max(after_s / before_s, 1e-300), 1e300)
        is_same = 1 / (1 + threshold) <= ratio <= 1 + threshold
        verdict = "same" if is_same else "slower" if ratio > 1 else "faster"
    else:
        verdict = "broken" if before_s else "fixed" if after_s else "same"
    entry = new or old
    assert entry is not None
    name = names.get(entry.workload, entry.workload)
    return Change(name, entry.workload, entry.target, before_s, after_s, ratio, verdict)
