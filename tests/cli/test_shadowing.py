"""A library that is named like a module hides that module."""

import pytest
from tvm_support import invoke

from tunebook._compiler.shadowing import shadowing_warnings


def test_compile_warns_of_an_output_that_is_named_like_an_installed_module(tmp_path):
    said = invoke("compile", "softmax:2x2", "-o", tmp_path / "onnx.so").stderr
    assert "onnx.so hides the installed module onnx" in said


@pytest.mark.parametrize(
    ("name", "hides"),
    [
        ("json.so", 1),
        ("beside.so", 1),
        ("net.so", 0),
        ("sys.so", 0),
        ("json.v2.so", 0),
        ("db.so", 0),
    ],
)
def test_only_a_name_that_python_would_import_counts(tmp_path, monkeypatch, name, hides):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "db").mkdir()
    for file in name, "beside.py":
        (tmp_path / file).touch()
    assert len(shadowing_warnings(tmp_path / name)) == hides
