"""Has a model's number formats planned, within the time that ``compile`` or ``tune`` can spare."""

import time

from tunebook._check.inputs import Inputs
from tunebook._check.samples import Samples, fitted
from tunebook._compiler.pipeline import has_main
from tunebook._compiler.prepared import Prepared, prepare_again
from tunebook._compiler.signature import signature_of
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._dispatch.lookup import Dispatch
from tunebook._measure.cutouts import CutoutBuilder
from tunebook._measure.forkserver import Forkserver
from tunebook._precision.bench import Build
from tunebook._precision.planner import Planner, Settled
from tunebook._tuning.graph_search import GraphSearch, Narrowed
from tunebook._tuning.settings import Settings

# What compile gives to racing the formats, and to measuring each layer's error.
_RACING_S, _PROBING_S = 20.0, 25.0
# With no samples, and the least in tune.
_QUICK_PROBING_S = 8.0
# Tune gives each of the two this share of its time, and at most this many times as much.
_TIME_SHARE, _MOST_LONGER = 0.12, 8


def settle(
    prepared: Prepared,
    stored: GraphChoices,
    max_error: float,
    samples: Samples,
    dispatch: Dispatch,
    build: Build,
) -> Settled:
    """Plan for ``compile``. With no samples it must stay quick, so it goes by estimated times."""
    planner = Planner(prepared, stored, max_error, _fitted(samples, prepared))
    if samples and planner.is_open and not planner.takes_steps:
        settings = Settings(db="", target=prepared.target)
        with Forkserver() as server:
            builder = CutoutBuilder(settings.measurer(server), dispatch, {})
            planner.race_formats(builder, settings, _RACING_S)
    return planner.settle(
        build, _PROBING_S if samples else _QUICK_PROBING_S, is_timed=bool(samples)
    )


def narrow_for_tuning(
    search: GraphSearch,
    prepared: Prepared,
    deadline: float,
    max_error: float,
    samples: Samples,
    build: Build,
) -> Narrowed:
    """Plan for ``tune``, and store the plan. The schedules are searched afterwards."""
    planner = Planner(prepared, search.stored, max_error, _fitted(samples, prepared))
    share_s = min(_TIME_SHARE * (deadline - time.monotonic()), _MOST_LONGER * _RACING_S)
    if planner.is_open:
        planner.race_formats(search.builder, search.settings, share_s, stores=True)
        # Winograd's form changes a narrow layer's error, so it is chosen before that is measured.
        boldest = planner.boldest()
        search.measure(prepare_again(prepared, boldest), boldest, share_s / 2)
    settled = planner.settle(build, max(share_s, _QUICK_PROBING_S), is_timed=True)
    if settled.record:
        search.stored.store_plan(settled.record)
    known = settled.library.prepared if settled.library else prepared
    return Narrowed(known, settled.plan, settled.precision, settled.warnings)


def _fitted(samples: Samples, prepared: Prepared) -> list[Inputs]:
    if not (samples and has_main((model := prepared.models[0]).mod)):
        return []
    return list(fitted(samples, signature_of(model, prepared.target)).values())
