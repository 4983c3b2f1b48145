"""Measures logged records again, into another database."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Timing
from tunebook._measure.tracker import Tracker
from tunebook._records import choices
from tunebook._records.loading import load
from tunebook._records.records import check_top
from tunebook._records.sources import PathLike, damage, find_sources, require_apart
from tunebook._tuning.settings import Settings
from tunebook._versions import require_compatible_tvm
from tunebook.search._significance import rank_correlation

if TYPE_CHECKING:
    from tunebook._tuning.replay import NewTimes


@dataclass(frozen=True)
class ReplayedKernel:
    """How one kernel's new times compare with its logged ones."""

    name: str
    #: Records with a result in the new database, and how many of them failed there.
    records: int
    failed: int
    #: Whether they are translations of Ansor or AutoTVM tiles, and not the logged schedules.
    translated: bool
    old_best_s: float | None
    new_best_s: float | None
    #: Spearman's, over the records that succeeded both times.
    correlation: float | None
    winner_changed: bool
    #: The old and the new winner, each as FILE:LINE of the input.
    old_winner: str | None
    new_winner: str | None


@dataclass(frozen=True)
class ReplayResult:
    kernels: tuple[ReplayedKernel, ...]
    #: Measurements of this run alone; the rest were in the new database already.
    measured: int
    #: Records that were not measured, for each reason.
    skipped: dict[str, int]
    #: The mean of the kernels' correlations.
    correlation: float | None
    wall_s: float
    warnings: tuple[str, ...]


def replay(
    *paths: PathLike,
    output: PathLike,
    target: Any = None,
    top: int | None = None,
    models: Sequence[Any] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    rewrite: bool = True,
    threads: int | None = None,
    number: int = Timing.number,
    repeat: int = Timing.repeat,
    min_repeat_ms: float = Timing.min_repeat_ms,
    build_timeout_s: float = Timing.build_timeout_s,
    run_timeout_s: float = Timing.run_timeout_s,
    rpc: str | None = None,
    key: str | None = None,
    executor: Executor | None = None,
    strict: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> ReplayResult:
    """Build, check and time every record, or the ``top`` of each workload, into ``output``.

    Ansor and AutoTVM records are translated for the kernels of ``models``, or else for their main
    operation alone. Run again, it goes on. ``progress(done, total)`` is told the records.
    """
    started = time.monotonic()
    require_compatible_tvm()
    if top is not None:
        check_top(top)
    timing = Timing(number, repeat, min_repeat_ms, build_timeout_s, run_timeout_s, False)
    settings = Settings(os.fspath(output), tuner="random", timing=timing, threads=threads)
    settings = replace(settings, target=target, shapes=shapes, dims=dims, rewrite=rewrite)
    settings = replace(settings, tracker=Tracker.chosen(rpc, key), executor=executor)
    sources = find_sources(paths)
    require_apart(output, sources)
    loaded = load(sources, strict=strict)
    with Forkserver() as server:
        from tunebook._tuning.replay import Replay
        from tunebook._tuning.replay_plan import ReplayPlan

        measurer = settings.measurer(server)
        plan = ReplayPlan(loaded, top, list(models), settings, measurer.target)
        if not plan.kernels:
            causes = "; ".join(f"{count} {cause}" for cause, count in plan.skipped.items())
            raise TunebookError(
                f"no record can be replayed here: {causes or 'there are none'}. "
                "`tunebook stats` shows what the logs hold; Ansor and AutoTVM records need "
                "--model."
            )
        work = Replay(plan, settings, measurer, progress)
        kernels = [_report(name, results) for name, results in work.run()]
    if not any(kernel.new_best_s for kernel in kernels):
        common = (work.loop.failures + work.skipped).most_common(3)
        causes = "".join(f"\n  {count} x {cause}" for cause, count in common)
        raise TunebookError(f"no record could be timed:{causes or ' all failed in an earlier run'}")
    # Without the choices that they were made for, the new records would fit no model.
    choices.add(Path(settings.db), choices.merged(choices.files_at(s.path for s in sources)))
    known = [kernel.correlation for kernel in kernels if kernel.correlation is not None]
    return ReplayResult(
        kernels=tuple(kernels),
        measured=work.loop.trials,
        skipped=dict(plan.skipped + work.skipped),
        correlation=fmean(known) if known else None,
        wall_s=time.monotonic() - started,
        warnings=(
            *damage(*loaded.bad_lines()),
            *work.loop.warnings,
            *work.warnings,
            *measurer.warnings,
        ),
    )


def _report(name: str, results: "NewTimes") -> ReplayedKernel:
    old = min(((r.old_s, at) for at, (r, _) in enumerate(results) if r.old_s), default=None)
    new = min(((new_s, at) for at, (_, new_s) in enumerate(results) if new_s), default=None)
    both = [(record.old_s, new_s) for record, new_s in results if record.old_s and new_s]
    return ReplayedKernel(
        name=name,
        records=len(results),
        failed=sum(new_s is None for _, new_s in results),
        translated=any(record.is_translated for record, _ in results),
        old_best_s=old and old[0],
        new_best_s=new and new[0],
        correlation=rank_correlation((a for a, _ in both), (b for _, b in both)),
        winner_changed=(old and old[1]) != (new and new[1]),
        old_winner=old and results[old[1]][0].place,
        new_winner=new and results[new[1]][0].place,
    )
