"""The manual's table and chart say what the benchmark stored."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
zoo = SimpleNamespace(**runpy.run_path(str(ROOT / "benches/zoo_table.py")))


def figures(over, processor="A & B", is_quantised=False, **others):
    speed = min(over.values())
    return {
        "setup": {"processor": processor, "cores": 2, "rounds": 5, "versions": {"openvino": "7"}},
        "is_quantised": is_quantised,
        "ms": {"tunebook": 10, **{peer: 10 * ratio for peer, ratio in over.items()}},
        "over": over,
        "speed": speed,
        "spread": [speed - 0.1, speed + 0.1],
        "peak_mb": {"tunebook": 90, "onnxruntime": 100},
        "size": 1.0,
        "error": 1e-6,
        **others,
    }


MODELS = {
    "ahead": figures({"onnxruntime": 4, "openvino": 2}, one_thread=1.5, compile_s=12.3),
    "behind": figures({"onnxruntime": 0.5}),
    "bytes": figures({"onnxruntime": 1.2}, "C", is_quantised=True),
}


def test_only_the_marked_table_is_rewritten_and_each_kind_has_its_own_mean(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text(f"before\n{zoo.START}\nstale\n{zoo.END}\nafter\n")
    for _ in range(2):
        zoo.write(MODELS, tmp_path)

    lines = page.read_text().splitlines()
    assert (lines[:2], lines[-2:]) == (["before", zoo.START], [zoo.END, "after"])
    assert "stale" not in lines
    assert "`bytes`: taken on 2 cores of C, in 5 turns, with OpenVINO 7." in lines
    times, rest = "40.0 ms | 20.0 ms | 10.0 ms", "1.90 to 2.10 | 1.50 | 0.90 | 1.00 | 12 s | 1e-06"
    assert lines.count(f"| `ahead` | {times} | 2.00 | {rest} |") == 1
    means = [line.split(" | ")[4:7] for line in lines if "Geometric" in line]
    assert means == [["1.00", "", ""], ["1.20", "", ""]]


def test_a_loss_is_drawn_as_long_as_an_equal_gain_and_on_the_other_side():
    bars = ElementTree.fromstring(zoo.chart(MODELS)).findall("{*}rect")[2:]  # after the legend
    fourfold, double, half, _ = ([float(bar.get(key)) for key in ("x", "width")] for bar in bars)
    assert fourfold == pytest.approx([double[0], 2 * double[1]], abs=0.2)
    assert half == pytest.approx([double[0] - double[1], double[1]], abs=0.2)


def test_the_manual_has_the_marks():
    text = (ROOT / "docs/benchmarks.md").read_text()
    assert text.index(zoo.START) < text.index(zoo.END)
