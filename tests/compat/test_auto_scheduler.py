import gzip
import json
import pickle
import subprocess
import sys

import pytest

import tunebook
from tunebook import RecordError, TunebookError
from tunebook.compat import auto_scheduler as ansor

KEY = '["matmul", 8, 8]'
AUTOTVM = '{"input": ["llvm", "f", [], {}], "config": {"entity": []}, "result": [[1], 0, 1, 1]}\n'


def line(cost_s, key=KEY, target="llvm -keys=cpu -mcpu=skylake", step=0):
    task = [key, target, [2, 64, 64, 0, 0, 0, 0, 0], "llvm", 2, ["weights"]]
    record = {"i": [task, [[], [["CI", step]]]], "r": [[cost_s], 0, 1.5, 7], "v": "v0.6"}
    return json.dumps(record, separators=(",", ":")) + "\n"


def costs(path):
    return [result.costs[0].value for _, result in ansor.load_records(path)]


def python(*args):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.json"
    path.write_text("".join(line(cost_s, step=cost_s) for cost_s in (3, 1, 2, 4)))
    return path


def test_records_have_tvms_attributes():
    inp, result = pickle.loads(pickle.dumps(ansor.load_record_from_string(line(0.5))))
    task, target = inp.task, inp.task.target
    assert (task.workload_key, task.layout_rewrite_option) == (KEY, 2)
    assert (task.hardware_params.num_cores, task.task_input_names) == (2, ("weights",))
    assert (str(target), str(task.target_host)) == ("llvm -keys=cpu -mcpu=skylake", "llvm")
    assert (target.kind.name, target.keys, target.model) == ("llvm", ["cpu"], "unknown")
    assert (target.mcpu, inp.state.transform_steps) == ("skylake", (("CI", 0),))
    assert (result.costs[0].value, result.all_cost, result.timestamp) == (0.5, 1.5, 7)
    assert result.error_no == ansor.measure.MeasureErrorNo.NO_ERROR


def test_the_oldest_records_and_those_without_a_result_load():
    inp, result = ansor.load_record_from_string('{"i": [["[\\"h\\"]", "cuda"], [[], []]]}')
    assert (inp.task.hardware_params, inp.task.target_host, result.costs) == (None, None, [])


def test_a_reader_goes_on_from_where_it_stopped(log):
    reader = ansor.RecordReader(log)
    log.write_text("")
    assert [r.costs for r in reader.read_lines(max_lines=1, skip_lines=1)[1]] == [[1]]
    assert next(iter(reader))[1].costs == [2]
    assert [r.costs for r in reader.read_lines(0)[1]] == [[4]]
    assert reader.read_lines() == ([], [])


def test_unchanged_records_are_copied_and_others_encoded(log, tmp_path):
    inputs, results = ansor.RecordReader(log).read_lines()
    copy = tmp_path / "new" / "copy.json"
    ansor.RecordToFile(copy).callback(None, inputs, results)
    assert copy.read_bytes() == log.read_bytes()

    mixed = ansor.MeasureInput(inputs[0].task, inputs[1].state)
    text = ansor.dump_record_to_string(mixed, ansor.MeasureResult([0.125], 0, None, 1.5, 7))
    assert json.loads(text) == json.loads(line(0.125, step=1))
    with pytest.raises(TunebookError, match="Cannot pair 4 input"):
        ansor.save_records(copy, inputs, results[:1])


@pytest.mark.parametrize(
    "stored", [str.encode, lambda t: t.encode("utf-16"), lambda t: gzip.compress(t.encode())]
)
def test_appending_after_a_cut_line_keeps_every_whole_record(log, stored):
    log.write_bytes(stored(line(1) + line(2)[:50]))
    inp, result = ansor.load_record_from_string(line(3))
    ansor.save_records(log, [inp], [result])
    with pytest.warns(UserWarning, match=r"log.json:2: the line is cut short"):
        assert costs(log) == [1, 3]


def test_processes_that_append_and_distill_at_once_lose_nothing(tmp_path):
    script = """
import sys
from tunebook.compat import auto_scheduler as ansor
for inp, result in ansor.load_records(sys.argv[1]):
    ansor.save_records(sys.argv[2], [inp], [result])
    ansor.distill_record_file(sys.argv[2], sys.argv[2])
"""
    for name in "ab":
        (tmp_path / name).write_text("".join(line(1, f'["{name}", {n}]') for n in range(20)))
    commands = [[sys.executable, "-c", script, tmp_path / n, tmp_path / "all"] for n in "ab"]
    assert [writer.wait() for writer in list(map(subprocess.Popen, commands))] == [0, 0]
    assert len(costs(tmp_path / "all")) == 40


