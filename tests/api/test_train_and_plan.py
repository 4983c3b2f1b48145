"""The commands that serve the tuners: train, with the tuner round, and plan."""

import json
import random

import pytest
from tvm_support import HOST, commit_stock_record, commit_tiles, invoke, notes

import tunebook
from tunebook._compiler.frontend.named import named_kernel

pytestmark = pytest.mark.usefixtures("shared_forkserver")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Logs in which a tile of three rows is always the fastest."""
    folder = tmp_path_factory.mktemp("train")
    for spec in ("matmul:48x64x32", "matmul:96x128x64", "matmul:60x64x48"):
        for rows in range(1, 7):
            commit_tiles(folder / "db", named_kernel(spec), 1 + abs(rows - 3), rows=rows, vectors=2)
    shown = invoke("train", folder / "db", "-o", folder / "rank.json", "--json").stdout
    return folder, json.loads(shown)


def test_a_model_trained_on_other_shapes_leads_the_search(trained, tmp_path):
    folder, report = trained
    assert (report["records"], report["families"]) == (18, {"tiles/matmul": 18})
    assert (report["quality"]["workloads"], report["quality"]["top_1"]) == (3, 1)

    command = ["tune", "matmul:72x96x40", "softmax:4x16", "--db", tmp_path, "--trials", 8, "--json"]
    options = ["--tuner", "round", "--rank-model", folder / "rank.json", "--round-trials", 3]
    options += ["--scheduler", "round-robin"]
    result = json.loads(invoke(*command, *options).stdout)

    ranked = [note for note in notes(tmp_path) if note["origin"] == "round"]
    assert [note["point"]["rows"] for note in ranked] == [3] * len(ranked)
    assert [note["rank"] for note in ranked] == sorted(note["rank"] for note in ranked)
    assert result["warnings"] == [
        "the rank model does not cover softmax:4x16; auto tunes them instead"
    ]
    assert (result["trials"], result["kernels"][0]["trials"]) == (8, len(ranked) + 1)
    assert len(ranked) >= 3


def test_round_keeps_the_best_of_each_group(trained, tmp_path):
    options = {"key": "rows", "groups": 3, "top": 2, "candidates": 500}
    result = tunebook.tune(
        "matmul:72x96x40",
        db=tmp_path,
        tuner="round",
        rank_model=trained[0] / "rank.json",
        tuner_options=options,
    )
    assert len(result.kernels[0].groups) == 3
    assert "3" in result.kernels[0].groups
    assert result.trials <= 7


def test_stocks_records_train_too_and_useless_input_is_named(tmp_path):
    for seed in range(1, 5):
        commit_stock_record(
            tmp_path / "db",
            named_kernel("matmul:16x16x16"),
            random.Random(seed).random(),
            seed=seed,
        )
    (family,) = tunebook.train(tmp_path / "db", output=tmp_path / "m").families
    assert family.startswith("stock/")
    tunebook.tune(
        "matmul:32x16x8", db=tmp_path / "new", tuner="round", rank_model=tmp_path / "m", trials=2
    )
    assert notes(tmp_path / "new")[1]["sketch"] == family.replace("stock/", "trace-")

    log = tmp_path / "db/database_tuning_record.json"
    assert "it is a part of a database" in invoke("train", log, "-o", log, status=1).stderr
    (tmp_path / "db/database_workload.json").unlink()
    assert "no workload file: 4" in invoke("train", log, "-o", tmp_path / "m", status=1).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record[2].update(kind="gone"), "has a target that this TVM cannot read"),
        (lambda record: record[0][0].clear(), "has an empty trace"),
        (lambda record: record[0][1].insert(0, [999, 0]), "has a damaged trace"),
    ],
)
def test_train_says_why_it_cannot_use_a_record(tmp_path, change, cause):
    commit_tiles(tmp_path / "db", named_kernel("matmul:48x64x32"), 1.0)
    log = tmp_path / "db/database_tuning_record.json"
    change((record := json.loads(log.read_text()))[1])
    log.write_text(json.dumps(record) + "\n")
    with pytest.raises(tunebook.TunebookError, match=f"no record can train a model .*{cause}: 1"):
        tunebook.train(log, output=tmp_path / "m")


def test_plan_reads_a_folder_for_each_round_in_numeric_order(tmp_path):
    histories = {"A": [10, 8, 8, 8, 8], "B": [6, 6, 7, 5, 5], "C": [20] * 5, "D": [9, 9, 4, 4, 4]}
    histories["E"] = [3, 3, None, 3, 3]
    specs = {name: f"softmax:2x{8 + at}" for at, name in enumerate(histories)}
    for name, history in histories.items():
        for number, seconds in enumerate(history, 8):
            commit_tiles(tmp_path / f"round{number}" / name, named_kernel(specs[name]), seconds)

    def plan(*arguments):
        shown = invoke("plan", *arguments, "--scheduler", "published", "--json").stdout
        return [(t["name"], t["score"], t["window"]) for t in json.loads(shown)["tasks"]]

    assert plan(tmp_path) == [("B", 1, 3), ("D", 5, 4)]
    assert plan(*(tmp_path / f"round{n}" for n in range(8, 13))) == plan(tmp_path)
    assert plan(tmp_path, "--budget", 25 + 2 * 128 + 127) == [("B", 1, 3)]
    models = ["--model", specs["A"], "--model", "softmax:3x3"]
    assert plan(tmp_path, *models) == [(specs["A"], 2, 5), ("softmax:3x3", 0, None)]
    assert "score" in invoke("plan", tmp_path, "--target", str(HOST)).stdout
    assert "no MetaSchedule database" in invoke("plan", tmp_path / "absent", status=1).stderr


def test_plan_cuts_a_database_with_no_notes_into_rounds(tmp_path):
    for rows, seconds in enumerate([9, 8, 7, 7, 2, 5], 1):
        commit_tiles(tmp_path, named_kernel("matmul:48x64x32"), seconds, rows=rows, vectors=1)
    (task,) = tunebook.plan(
        tmp_path, scheduler=tunebook.search.Scheduler("published", round_trials=2)
    ).tasks
    assert (task.rounds, task.trials, task.score, task.best_s) == (3, 6, 6, 2)
