"""Keys of the modules that TVM saves today, and stock TVM as the reader of what we write."""

import json

import tvm
from records.samples import ADD, LLVM, MATMUL_32, database, meta, trace
from tvm import te, topi
from tvm.s_tir.meta_schedule.database import JSONDatabase, Workload

import tunebook
from tunebook._records.database import Database, Trial, workload_key
from tunebook._records.notes import TrialNotes


def saved(*args):
    module = tvm.IRModule({"main": te.create_prim_func(list(args))})
    return json.dumps([str(part) for part in Workload(module).as_json()])


def matmul(size, names="ABC", dtype="float32", transposed=False):
    a, b = (te.placeholder((size, size), dtype, name) for name in names[:2])
    k = te.reduce_axis((0, size), names[0])

    def element(i, j):
        return te.sum(a[i, k] * (b[j, k] if transposed else b[k, j]), axis=k)

    return saved(a, b, te.compute((size, size), element, name=names[2]))


def name(line):
    return json.loads(workload_key(line))[0]


def test_the_key_is_stable_and_ignores_names_and_sizes():
    expected = '["ms1:dd1717361cd9b2d8"' + ', [32, 32], "float32"' * 3 + "]"
    assert workload_key(matmul(32, "XYZ")) == workload_key(MATMUL_32) == expected
    assert name(matmul(48, dtype="float16")) == name(MATMUL_32)
    assert name(matmul(32, transposed=True)) != name(MATMUL_32)


def test_the_key_tells_operators_apart_and_takes_symbols_and_scalars():
    x, scale = te.placeholder((te.var("n"), 8)), te.var("scale", "float32")
    lines = [saved(x, scale, topi.nn.softmax(f(x) * scale)) for f in (topi.exp, topi.tanh)]
    tensor = [["?", 8], "float32"]
    assert json.loads(workload_key(lines[0]))[1:] == [*tensor, [], "float32", *tensor]
    assert name(lines[0]) != name(lines[1])


def test_merge_joins_only_workloads_that_traces_treat_alike(tmp_path):
    x = te.placeholder((8,))
    shifts = [saved(x, te.compute((8,), lambda i: x[i] + step, "C")) for step in (1.0, 2.0)]  # noqa: B023
    workloads = [matmul(32), matmul(32, "XYC"), matmul(32, "ABZ"), *shifts]
    source = database(tmp_path / "db", workloads, [meta(n, cost=n + 1.0) for n in range(5)])
    tunebook.merge(source, output=tmp_path / "merged")
    assert [json.loads(r.text)[0] for r in tunebook.read(tmp_path / "merged")] == [0, 0, 1, 2, 3]


def test_stock_opens_and_extends_what_we_write(tmp_path):
    folder = database(tmp_path / "db", [ADD], [meta(0), "", meta(0)[:40]])
    db = Database(folder)
    number = db.add_workload(MATMUL_32, MATMUL_32.__eq__)
    for tile, run_secs in [(1, (1e-05, 3e-05)), (2, ()), ('"é\\\n\t/"', (2.0,))]:
        db.append(
            number, Trial(trace(tile), run_secs, LLVM, [["TENSOR", "int8", [2]]], TrialNotes())
        )
    db.retime([(number, db.trials(number)[2], [1e-07])])

    stock = JSONDatabase(work_dir=str(folder))
    workload = stock.commit_workload(Workload.from_json(json.loads(MATMUL_32)).mod)
    best, second = stock.get_top_k(workload, 9)
    assert (len(stock), float(best.run_secs[0])) == (4, 1e-07)

    stock.commit_tuning_record(second)
    assert [t.notes is not None for t in db.trials(number)] == [True, True, True, False]
    tunebook.distill(folder, output=tmp_path / "best")
    assert len(JSONDatabase(work_dir=str(tmp_path / "best"))) == 2
