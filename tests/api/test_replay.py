"""Measuring logs again, and translating those of Ansor and AutoTVM."""

import json
import lzma
from statistics import fmean

import pytest
from tvm_support import (
    HOST,
    SHARED,
    commit_stock_record,
    commit_tiles,
    invoke,
    notes,
    records,
    stock_database,
)

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._records.old_tiles import read_old_record
from tunebook._tvm import targets
from tunebook._tvm.processor import cpu_of

pytestmark = pytest.mark.usefixtures("shared_forkserver")

MOD = named_kernel("matmul:96x128x128")
QUICK = {"threads": 2, "min_repeat_ms": 0.2, "repeat": 3}
LANES = cpu_of(HOST).lanes(4)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ansor(key, splits, seconds=0.5):
    steps = [["SP", 2, 4 * at, extent, lengths, 1] for at, (extent, lengths) in enumerate(splits)]
    task = [json.dumps(key), "llvm -keys=cpu", [8, 64, 64, 0, 0, 0, 0, 0], "", 0, []]
    steps.append(["PR", 2, 0, "auto_unroll_max_step$64"])
    return json.dumps({"i": [task, [[], steps]], "r": [[seconds], 0, 1, 1], "v": "v0.6"})


def autotvm(task, arguments, **knobs):
    entity = [[name, "sp" if isinstance(v, list) else "ot", v] for name, v in knobs.items()]
    config = {"index": 1, "code_hash": None, "entity": entity}
    record = {"input": ["llvm", task, arguments, {}], "config": config, "result": [[0.5], 0, 1, 1]}
    return json.dumps(record | {"version": 0.2, "tvm_version": "0.8"})


def tensor(*shape):
    return ["TENSOR", shape, "float32"]


def spatial(*pairs):
    return [(extent, [1, 1, inner]) for extent, inner in pairs]


