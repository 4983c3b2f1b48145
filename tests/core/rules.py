"""The rules for keys, factors and selection, in the plainest Python. Speed does not matter here."""

import json
import math
from typing import NamedTuple

import numpy as np


class Device(NamedTuple):
    """A target, with what the rules need to know of it written out."""

    name: str  # shared by the spellings of one target
    text: str
    kind: str
    keys: tuple[str, ...]
    model: str = "unknown"


class Trial(NamedTuple):
    key: str
    device: Device
    times: list[float]
    error_no: int
    config: int = 0

    @property
    def cost(self):
        with np.errstate(all="ignore"):
            return float(np.mean(self.times)) if self.times else math.nan

    @property
    def succeeded(self):
        return self.error_no == 0 and self.cost > 0 and all(0 <= t < 1e9 for t in self.times)


def flatten(value):
    return [leaf for item in value for leaf in flatten(item)] if type(value) is list else [value]


def decode(key):
    try:
        value = json.loads(key)
    except ValueError:
        value = None
    return (value[0], tuple(flatten(value[1:]))) if type(value) is list and value else (key, None)


def share(wanted, tuned):
    if not isinstance(wanted, int) or wanted == 0:
        return 1.0 if wanted == tuned else math.inf
    try:
        return math.inf if wanted % tuned else wanted / tuned
    except (TypeError, ArithmeticError):
        return math.inf


def factor(wanted, tuned):
    (name, args), (tuned_name, tuned_args) = decode(wanted), decode(tuned)
    if name != tuned_name or len(args or ()) != len(tuned_args or ()):
        return math.inf
    product = math.prod(map(share, args or (), tuned_args or ()))
    return product if product > 0 else math.inf


def our_ranking(trials, key, device, compatible, any_kind):
    """Return (position, factor) of each trial that answers the query, best first."""
    ranked = []
    for position, trial in enumerate(trials):
        is_exact, scale = decode(trial.key) == decode(key), factor(key, trial.key)
        other_kind = device is not None and trial.device.kind != device.kind
        other_device = device is not None and trial.device.name != device.name
        fits = is_exact or (compatible and scale < math.inf)
        if trial.succeeded and fits and (any_kind or not other_kind):
            order = other_kind, not is_exact, other_device, trial.cost * scale, scale, position
            ranked.append((order, (position, scale)))
    return [answer for _, answer in sorted(ranked)]


def tvm_best_record(trials, key, device, compatible):
    lowest, chosen = 1e30, None
    for position, trial in enumerate(trials):
        scale = 1 if key is None else factor(key, trial.key)
        fits = scale == 1 or (compatible and scale < math.inf)
        of_kind = device is None or trial.device.kind == device.kind
        if trial.error_no == 0 and fits and of_kind and trial.cost * scale < lowest:
            lowest, chosen = trial.cost * scale, position
    return chosen


def tvm_holders(trials, belongs, identity=decode):
    """Return the position of the best trial of each workload, in order of first success."""
    holders = {}
    for position, trial in enumerate(trials):
        if trial.error_no == 0 and belongs(trial.device):
            holder = holders.setdefault(identity(trial.key), position)
            if trial.cost < trials[holder].cost:
                holders[identity(trial.key)] = position
    return holders


def with_key(key):
    return lambda device: key in device.keys


def with_model(model):
    return lambda device: device.model == model != "unknown"


def tvm_history(trials, key, device, compatible, identity=decode):
    for belongs in [with_model(device.model), *map(with_key, device.keys)]:
        holders = tvm_holders(trials, belongs, identity)
        if identity(key) in holders:
            return holders[identity(key)]
        near = [p for p in holders.values() if factor(key, trials[p].key) < math.inf]
        if compatible and near:
            return min(near, key=lambda p: trials[p].cost * factor(key, trials[p].key))
    return None


def tvm_distilled(trials):
    kept = []
    for key in dict.fromkeys(k for t in trials if t.error_no == 0 for k in t.device.keys):
        holders = tvm_holders(trials, with_key(key))
        for name in dict.fromkeys(name for name, _ in holders):
            kept += [position for (named, _), position in holders.items() if named == name]
    return list(dict.fromkeys(kept))


def unflattened(key):
    """AutoTVM's identity of a workload."""
    return repr(json.loads(key))


def tvm_picked(trials):
    levels = [with_key(key) for trial in trials for key in trial.device.keys]
    levels += [with_model(trial.device.model) for trial in trials]
    inputs = [(trial.device.name, unflattened(trial.key), trial.config) for trial in trials]
    winners = {p for level in levels for p in tvm_holders(trials, level, unflattened).values()}
    return sorted({inputs.index(inputs[position]) for position in winners})
