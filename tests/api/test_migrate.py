"""Databases of older TVM releases: small ones of our own, and the corpus."""

import base64
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm_support import HOST, SHARED, invoke, on_two_threads, records, stock_database

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._measure.worker import reference
from tunebook._tvm import meta_schedule
from tunebook._tvm.upgrade import upgrade_trace

pytestmark = pytest.mark.usefixtures("shared_forkserver")

DATA = Path(__file__).parent / "data"
CORPUS = SHARED / "corpus/metaschedule"
SPEC = "matmul:16x32x24"
releases = pytest.mark.parametrize("release", sorted(path.name for path in DATA.glob("tvm-*")))
needs_corpus = pytest.mark.skipif(not CORPUS.exists(), reason="the corpus is not here")


def unpacked(source, folder):
    folder.mkdir()
    for path in source.glob("*.xz"):
        (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    return folder


def assert_right(record):
    mod = record.workload.mod
    case = reference.make(mod)
    tensors = [tvm.runtime.tensor(argument) for argument in case.arguments]
    built = tvm.tirx.build(record.as_measure_candidate().sch.mod, HOST)
    on_two_threads(built, *tensors)
    assert not any(case.mismatch(place, tensors[place].numpy()) for place in case.expected)
    return [tensor.numpy() for tensor in tensors]


@releases
def test_a_migrated_database_is_todays_in_every_way(tmp_path, release):
    old = unpacked(DATA / release, tmp_path / "old")
    before = {path: path.read_bytes() for path in old.iterdir()}

    result = tunebook.migrate(old, output=tmp_path / "new")

    assert (result.carried, result.warnings) == (result.records, ())
    keys = (list(tunebook.read(db).column("workload")) for db in (old, tmp_path / "new"))
    assert next(keys) == next(keys)
    assert [r[1] for r in records(tmp_path / "new")] == [r[1] for r in records(old)]
    assert [len(r[0][0]) for r in records(tmp_path / "new")] == [len(r[0][0]) for r in records(old)]
    database = stock_database(tmp_path / "new")
    a, b, product = assert_right(database.query_tuning_record(named_kernel(SPEC), HOST, "main"))
    np.testing.assert_allclose(product, a @ b, atol=1e-5)
    x, y = assert_right(database.query_tuning_record(named_kernel("softmax:4x16"), HOST, "main"))
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), atol=1e-6)
    assert tunebook.migrate(old, output=tmp_path / "new").carried == len(database) == result.records
    assert len(records(tmp_path / "new")) == result.records
    assert {path: path.read_bytes() for path in old.iterdir()} == before


def test_an_old_database_serves_as_it_is_and_is_never_appended_to(tmp_path):
    old = unpacked(DATA / "tvm-0.25", tmp_path / "old")
    for spec, option, source in (
        (SPEC, "--db", "exact"),
        ("matmul:64x64x48", "--from", "borrowed"),
    ):
        shown = invoke("compile", spec, option, old, "-o", tmp_path / "k.so", "--json").stdout
        assert json.loads(shown)["kernels"][0]["source"] == source
    replayed = tunebook.replay(old, output=tmp_path / "new", top=1, min_repeat_ms=0.2)
    assert [(kernel.records, kernel.failed) for kernel in replayed.kernels] == [(1, 0), (1, 0)]
    assert "tunebook migrate" in invoke("tune", SPEC, "--db", old, status=1).stderr
    assert "among the inputs" in invoke("migrate", old, "-o", old, status=1).stderr


def test_a_bad_workload_or_trace_costs_only_its_own_records(tmp_path):
    old = unpacked(DATA / "tvm-0.25", tmp_path / "old")
    matmul, softmax = (old / "database_workload.json").read_text().splitlines()
    digest, encoded = json.loads(softmax)
    table = base64.b64decode(encoded).replace(b'.exp"', b'.xyz"')
    softmax = json.dumps([digest, base64.b64encode(table).decode()])
    (old / "database_workload.json").write_text(f"{matmul}\n{softmax}\n")
    log = old / "database_tuning_record.json"
    lines = log.read_text().replace('"Reorder"', '"SetAxisSeparator"', 1).splitlines()
    foreign = json.loads(lines[0])
    foreign[1][2] = {"kind": "gone", "mcpu": "z80"}
    log.write_text("\n".join([*lines, json.dumps(foreign)]))

    shown = json.loads(invoke("migrate", old, "-o", tmp_path / "new", "--json").stdout)

    first, second = shown["workloads"]
    assert (first["carried"], second["carried"]) == (first["records"] - 2, 0)
    assert first["reasons"]["today's TVM refuses its target, of the kind gone, for z80"] == 1
    assert "SetAxisSeparator" in str(first["reasons"])
    assert "no operator tirx.xyz" in str(second["reasons"])
    assert len(stock_database(tmp_path / "new")) == first["carried"]


def test_the_oldest_forms_of_instructions_give_the_same_program():
    mod = named_kernel(SPEC)
    sch = tvm.s_tir.Schedule(mod)
    block = sch.get_sblock("C")
    i, j, _ = sch.get_loops(block)
    outer, _ = sch.split(sch.fuse(i, j), [None, 32])
    sch.compute_at(sch.cache_read(block, 0, "global"), outer)
    sch.transform_layout(block, ("read", 1), lambda k, n: (n, k))
    steps, decisions = json.loads(json.dumps(meta_schedule.trace_json(sch.trace)))
    old = []
    for kind, inputs, attributes, outputs in steps:
        if kind == "TransformLayout":
            inputs, attributes = inputs[:1], [*attributes[:2], inputs[1]]
        kept = {"Split": 0, "Fuse": 0, "ComputeAt": 1}.get(kind)
        inputs = inputs[:1] if kind == "CacheRead" else inputs
        old.append([kind.replace("SBlock", "Block"), inputs, attributes[:kept], outputs])

    assert upgrade_trace([steps, decisions]) == [steps, decisions]
    assert tvm_ffi.structural_equal(meta_schedule.replay([old, decisions], mod, HOST).mod, sch.mod)


@needs_corpus
@pytest.mark.parametrize(
    "name",
    ["tune_tmp", "reduce", "unet_softmax2", "dolly-v2-3b", "rwkv-raven-1b5", "log_db", "gmm-4096"],
)
def test_real_databases_migrate_whole_and_their_cpu_kernels_are_right(tmp_path, name):
    (source,) = CORPUS.glob(f"*/{name}")

    result = tunebook.migrate(source, output=tmp_path)

    assert result.carried == result.records > 0
    old, new = (tunebook.read(db).column("cost_s") for db in (source, tmp_path))
    np.testing.assert_array_equal(np.sort(old), np.sort(new))
    opened = stock_database(tmp_path).get_all_tuning_records()
    assert len(opened) == result.records
    for record in [record for record in opened if record.target.kind.name == "llvm"][:3]:
        assert_right(record)