def test_a_wrong_ranking_is_corrected_and_the_input_is_left_alone(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    commit_tiles(old, MOD, 0.1, rows=1, vectors=1)
    commit_tiles(old, MOD, 0.2)
    commit_tiles(old, MOD, None, rows=1, vectors=2)
    commit_stock_record(old, MOD, 0.3, targets.resolve("cuda -arch=sm_80"))
    before = snapshot(old)

    # On a busy machine two threads can stall, and a short sample can be mostly a pause.
    options = {"threads": 1, "min_repeat_ms": 20}
    first = tunebook.replay(old, output=new, top=1, **options)
    result = tunebook.replay(old, output=new, **options)

    (kernel,) = result.kernels
    assert (first.measured, result.measured, kernel.records, kernel.failed) == (1, 2, 3, 0)
    assert result.skipped == {"for another kind of target": 1}
    assert (kernel.winner_changed, kernel.correlation, kernel.old_best_s) == (True, -1, 0.1)
    assert (kernel.old_winner[-2:], kernel.new_winner[-2:]) == (":1", ":2")
    assert max(fmean(times) for _, times, _, _ in records(new)) < 0.1
    assert len(stock_database(new)) == 3
    assert tunebook.replay(old, output=new, **options).measured == 0
    assert tunebook.tune(MOD, db=new, trials=2, **options).new_trials == 2
    assert "among the inputs" in invoke("replay", tmp_path, "-o", old, status=1).stderr
    assert snapshot(old) == before


def test_a_replay_with_no_time_says_whether_its_records_failed_now_or_before(tmp_path):
    commit_tiles(tmp_path / "old", MOD, 0.1)
    log = tmp_path / "old/database_tuning_record.json"
    log.write_text(log.read_text().replace('"root"', '"absent"'))
    for cause in ("1 x invalid: ", "all failed in an earlier run"):
        with pytest.raises(tunebook.TunebookError, match=f"no record could be timed:\\s+{cause}"):
            tunebook.replay(log, output=tmp_path / "new", **QUICK)


def test_another_target_gets_its_own_post_processing_and_a_broken_record_is_a_failure(tmp_path):
    commit_stock_record(
        tmp_path / "old", MOD, 0.1, targets.resolve("llvm -mtriple=aarch64-linux-gnu")
    )
    log = tmp_path / "old/database_tuning_record.json"
    record = json.loads(log.read_text())
    steps = record[1][0][0]
    steps[[step[0] for step in steps].index("EnterPostproc") + 1 :] = [["Unroll", ["l2"], [], []]]
    log.write_text(json.dumps(record) + "\n" + json.dumps(record).replace('"C"', '"absent"') + "\n")

    shown = invoke("replay", tmp_path / "old", "-o", tmp_path / "new", "--json").stdout

    assert [json.loads(shown)["kernels"][0][name] for name in ("records", "failed")] == [2, 1]
    ((trace, _, target, _),) = records(tmp_path / "new")
    assert "Parallel" in [step[0] for step in trace[0]]
    assert target["mcpu"] == HOST.attrs["mcpu"]
    assert notes(tmp_path / "new")[1]["reason"].startswith("invalid: ")


CONVOLUTION = "conv2d:1x16x28x64x3x2"
GEOMETRY = [[2, 2], [1, 1, 1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("line", "kernel", "tiles"),
    [
        (ansor(["mm"], [*spatial((96, 3), (128, 32)), (64, [4])]), "matmul:96x128x64", (1, 3, 32)),
        (
            ansor(["b"], [*spatial((5, 1), (9, 3), (32, 8)), (7, [1])]),
            "batch_matmul:5x9x32x7",
            (1, 3, 8),
        ),
        (
            ansor(
                ["h", [1, 28, 28, 16], [3, 3, 16, 64]],
                [*spatial((1, 1), (14, 1), (14, 7), (64, 8)), (3, [1]), (3, [3]), (16, [2])],
            ),
            CONVOLUTION,
            (1, 7, 8),
        ),
        (
            ansor(
                ["h", [1, 16, 28, 28], [64, 16, 3, 3]],
                [*spatial((1, 1), (64, 8), (14, 1), (14, 7)), (16, [2]), (3, [1]), (3, [3])],
            ),
            CONVOLUTION,
            (1, 7, 8),
        ),
        (
            ansor(
                ["h", [1, 2, 28, 28, 8]],
                [
                    *spatial((1, 1), (4, 1), (14, 1), (14, 7), (16, 8)),
                    (16, [2]),
                    (3, [1]),
                    (3, [3]),
                ],
            ),
            CONVOLUTION,
            (1, 7, 8),
        ),
        (
            ansor(
                ["h", [1, 14, 14, 32]],
                [*spatial((1, 1), (14, 1), (14, 2), (32, 16)), (3, [1]), (3, [3])],
            ),
            "depthwise:1x32x14x3x1",
            (16, 2, 1),
        ),
        (
            autotvm(
                "conv2d_NCHWc.x86",
                [tensor(1, 16, 28, 28), tensor(64, 16, 3, 3), *GEOMETRY],
                tile_oc=[-1, 8],
                tile_ow=[-1, 7],
            ),
            CONVOLUTION,
            (1, 7, 8),
        ),
        (
            autotvm(
                "conv2d_nhwc_spatial_pack.arm_cpu",
                [tensor(1, 28, 28, 16), tensor(3, 3, 16, 64), *GEOMETRY],
                tile_co=[8, 8],
                tile_ow=[2, 7],
            ),
            CONVOLUTION,
            (1, 7, 8),
        ),
        (
            autotvm(
                "depthwise_conv2d_NCHWc.x86",
                [tensor(1, 32, 28, 28), tensor(32, 1, 3, 3), *GEOMETRY],
                tile_oc=[-1, 16],
                tile_ow=[-1, 2],
            ),
            "depthwise:1x32x28x3x2",
            (16, 2, 1),
        ),
        (
            autotvm(
                "dense_pack.x86",
                [tensor(96, 64), tensor(128, 64), None],
                tile_y=[-1, 2, 3],
                tile_x=[-1, 1, 32],
            ),
            "matmul:96x128x64",
            (1, 3, 32),
        ),
    ],
)
def test_each_layout_gives_its_kernel_and_tiles_and_a_compile_can_use_them(
    tmp_path, line, kernel, tiles
):
    old = read_old_record(line.encode())
    assert old.kernel() == kernel
    assert (old.tiling.shared[0], old.tiling.rows[0], old.tiling.columns[0]) == tiles
    (tmp_path / "log").write_text(line)
    shown = invoke("compile", kernel, "--from", tmp_path / "log", "-o", tmp_path / "k.so", "--json")
    (choice,) = json.loads(shown.stdout)["kernels"]
    assert (choice["source"], choice["cost_s"]) == ("borrowed", None)
    assert choice["note"].startswith("tiles translated from an A")


def test_old_tiles_are_measured_anew_and_the_rest_is_counted(tmp_path):
    lines = [
        ansor(["mm"], [*spatial((96, rows), (128, 2 * LANES)), (64, [4])], seconds)
        for rows, seconds in ((3, 0.5), (3, 0.6), (4, 0.7))
    ]
    lines += [ansor(["softmax"], [(1000, [10])])]
    lines += [
        ansor(["h"], [*spatial((1, 1), (14, 1), (14, 7), (64, 8)), (3, [1]), (3, [3]), (16, [2])])
    ]
    log = tmp_path / "log.json"
    log.write_text("\n".join(lines))

    shown = invoke("replay", log, "-o", tmp_path / "a").stdout

    assert [(n["point"]["rows"], n["point"]["vectors"]) for n in notes(tmp_path / "a")] == [
        (3, 2),
        (4, 2),
    ]
    assert max(fmean(times) for _, times, _, _ in records(tmp_path / "a")) < 0.1
    assert "were translated" in shown
    assert {line for line in shown.splitlines() if line.startswith("Skipped")} == {
        "Skipped 1 with no tiling of a matmul or a direct 2-D convolution.",
        "Skipped 1 whose kernel is in no --model, and cannot be rebuilt from the log.",
        "Skipped 1 with the same translation as a record that was no slower.",
    }
    found = tunebook.replay(log, output=tmp_path / "a", models=[CONVOLUTION], **QUICK)
    assert (found.measured, sum(found.skipped.values())) == (1, 2)
    with pytest.warns(UserWarning, match="2 trials are translations"):
        tunebook.tune("matmul:96x128x64", db=tmp_path / "b", sources=[log], trials=3, **QUICK)


@pytest.mark.skipif(not SHARED.exists(), reason="the corpus is not here")
def test_every_direct_convolution_in_the_real_resnet_logs_is_read():
    found = {}
    for path in (SHARED / "corpus/ansor/AndrewZhaoLuo__TVM-Sandbox").iterdir():
        old = filter(None, map(read_old_record, lzma.decompress(path.read_bytes()).splitlines()))
        found["NHWC" in path.name] = {
            record.kernel() for record in old if record.operator == "conv2d"
        }
    stages = {64: 56, 128: 28, 256: 14, 512: 7}
    expected = {"conv2d:1x3x224x64x7x2", "conv2d:1x64x56x64x1x1"}
    expected |= {f"conv2d:1x{c}x{size}x{c}x3x1" for c, size in stages.items()}
    expected |= {f"conv2d:1x{c}x{stages[c]}x{2 * c}x{w}x2" for c in (64, 128, 256) for w in (1, 3)}
    assert found[False] == expected
    assert expected - found[True] == {"conv2d:1x128x28x128x3x1", "conv2d:1x256x14x256x3x1"}
