"""Small logs of every format, for the tests of the log engine."""

import json
import lzma
from pathlib import Path

import pytest
from click.testing import CliRunner

from tunebook._cli import main

SHARED = Path(__file__).resolve().parents[3] / "shared"
needs_corpus = pytest.mark.skipif(
    not (SHARED / "corpus").is_dir(), reason="the corpus of real logs is not in ../shared"
)

# Saved by TVM 0.27: matmuls of size 32 and 64, and an addition. Each has a block named C.
MATMUL_32, MATMUL_64, ADD = (
    lzma.decompress((Path(__file__).parent / "data/workloads.json.xz").read_bytes())
    .decode()
    .splitlines()
)
LLVM = {"kind": "llvm", "keys": ["cpu"], "mcpu": "skylake", "tag": ""}
CUDA = {"kind": "cuda", "keys": ["cuda", "gpu"], "arch": "sm_80"}


def ansor(key=("f", 8), cost=1.0, target="llvm", error=0, tile=4):
    task = [json.dumps(key), target, [2, 64, 64, 0, 0, 0, 0, 0], "", 1, []]
    steps = [["SP", 2, 0, 8, [tile], 1], ["PR", 2, 0, "auto_unroll_max_step$16"]]
    costs = cost if isinstance(cost, list) else [cost]
    return json.dumps({"i": [task, [[], steps]], "r": [costs, error, 0.5, 1700000000], "v": "v0.6"})


def autotvm(args=(8,), cost=1.0, target="llvm", error=0):
    config = {"index": 3, "code_hash": None, "entity": [["tile", "sp", [-1, 4]]]}
    result = [[cost], error, 0.5, 1700000000.25]
    record = {"input": [target, "dense", args, {}], "config": config, "result": result}
    return json.dumps(record | {"version": 0.2, "tvm_version": "0.19.0"})


def old_autotvm(workload=("conv", 8), cost=1.0):
    config = {"i": 3, "t": "direct", "c": None, "e": [["tile", "sp", [2, 4]]]}
    task = ["llvm -target=armv7a-linux", "topi_conv", [8], {}, workload, config]
    return json.dumps({"i": task, "r": [[cost], 0, 0.5, 1500000000.5], "v": 0.1})


def trace(tile=4):
    return [
        [
            ["GetSBlock", [], ["C", "main"], ["b0"]],
            ["Annotate", ["b0", tile], ["tile"], []],
        ],
        [],
    ]


def meta(number=0, cost=1.0, target=LLVM, tile=4):
    args = [["TENSOR", "float32", [32, 32]]]
    return json.dumps([number, [trace(tile), [cost], target, args]], separators=(",", ":"))


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def database(folder, workloads, records):
    write(folder / "database_workload.json", *workloads)
    write(folder / "database_tuning_record.json", *records)
    return folder


def run(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def run_json(*args):
    result = run(*args, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)
