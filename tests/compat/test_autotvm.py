import io
import json

import pytest

from tunebook import TunebookError
from tunebook.compat import autotvm

WORKLOAD = ("dense", ("TENSOR", (1, 8), "int8"), 1)


def line(cost_s, index=0, name="dense", kind="sp"):
    knobs = [["x", kind, [-1, 4]], ["r", "re", [1, 0]], ["a", "an", ["vec"]], ["u", "ot", 512]]
    record = {
        "input": ["cuda -model=t4", name, [["TENSOR", [1, 8], "int8"], True], {}],
        "config": {"index": index, "code_hash": None, "entity": knobs},
        "result": [[cost_s], 0, 1.5, 7.25],
        "version": 0.2,
        "tvm_version": "0.8",
    }
    return json.dumps(record, separators=(",", ":")) + "\n"


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "tuning.log"
    path.write_text("# tuned\n" + line(3, 1) + line(2, 2) + line(9, name="conv") + line(1, 1))
    return path


def test_records_have_tvms_attributes(log):
    inp, result = next(autotvm.record.load_from_file(bytes(log)))
    target, task, config = inp
    assert (target.model, target.keys, task.name) == ("t4", ["cuda", "gpu"], "dense")
    assert repr(task.workload) == repr(WORKLOAD)
    assert (config["x"].size, config["r"].perm, config["a"].anns) == ([-1, 4], [1, 0], ["vec"])
    assert (config["u"].val, config.index, config.cost, config.is_fallback) == (512, 1, 3, False)
    assert str(config) == "[('x', [-1, 4]), ('r', [1, 0]), ('a', ['vec']), ('u', 512)],None,1"
    assert config.get_flatten_feature().tolist() == [-1, 4, 1, 0, 0, 1, *[0] * 9, 512]
    assert result == ((3,), 0, 1.5, 7.25)
    with pytest.raises(TunebookError, match="removed after"):
        task.instantiate(config)


def test_a_line_is_encoded_anew_only_once_it_has_changed():
    inp, result = autotvm.record.decode(line(2))
    assert autotvm.record.encode(inp, result) + "\n" == line(2)
    inp.config["x"].size[1] = 8
    assert autotvm.record.decode(autotvm.record.encode(inp, result))[0].config["x"].size == [-1, 8]
    failed = autotvm.record.encode(inp, result._replace(costs=(OSError(),), error_no=4))
    assert json.loads(failed)["result"] == [[1e9], 4, 1.5, 7.25]


def test_pickles_are_refused(log):
    pickled = "llvm\tgASVAAAA\tgASVAAAA\tgASVAAAA\t0.2\t0.8\n"
    log.write_text(pickled)
    for read in (
        lambda: autotvm.record.decode(pickled, "pickle"),
        lambda: autotvm.record.decode(pickled),
        lambda: autotvm.load_from_file(log),
    ):
        with pytest.raises(TunebookError, match="pickl"):
            read()


def test_history_takes_paths_open_files_and_pairs(log):
    with log.open() as file:
        pairs = autotvm.record.load_from_buffer(io.StringIO(log.read_text()))
        for source in (log, file, pairs, [[str(log)]]):
            with autotvm.apply_history_best(source) as history:
                assert history.query("cuda", WORKLOAD).cost == 1
                assert history.best_by_targetkey["gpu", WORKLOAD][1].costs == (1,)


def test_a_miss_is_a_fallback_until_the_user_fills_it(log):
    history = autotvm.ApplyHistoryBest(log)
    with pytest.warns(UserWarning, match="No record has the workload"):
        assert history.query("llvm", WORKLOAD).is_fallback
    mine = autotvm.ConfigEntity.from_json_dict({"index": 5, "code_hash": None, "entity": []})
    history.update("cuda", WORKLOAD, mine)
    assert history.query("cuda", WORKLOAD) is mine
    assert (mine.cost, history.query("cuda -model=t4", WORKLOAD).index) == (0, 1)


def test_pick_best_keeps_the_first_measurement_of_the_winning_config(log):
    written = io.StringIO()
    autotvm.record.pick_best(log, written)
    autotvm.record.pick_best(log, log)
    assert log.read_text() == written.getvalue() == line(3, 1) + line(9, name="conv")


def test_a_record_with_an_unknown_knob_is_reported_and_set_aside(log):
    log.write_text(line(2) + line(1, kind="??") + line(3, 1))
    with pytest.warns(UserWarning, match=r"tuning.log:2: .*unknown type"):
        assert [result.costs for _, result in autotvm.load_from_file(log)] == [(2,), (3,)]
    with pytest.warns(UserWarning, match=r"tuning.log:2"):
        autotvm.pick_best(log, log)
    assert log.read_text() == line(2)
    assert line(1, kind="??") in log.with_name("tuning.log.rejected").read_text()


@pytest.mark.parametrize(("clean", "repeat"), [(True, ""), (False, line(1, 1))])
def test_split_workload(log, clean, repeat):
    autotvm.record.split_workload(log, clean)
    assert {part.name: part.read_text() for part in log.parent.glob("*.wkl")} == {
        "tuning.log.000.wkl": line(3, 1) + line(2, 2) + repeat,
        "tuning.log.001.wkl": line(9, name="conv"),
    }
