"""Large weights inside an ONNX file are read where they lie, and mean what they meant."""

import numpy as np
import onnx
import pytest
from onnx_support import Builder

import tunebook
from tunebook._compiler.frontend.onnx import files
from tunebook._external_weights import locations_in, read_model


@pytest.fixture
def saved(tmp_path):
    g = Builder()
    y = g.MatMul(g.input(2, 300), g.weights(300, 301))
    model = g.model(g.Add(g.MatMul(y, g.weights(301, 300)), g.weights(300)))
    onnx.save(model, path := tmp_path / "net.onnx")
    return model, path


def test_with_its_weights_read_it_is_the_same_model(saved):
    model, path = saved
    light = read_model(path)
    assert (light.ByteSize() < 5000, locations_in(path)) == (True, [])
    for tensor in light.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(files.read_tensor(tensor, path), tensor.name))
    assert light == model
    (link := path.parent / "other" / "link.onnx").parent.mkdir()
    link.symlink_to(path)
    assert tunebook.compile(link).check.status == "passed"


def test_the_reference_sums_large_signed_weights_exactly():
    g = Builder()
    y = g.MatMulInteger(g.input(2, 512, dtype="uint8"), g.weights(512, 512, dtype="int8"))
    check = tunebook.compile(g.model(y)).check
    assert (check.status, check.error) == ("passed", 0)


def test_a_file_that_is_cut_short_or_a_tensor_that_is_too_short_is_refused(saved):
    model, path = saved
    path.write_bytes(path.read_bytes()[:400_000])
    with pytest.raises(tunebook.TunebookError, match="damaged or cut short"):
        tunebook.compile(path)
    model.graph.initializer[0].raw_data = np.zeros(300 * 300, "float32").tobytes()
    onnx.save(model, path)
    with pytest.raises(tunebook.TunebookError, match="are damaged"):
        tunebook.compile(path)
