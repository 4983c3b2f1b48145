"""The manual's table of operators is the one that the code generates."""

import re
from pathlib import Path

import onnx

from tunebook._compiler.frontend.onnx.table import table

PAGE = Path(__file__).parents[2] / "docs/operators.md"


def test_the_manual_lists_the_operators():
    text = PAGE.read_text()
    version = re.search(r"is for onnx (\d+\.\d+)", text)[1]
    # The other rows depend on which operators the installed onnx package defines.
    is_same_onnx = onnx.__version__.startswith(f"{version}.")
    rows = [row for row in table().splitlines() if is_same_onnx or ", converted" in row]
    assert len(rows) >= 2
    assert [row for row in rows if row not in text.splitlines()] == []
