"""Tuners for any space of knobs. They know nothing of TVM.

A space is a dict from each knob's name to its values, ordered so that neighbours behave alike. A
knob whose values are tuples with one product is a tiling: a step then moves one prime factor from
one level to another.
"""

import inspect as _inspect
from collections.abc import Callable as _Callable
from collections.abc import Iterable as _Iterable
from typing import Any as _Any

from tunebook.search._auto import Auto as _Auto
from tunebook.search._boosted import Boosted as _Boosted
from tunebook.search._droplet import Droplet as _Droplet
from tunebook.search._ga_dqn import GaDqn as _GaDqn
from tunebook.search._genetic import Genetic as _Genetic
from tunebook.search._rank_model import RankModel
from tunebook.search._round import Round as _Round
from tunebook.search._scheduler import Scheduler, TaskHistory
from tunebook.search._space import Knobs as _Knobs
from tunebook.search._space import Point as _Point
from tunebook.search._tuner import Cost as _Cost
from tunebook.search._tuner import Found, Tuner
from tunebook.search._tuner import Grid as _Grid
from tunebook.search._tuner import Random as _Random

__all__ = ["Found", "RankModel", "Scheduler", "TaskHistory", "Tuner", "create", "minimize"]

_TUNERS: dict[str, type[Tuner]] = {
    "auto": _Auto,
    "droplet": _Droplet,
    "ga-dqn": _GaDqn,
    "round": _Round,
    "xgb": _Boosted,
    "ga": _Genetic,
    "random": _Random,
    "grid": _Grid,
}


def create(
    name: str | type[Tuner],
    knobs: _Knobs,
    *,
    trials: int | None = None,
    seed: int = 0,
    allowed: _Callable[[_Point], bool] | None = None,
    **options: _Any,
) -> Tuner:
    """Return a tuner to drive by hand. ``name`` may also be a subclass of ``Tuner``.

    ``allowed`` rules points out at no cost in trials. Every tuner takes the options ``start``
    (points to try first), ``time_s``, ``early_stopping`` (trials without a gain) and ``callbacks``,
    each called as ``callback(tuner, points, costs)`` and free to raise ``StopIteration``.

    >>> tuner = create("droplet", {"x": range(100)}, trials=60)
    >>> while points := tuner.ask(4):
    ...     tuner.tell(points, [1 + abs(point["x"] - 40) for point in points])
    >>> tuner.best.point
    {'x': 40}
    """
    return _class_of(name, options)(knobs, trials=trials, seed=seed, allowed=allowed, **options)


def _class_of(name: str | type[Tuner], options: _Iterable[str]) -> type[Tuner]:
    """Return a tuner's class, if it has all these options."""
    tuner = _TUNERS.get(name) if isinstance(name, str) else name
    if not isinstance(tuner, type) or not issubclass(tuner, Tuner):
        choices = f"{', '.join(_TUNERS)}, or a subclass of Tuner"
        raise ValueError(f"there is no tuner {name!r}; choose one of {choices}")
    known = {
        option
        for kind in tuner.__mro__
        if issubclass(kind, Tuner)
        for option, parameter in list(_inspect.signature(kind).parameters.items())[1:]
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }
    if unknown := sorted(set(options) - known):
        name = name if isinstance(name, str) else name.__name__
        raise ValueError(f"{name} has no option {unknown[0]!r}; it has {', '.join(sorted(known))}")
    return tuner


def minimize(
    cost: _Callable[[_Point], _Cost],
    knobs: _Knobs,
    *,
    tuner: str | type[Tuner] = "auto",
    trials: int | None = 100,
    seed: int = 0,
    allowed: _Callable[[_Point], bool] | None = None,
    **options: _Any,
) -> Found:
    """Search for the point of lowest cost, calling ``cost`` at most ``trials`` times.

    ``cost`` returns a number, a list of samples, or None for a point that fails.

    >>> minimize(lambda point: point["x"] / point["y"], {"x": [1, 2, 4], "y": [8, 16]}).point
    {'x': 1, 'y': 16}
    """
    searcher = create(tuner, knobs, trials=trials, seed=seed, allowed=allowed, **options)
    while points := searcher.ask():
        searcher.tell(points, [cost(dict(points[0]))])
    return searcher.best
