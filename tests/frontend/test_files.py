"""Weights in files of their own."""

import hashlib

import numpy as np
import onnx
import pytest
from onnx_support import Builder
from tvm_support import invoke

import tunebook
from tunebook._compiler.frontend import models


@pytest.fixture
def saved(tmp_path):
    g = Builder()
    model = g.model(
        g.MatMul(g.Gather(g.weights(50, 16), g.indices(3, below=50)), g.weights(16, 32))
    )
    (folder := tmp_path / "snapshots" / "main").mkdir(parents=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def test_weights_behind_the_links_of_a_hugging_face_cache(saved, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate((saved, saved.with_name("m.data"))):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert tunebook.compile(saved).check.status == "passed"


@pytest.mark.parametrize("location", ["../m.data", "inner/../../m.data", "absolute"])
def test_a_path_out_of_the_models_folder_is_refused(saved, location):
    outside = saved.with_name("m.data").rename(saved.parent.parent / "m.data")
    model = onnx.load(saved, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(outside) if location == "absolute" else location
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(tunebook.TunebookError, match="outside the model's folder"):
        tunebook.prepare(saved)


def test_no_output_replaces_a_models_weights(tmp_path):
    g = Builder()
    shift = g.Constant(value=onnx.numpy_helper.from_array(np.ones(4, "float32"), "shift"))
    model = g.model(g.Add(g.Mul(g.input(4), g.weights(4)), shift))
    path, log = tmp_path / "m.onnx", tmp_path / "log.json"
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **apart)
    log.touch()
    for weights in (tmp_path / "c0", tmp_path / "shift"):
        before = weights.read_bytes()
        for command in (["compile", path], ["report", log, "--model", path]):
            assert f"it is the input {weights}" in invoke(*command, "-o", weights, status=1).stderr
        assert weights.read_bytes() == before


def test_weights_that_are_cut_short_absent_or_not_loaded(saved):
    data = saved.with_name("m.data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(tunebook.TunebookError, match=r"m\.data is cut short"):
        tunebook.prepare(saved)
    data.unlink()
    with pytest.raises(tunebook.TunebookError, match=r"'m\.data', which is not in"):
        tunebook.prepare(saved)
    with pytest.raises(tunebook.TunebookError, match="give the model's path"):
        tunebook.prepare(onnx.load(saved, load_external_data=False))


@pytest.mark.parametrize("link", ["file", "folder", "from a cache"])
def test_a_link_out_of_the_models_folder_is_refused(saved, tmp_path, link):
    (private := tmp_path / "snapshots" / "main-private").mkdir()
    saved.with_name("m.data").rename(private / "m.data")
    if link == "folder":
        saved.with_name("inner").symlink_to(private)
        model = onnx.load(saved, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "inner/m.data"
        saved.write_bytes(model.SerializeToString())
    else:
        saved.with_name("m.data").symlink_to(private / "m.data")
    if link == "from a cache":
        (tmp_path / "blobs").mkdir()
        saved.symlink_to(saved.rename(tmp_path / "blobs" / "0"))
    with pytest.raises(tunebook.TunebookError, match=r"link to .*, outside the model's folder"):
        tunebook.prepare(saved)


def test_a_models_hash_covers_its_weights_which_may_be_a_link_within_its_folder(saved):
    weights = saved.with_name("m.data")
    weights.symlink_to(weights.rename(saved.with_name("real.data")))
    expected = hashlib.sha256(saved.read_bytes() + weights.read_bytes()).hexdigest()
    assert models.load_all([saved], None)[0].sha256 == expected