def test_a_full_disk_leaves_the_output_as_it_was(log):
    script = """
import resource, sys
from tunebook.compat import auto_scheduler as ansor
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
ansor.distill_record_file(sys.argv[1], sys.argv[1])
"""
    before = log.read_bytes()
    assert "File too large" in python("-B", "-c", script, log).stderr
    assert log.read_bytes() == before


def test_distilling_in_place_sets_damaged_lines_aside(log):
    log.write_text(log.read_text() + line(0.5)[:50])
    with pytest.warns(UserWarning, match="Skipped 1 damaged"):
        ansor.distill_record_file(log, log)
    assert log.read_text() == line(1, step=1)
    assert line(0.5)[:50] in log.with_name("log.json.rejected").read_text()


@pytest.mark.filterwarnings("ignore:Skipped the AutoTVM records")
@pytest.mark.parametrize(
    ("held", "cause"),
    [("my notes\n", "no tuning record"), (AUTOTVM, "only AutoTVM"), (AUTOTVM + line(9), "be lost")],
)
def test_an_output_that_holds_something_else_is_not_replaced(log, tmp_path, held, cause):
    (tmp_path / "out").write_text(held)
    with pytest.raises(TunebookError, match=cause):
        ansor.distill_record_file(log, tmp_path / "out")
    assert (tmp_path / "out").read_text() == held


def test_a_missing_log_reads_as_empty_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="does not exist"):
        assert ansor.load_best(tmp_path / "none", KEY, "llvm") == (None, None)
    with pytest.warns(UserWarning, match="does not exist"):
        assert ansor.ApplyHistoryBest(tmp_path / "none").query("llvm", KEY) is None


@pytest.mark.parametrize(
    ("text", "cause"), [(line(1)[:40], "cut short"), ("", "found 0"), (line(1) * 2, "found 2")]
)
def test_a_string_must_be_one_whole_record(text, cause):
    with pytest.raises(RecordError, match=cause):
        ansor.load_record_from_string(text)


def test_user_entries_come_first_at_each_level(log):
    log.write_text(line(1, target="cuda -model=t4", step=5))
    history = ansor.ApplyHistoryBest(str(log), include_compatible=True)
    assert history.query("metal", '["matmul", 16, 8]').transform_steps == (("CI", 5),)
    history.update("cuda -model=v100", '["matmul", 4, 4]', "mine")
    assert history.query({"kind": "cuda"}, KEY) == "mine"
    assert history.query("cuda -model=t4", KEY) == history.best_by_model["t4"]["matmul"][8, 8][0]
    with pytest.raises(TunebookError, match="target is needed"):
        history.query(None, KEY)


def test_a_miss_goes_to_the_enclosing_context(log):
    with ansor.ApplyHistoryBest(log), ansor.ApplyHistoryBest(None) as inner:
        assert inner.query("llvm", KEY).transform_steps == (("CI", 1),)
    assert ansor.ApplyHistoryBest(None).query("llvm", KEY) is None


def test_what_needs_the_compiler_says_so(log):
    inp, _ = tunebook.compat.auto_scheduler.load_best_record(log)
    with pytest.raises(TunebookError, match=r"removed after 0\.19.*tunebook tune"):
        ansor.measure.recover_measure_input(inp, rebuild_state=True)


@pytest.mark.parametrize("flags", [("--i", "--o"), ("-i", "-o"), ("--input", "--output")])
def test_the_command_takes_each_spelling(log, tmp_path, flags):
    out = tmp_path / "best.json"
    done = python("-m", ansor.__name__, "--mode", "distill", flags[0], log, flags[1], out)
    assert (done.returncode, out.read_text()) == (0, line(1, step=1))


def test_the_command_names_its_output_and_imports_no_tvm(log):
    done = python("-X", "importtime", "-m", ansor.__name__, "-i", log)
    assert costs(f"{log}.best.json") == [1]
    assert "tvm" not in {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}


def test_the_command_fails_plainly_without_its_input(tmp_path):
    done = python("-m", ansor.__name__, "-i", tmp_path / "none")
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert "No such file" in done.stderr
