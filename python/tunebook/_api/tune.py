"""Tunes models into a database."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any

from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Timing
from tunebook._measure.tracker import Tracker
from tunebook._precision.budget import read_budget
from tunebook._records.sources import as_paths
from tunebook._tuning.results import TuneResult
from tunebook._tuning.settings import Settings
from tunebook._versions import require_compatible_tvm
from tunebook.search import RankModel, Scheduler, Tuner

if TYPE_CHECKING:
    from tunebook._check.samples import GivenInputs
    from tunebook._tuning.graph_search import Narrowing

Space = Callable[..., Any]


def tune(
    mod: Any,
    *,
    db: str | os.PathLike[str],
    sources: Iterable[str | os.PathLike[str]] = (),
    time_s: float | None = None,
    trials: int | None = None,
    space: Space | Sequence[Space] | None = None,
    tuner: str | type[Tuner] = "auto",
    tuner_options: Mapping[str, Any] | None = None,
    rank_model: RankModel | str | os.PathLike[str] | None = None,
    early_stopping: int | None = None,
    scheduler: Scheduler | str = "default",
    target: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    rewrite: bool = True,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    threads: int | None = None,
    pvalue: float = 0.05,
    number: int = Timing.number,
    repeat: int = Timing.repeat,
    min_repeat_ms: float = Timing.min_repeat_ms,
    build_timeout_s: float = Timing.build_timeout_s,
    run_timeout_s: float = Timing.run_timeout_s,
    rpc: str | None = None,
    key: str | None = None,
    executor: Executor | None = None,
    progress: Callable[[TuneResult], None] | None = None,
    max_error: float | str | None = None,
    inputs: "GivenInputs" = None,
) -> TuneResult:
    """Tune a model, or a list of models, into the database folder ``db``, or go on tuning.

    A model is an ``IRModule``, a ``PrimFunc``, an ONNX model, the path of a file that holds one, or
    a name such as ``"matmul:128x768x768"``. Tuning ends after ``time_s`` seconds, or once the
    database holds ``trials`` of our trials for these kernels; with neither, after two minutes.
    ``sources`` are logs of any format to start from. Candidates are timed here, or on the devices
    that the tracker at ``rpc`` has under ``key``, and built here or on ``executor``. ``progress``
    is called with the result so far, and may raise ``StopIteration`` to end the search.

    ``space`` is a function ``(sch)`` or ``(sch, knobs)`` that schedules a kernel, or a list of
    them. Its samples and its ``Knobs`` are then searched, in place of tunebook's own sketches.
    ``tuner`` is a name, or a subclass of ``search.Tuner``.

    A dimension that ``dims`` or ``shapes`` gives a range is tuned at the ``sizes`` given for it, or
    else at two sizes inside the range.

    With ``max_error`` and real ``inputs``, as ``compile`` takes them, the layers' number formats
    are searched first. ``compile`` repeats that plan, given ``db`` and the same ``max_error``.
    """
    if isinstance(rank_model, str | os.PathLike):
        rank_model = RankModel.load(rank_model)
    if isinstance(scheduler, str):
        try:
            scheduler = Scheduler(scheduler)
        except ValueError as error:
            raise TunebookError(str(error)) from None
    spaces: Any = space if isinstance(space, list | tuple) else [] if space is None else [space]
    if space is not None and not spaces:
        raise TunebookError("the list of spaces is empty")
    settings = Settings(
        space=spaces,
        db=db,
        sources=as_paths(sources),
        time_s=time_s,
        trials=trials,
        tuner=tuner,
        tuner_options=tuner_options or {},
        rank_model=rank_model,
        early_stopping=early_stopping,
        scheduler=scheduler,
        target=target,
        shapes=shapes,
        dims=dims,
        sizes=sizes,
        rewrite=rewrite,
        only=only,
        skip=skip,
        seed=seed,
        threads=threads,
        pvalue=pvalue,
        timing=Timing(number, repeat, min_repeat_ms, build_timeout_s, run_timeout_s),
        tracker=Tracker.chosen(rpc, key),
        executor=executor,
    )
    models = list(mod) if isinstance(mod, list | tuple) else [mod]
    budget = None if max_error is None else read_budget(max_error)
    result = tune_models(models, settings, time.monotonic(), progress, budget, inputs)
    for message in result.warnings:
        warnings.warn(message, stacklevel=2)
    return result


def tune_models(
    models: list[Any],
    settings: Settings,
    started: float,
    progress: Callable[[TuneResult], None] | None,
    max_error: float | None = None,
    inputs: "GivenInputs" = None,
) -> TuneResult:
    """Tune, counting the time from ``started`` on the monotonic clock."""
    require_compatible_tvm()
    if max_error is None and inputs is not None:
        raise TunebookError("tune needs --inputs only to measure errors; give --max-error too")
    if max_error is not None and len(models) > 1:
        raise TunebookError("--max-error plans one model at a time; tune each in turn")
    if settings.tracker:
        settings.tracker.require_listening()
    with Forkserver() as server:
        # Imported only now, so that this process and the workers' load TVM at the same time.
        from tunebook._tuning.run import run_tuning

        narrowing = None if max_error is None else _narrowing(max_error, inputs)
        measurer = settings.measurer(server, settings.deadline(started))
        return run_tuning(models, settings, measurer, started, progress, narrowing)


def _narrowing(max_error: float, inputs: "GivenInputs") -> "Narrowing":
    from tunebook._api.compile import build_prepared
    from tunebook._api.precision import narrow_for_tuning
    from tunebook._check.samples import read_samples
    from tunebook._dispatch.lookup import Dispatch

    # No schedule changes a plan's error, so its libraries take the defaults.
    build = partial(build_prepared, dispatch=Dispatch(None, (), borrows=False))
    return partial(
        narrow_for_tuning, max_error=max_error, samples=read_samples(inputs), build=build
    )
