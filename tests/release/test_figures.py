"""The benchmarks' figures reach the manual as they were measured."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

from tvm_support import BENCHES

figures = SimpleNamespace(**runpy.run_path(str(BENCHES / "figures.py")))


def result(speed, error):
    return {"over_best_peer": speed, "error": error}


MODELS = {
    "ahead": {"float32": result(2, 1e-6), "1%": result(4, 1e-4)},
    "behind": {"float32": result(0.5, 1e-6), "1%": result(1, 1e-2)},
}


def test_only_the_marked_table_is_rewritten(tmp_path):
    marks = [f"{figures.START.format(name)}\n\n{{}}\n\n{figures.END}\n" for name in "ab"]
    (page := tmp_path / "page.md").write_text("between\n".join(marks).format("stale", "kept"))
    figures.fill(page, "a", "new")
    assert page.read_text() == "between\n".join(marks).format("new", "kept")


def test_the_headline_has_geometric_means_and_the_losses():
    text = figures.headline(MODELS)
    assert "1.00 times (0.50 to 2.00)" in text
    assert "2.00 times (1.00 to 4.00)" in text


def test_the_chart_puts_faster_higher_and_larger_errors_to_the_right():
    circles = ElementTree.fromstring(figures.chart(MODELS)).findall("{*}circle")
    dots = [(float(c.get("cx")), float(c.get("cy"))) for c in circles if c.get("r") == "3.5"]
    double, half, fourfold, level = dots
    assert double[0] == half[0] < fourfold[0] < level[0]
    assert fourfold[1] < double[1] < level[1] < half[1]


def test_the_manual_has_a_place_for_every_part(monkeypatch):
    monkeypatch.syspath_prepend(BENCHES)
    run = runpy.run_path(str(BENCHES / "run.py"))
    text = run["PAGE"].read_text() + (BENCHES.parent / "README.md").read_text()
    for name in ("machine", "headline", *run["parts"](Path())):
        assert figures.START.format(name) in text
