"""Strategies for trials, and their lines in each format."""

import base64
import json
import math

from core.rules import Device, Trial
from hypothesis import strategies as st

DEVICES = [
    Device("plain", "llvm", "llvm", ("cpu",)),
    Device("plain", "llvm -keys=cpu -link-params=0 ", "llvm", ("cpu",)),
    Device("skylake", "llvm -mcpu=skylake", "llvm", ("cpu",)),
    Device("pi", "llvm -device=arm_cpu -model=pi", "llvm", ("arm_cpu", "cpu"), "pi"),
    Device("v100", "cuda -model=v100", "cuda", ("cuda", "gpu"), "v100"),
    Device("t4", "cuda -keys=cuda,gpu -model=t4", "cuda", ("cuda", "gpu"), "t4"),
    Device("metal", "metal", "metal", ("metal", "gpu")),
]
devices = st.sampled_from(DEVICES)

# Few values, so that keys are often equal or compatible and costs often tie.
KEYS = [json.dumps(["f", rows, columns]) for rows in (2, 4, 8) for columns in (1, 2)]
KEYS += ['["f", [4, 2]]', '["f", 3, 2]', '["g", 4, 2]', '["f", 4, 2, "int8"]']
keys = st.sampled_from(KEYS)
usual_times = st.lists(st.sampled_from([0.25, 0.5, 1.0, 2.0]), min_size=1, max_size=2)
odd_times = st.sampled_from([[], [0.0], [-1.0], [1e10], [1e30], [math.nan], [math.inf], [3, -1]])
trials = st.builds(
    Trial,
    keys,
    devices,
    st.one_of(usual_times, usual_times.map(list), usual_times.map(list), odd_times),
    st.sampled_from([0, 0, 0, 0, 4]),
    st.integers(0, 1),
)
logs = st.lists(trials, min_size=8, max_size=30)


def ansor(trial, stamp=0):
    task = [trial.key, trial.device.text, [2, 64, 64, 0, 0, 0, 0, 0], "", 2, []]
    steps = [["SP", 2, 0, 512, [trial.config, 1], 1], ["PR", stamp, 0, "auto_unroll_max_step$16"]]
    return {"i": [task, [[], steps]], "r": [trial.times, trial.error_no, 1.5, stamp], "v": "v0.6"}


def autotvm(trial, stamp=0):
    name, *args = json.loads(trial.key)
    knobs = [["tile", "sp", [-1, trial.config]], ["unroll", "ot", True]]
    return {
        "input": [trial.device.text, name, args, {}],
        "config": {"index": trial.config, "code_hash": None, "entity": knobs},
        "result": [trial.times, trial.error_no, 1.5, stamp],
        "version": 0.2,
        "tvm_version": "0.8.dev0",
    }


def old_autotvm(trial, stamp=0):
    workload = json.loads(trial.key)
    config = {"i": trial.config, "t": "direct", "c": None, "e": [["tile", "sp", [-1, 4]]]}
    return {
        "i": [trial.device.text, "topi_nn", workload[1:], {}, workload, config],
        "r": [trial.times, trial.error_no, 1.5, stamp],
        "v": 0.1,
    }


def meta_schedule(trial, stamp=0):
    trace = [
        [["GetSBlock", [], ["C", "main"], ["b0"]], ["Split", ["l1"], [1, 0], []]],
        [[0, stamp]],
    ]
    target = {"kind": trial.device.kind, "keys": trial.device.keys, "tag": ""}
    return [0, [trace, trial.times, target, [["TENSOR", "float32", [8, 4]]]]]


def workload_line():
    """The smallest MetaSchedule workload: a module with no function."""
    nodes = [{"type_key": ""}, {"type_key": "IRModule", "attrs": {"functions": "2"}}]
    graph = json.dumps({"root": 1, "nodes": [*nodes, {"type_key": "Map"}]}).encode()
    return json.dumps(["1", base64.b64encode(len(graph).to_bytes(8, "little") + graph).decode()])


def lines(log, form):
    """Each line is stamped with its position, so that no two are alike."""
    return [json.dumps(form(trial, position)) + "\n" for position, trial in enumerate(log)]


def write(path, log, form):
    path.write_text("".join(lines(log, form)))
    return path
