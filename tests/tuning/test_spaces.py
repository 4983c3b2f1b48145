"""A space, a schedule or a tuner of the user's own."""

import csv
import json
import os
import time
import warnings

import numpy as np
import onnx
import pytest
import tvm
from tvm import te
from tvm.s_tir import Schedule
from tvm_support import HOST, Net, invoke, notes, on_two_threads, records, stock_database

import tunebook
from tunebook import TunebookError
from tunebook._compiler.frontend.named import named_kernel

pytestmark = pytest.mark.usefixtures("shared_forkserver")

KERNEL = "matmul:8x12x16"
QUICK = {"threads": 2, "min_repeat_ms": 0, "repeat": 2}
A, B = (np.random.default_rng(0).random(shape, "float32") for shape in ((8, 16), (16, 12)))


def sampled(sch):
    i, _, _ = sch.get_loops(sch.get_sblock("C"))
    sch.split(i, sch.sample_perfect_tile(i, 2))


def named(sch, knobs):
    _, j, k = sch.get_loops("C")
    if knobs.choice("axis", ["columns", "depth"]) == "columns":
        sch.vectorize(sch.split(j, knobs.split("tile", j, max_innermost=3))[1])
    elif knobs.choice("unroll", [False, True]):
        sch.unroll(k)


def tune(db, space, **options):
    return tunebook.tune(KERNEL, db=db, space=space, **QUICK | options)


def tune_all(db, space, **options):
    with pytest.warns(UserWarning, match="no candidate is left"):
        return tune(db, space, trials=100, **options)


@pytest.mark.parametrize("tuner", ["auto", "droplet", "ga-dqn", "xgb", "ga", "random", "grid"])
def test_each_tuner_searches_all_of_a_space_and_nothing_else(tuner, tmp_path):
    assert tune_all(tmp_path, sampled, tuner=tuner).trials == 4
    assert {tuple(n["point"]["tile#0"]) for n in notes(tmp_path)} == {
        (8, 1),
        (4, 2),
        (2, 4),
        (1, 8),
    }


