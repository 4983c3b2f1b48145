"""Every command that reads a model gives it the sizes of --dim."""

import json

import onnx
import pytest
from tvm_support import HOST, Net, commit_tiles, invoke, records

import tunebook
from tunebook._compiler.kernels import kernels_of

pytestmark = pytest.mark.usefixtures("shared_forkserver")


@pytest.fixture
def model(tmp_path):
    """A model with a named dimension, beside a database of its kernel at five rows."""
    net = Net(a=["rows", 32], b=[32, 32])
    onnx.save(net.model(net.op("MatMul", "a", "b")), path := tmp_path / "net.onnx")
    (kernel,) = kernels_of([tunebook.prepare(path, HOST, dims={"rows": 5})], ["main"])
    commit_tiles(tmp_path / "db", kernel.mod, 1e-3)
    return path


def test_tune_adds_to_the_records_of_that_size(model, tmp_path):
    invoke("tune", model, "--dim", "rows=5", "--db", tmp_path / "db", "--trials", 2)
    assert len(records(tmp_path / "db")) > 1
    assert tunebook.stats(tmp_path / "db").workloads == 1


def test_replay_finds_the_kernel_of_an_old_record_at_that_size(model, tmp_path):
    steps = [["SP", 2, 0, 5, [1, 1, 5], 1], ["SP", 2, 4, 32, [1, 1, 16], 1]]
    steps.append(["SP", 2, 8, 32, [4], 1])
    task = [json.dumps(["mm"]), "llvm -keys=cpu", [8, 64, 64, 0, 0, 0, 0, 0], "", 0, []]
    log = tmp_path / "old.json"
    log.write_text(json.dumps({"i": [task, [[], steps]], "r": [[0.5], 0, 1, 1], "v": "v0.6"}))
    command = "replay", log, "--model", model, "--dim", "rows=5", "-o", tmp_path / "new", "--json"
    assert [k["name"] for k in json.loads(invoke(*command).stdout)["kernels"]] == ["matmul"]


@pytest.mark.parametrize(("rows", "is_known"), [(5, True), (6, False)])
def test_plan_and_report_know_the_kernel_at_that_size_alone(model, tmp_path, rows, is_known):
    given = tmp_path / "db", "--model", model, "--dim", f"rows={rows}"
    (task,) = json.loads(invoke("plan", *given, "--json").stdout)["tasks"]
    assert (task["name"], task["trials"]) == ("matmul", is_known)
    invoke("report", *given, "-o", tmp_path / "page.html")
    assert ("matmul" in (tmp_path / "page.html").read_text()) == is_known