def test_a_template_branches_resumes_and_leaves_ordinary_records(tmp_path):
    db = tmp_path / "db"
    assert tune(db, named, trials=2).trials == 2
    result = tune_all(db, named, tuner="random")

    assert (result.trials, result.new_trials, result.failed) == (5, 3, 0)
    tunebook.export(db, output=tmp_path / "all.jsonl")
    rows = list(map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines()))
    expected = [{"axis": "columns", "tile": [12 // n, n]} for n in (1, 2, 3)]
    expected += [{"axis": "depth", "unroll": unroll} for unroll in (False, True)]
    assert sorted((row["knobs"] for row in rows), key=str) == sorted(expected, key=str)
    runs = [(row["tuner"], row["trial"]) for row in rows]
    assert runs == [("auto", 1), ("auto", 2), ("random", 1), ("random", 2), ("random", 3)]
    table = list(csv.DictReader(invoke("export", db).stdout.splitlines()))
    assert [json.loads(row["knobs"]) for row in table] == [row["knobs"] for row in rows]

    (best,) = json.loads(invoke("best", db, "--json").stdout)
    assert best["knobs"] == json.loads(json.dumps(result.kernels[0].knobs))
    tunebook.report(db, output=tmp_path / "report.html")
    for shown in (invoke("best", db).stdout, (tmp_path / "report.html").read_text()):
        assert f"axis = {best['knobs']['axis']}" in shown

    compiled = tunebook.compile(KERNEL, db=db, threads=2)
    assert compiled.signature.kernels[0].source == "exact"
    np.testing.assert_allclose(compiled(A, B)["C"], A @ B, rtol=1e-5)
    stock = stock_database(db).query_schedule(named_kernel(KERNEL), HOST, "main")
    tensors = [tvm.runtime.tensor(x) for x in (A, B, np.zeros((8, 12), "float32"))]
    on_two_threads(tvm.tirx.build(stock.mod, HOST)["main"], *tensors)
    np.testing.assert_allclose(tensors[2].numpy(), A @ B, rtol=1e-5)


def test_several_functions_and_several_schedules_are_several_sketches(tmp_path):
    def forked(sch):
        k, other = sch.get_loops("C")[2], sch.copy()
        sch.split(k, [None, sch.sample_categorical([4, 2, 8], [0.5, 0.5, 0.0])])
        root = other.get_sblock("root")
        other.annotate(root, "meta_schedule.parallel", 16)
        if other.get(other.sample_categorical([0, 1], [0.5, 0.5])):
            other.unroll(k)
        return [sch, other]

    assert tune_all(tmp_path, [sampled, forked]).trials == 4 + 2 + 2
    assert len({n["sketch"] for n in notes(tmp_path)}) == 3
    assert {len(n["point"]) for n in notes(tmp_path)} == {1}
    assert sum("Parallel" in json.dumps(trace) for trace, *_ in records(tmp_path)) == 2


def test_a_split_of_a_split_takes_the_nearest_that_fits_and_says_which(tmp_path):
    def nested(sch, knobs):
        _, inner = sch.split(sch.get_loops("C")[0], [None, knobs.choice("rows", [2, 4])])
        sch.split(inner, knobs.split("inner", inner))

    assert tune_all(tmp_path, nested).trials == 2 + 3
    taken = [n.get("knobs", n["point"]) for n in notes(tmp_path)]
    assert all(np.prod(knobs["inner"]) == knobs["rows"] for knobs in taken)


def test_a_point_that_raises_crashes_hangs_or_is_wrong_is_a_failed_trial(tmp_path):
    def faulty(sch, knobs):
        fault = knobs.choice("fault", ["raises", "none", "crashes", "hangs", "wrong"])
        assert fault != "raises", "not today"
        if fault == "crashes":
            os._exit(3)
        time.sleep(600 * (fault == "hangs"))
        if fault == "wrong":
            sch.unsafe_set_dtype(sch.cache_read("C", 0, "global"), 0, "int8")

    result = tune_all(tmp_path, faulty, build_timeout_s=1.5)
    reasons = {n["point"]["fault"]: n.get("reason", "") for n in notes(tmp_path)}
    assert (result.failed, result.kernels[0].knobs) == (4, {"fault": "none"})
    assert "AssertionError: not today" in reasons["raises"]
    kinds = [reasons[fault].partition(":")[0] for fault in ("crashes", "hangs", "wrong")]
    assert kinds == ["crash", "build timeout", "wrong output"]


def test_a_template_that_always_fails_says_so_before_any_trial(tmp_path):
    def broken(sch, knobs):
        knobs.choice("any", range(3))
        sch.get_sblock("missing")

    with pytest.raises(TunebookError, match=r"(?s)Traceback.*get_sblock\(.missing.\).*are: C"):
        tune(tmp_path, broken, time_s=600)
    assert not len(tunebook.read(tmp_path))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ([], "is empty"),
        ("file.py:name", "a space is a function"),
        (lambda: None, r"must take \(sch\)"),
        (lambda sch: 3, "not int"),
        (lambda sch, knobs: knobs.choice("x", []), "needs a list"),
        (lambda sch, knobs: knobs.choice("x", [len]), "no database can hold"),
        (lambda sch, knobs: [knobs.choice("x", [n]) for n in (1, 2)], "declared twice"),
    ],
)
def test_a_mistake_in_a_space_is_named(space, message, tmp_path):
    with pytest.raises(TunebookError, match=message):
        tune(tmp_path, space, trials=1)


def test_the_command_gives_a_space_to_one_kernel_of_a_model(tmp_path):
    net, (model, file, db) = Net(x=[4, 32]), (tmp_path / n for n in ("m.onnx", "t.py", "db"))
    onnx.save(net.model(net.op("Softmax", net.op("MatMul", "x", net.weights(32, 16)))), model)
    file.write_text(
        "def first(sch, knobs):\n"
        "    loop = sch.get_loops(sch.get_child_blocks(sch.get_sblock('root'))[0])[0]\n"
        "    sch.split(loop, knobs.split('rows', loop))\n"
    )
    options = "--db", db, "--only", "*softmax*", "--trials", 2, "--threads", 2

    assert "softmax: rows = " in invoke("tune", model, "--space", f"{file}:first", *options).stdout
    assert {(n["kernel"], n["space"]) for n in notes(db)} == {("softmax", "first")}
    compiled = tunebook.compile(model, db=db, threads=2, check=False)
    assert {k.name: k.source for k in compiled.signature.kernels}["softmax"] == "exact"
    for text, message in ((f"{file}:last", "no function last"), (file, "FILE.py:NAME")):
        assert message in invoke("tune", model, "--space", text, *options, status=2).output


class Backwards(tunebook.search.Tuner):
    def __init__(self, knobs, skip=0, **common):
        super().__init__(knobs, **common)
        ((self.name, values),) = self.knobs.items()
        self.left, self.seen = values[skip:], []

    def propose(self):
        return {self.name: self.left.pop()} if self.left else None

    def learn(self, point, cost):
        self.seen.append(cost)


def test_a_tuner_of_ones_own_searches_a_function_and_a_kernel(tmp_path):
    options = {"tuner": Backwards, "allowed": lambda point: point["x"] != 3, "skip": 1}
    found = tunebook.search.minimize(lambda p: p["x"] % 4 or None, {"x": range(6)}, **options)
    assert found.history == (({"x": 5}, 1), ({"x": 4}, None), ({"x": 2}, 2), ({"x": 1}, 1))
    tuner = tunebook.search.create(Backwards, {"x": range(6)})
    tuner.tell(tuner.ask(2), [[1, 3], None])
    assert tuner.seen == [2, None]

    tune_all(tmp_path, sampled, tuner=Backwards, tuner_options={"skip": 1})
    tried = [(n["tuner"], n["point"]["tile#0"][1]) for n in notes(tmp_path)]
    assert tried == [("Backwards", 8), ("Backwards", 4), ("Backwards", 2)]
    with pytest.raises(TunebookError, match="no option 'jump'"):
        tune(tmp_path, sampled, tuner=Backwards, tuner_options={"jump": 1})


def test_compile_keeps_the_loops_of_a_schedule_and_does_not_warn(tmp_path, monkeypatch):
    x, k = te.placeholder((2048, 4096)), te.reduce_axis((0, 2048))
    func = te.create_prim_func([x, te.compute((4096,), lambda j: te.sum(x[k, j], k), "sum")])
    sch = Schedule(func)
    j, k = sch.get_loops("sum")
    sch.reorder(k, j)
    sch.vectorize(sch.split(j, [None, 32])[1])
    monkeypatch.setenv("TUNEBOOK_DUMP_IR", str(tmp_path))
    with warnings.catch_warnings(action="error"):
        compiled = tunebook.compile(sch)
        (dump,) = tmp_path.glob("*-schedule-*")
        tunebook.compile(sch.mod)

    assert "T.vectorized(32)" in dump.read_text()
    assert "T.parallel" not in dump.read_text()
    assert (compiled(np.ones((2048, 4096), "float32"))["sum"] == 2048).all()
    with pytest.raises(TunebookError, match="has its loops already"):
        tunebook.tune(sch, db=tmp_path / "db")
