"""Writes the model table of docs/benchmarks.md, and the chart docs/speed.svg.

    python benches/zoo_table.py

It measures nothing. The figures are those that zoo_speed.py has stored in results/zoo.json.
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from html import escape
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS, DOCS = HERE / "results/zoo.json", HERE.parent / "docs"
START, END = "<!-- benches/zoo_table.py writes from here -->", "<!-- to here -->"

NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "tunebook": "tunebook"}
HEADINGS = (
    *("Model", *NAMES.values(), "Speed", "Spread", "On one thread"),
    *("Memory", "Size", "Compiling", "Error"),
)

# These show on white and on black alike, since an image cannot ask a page for its colours.
INK, COLOURS = "#76808b", {"onnxruntime": "#2f81f7", "openvino": "#d97706"}
WIDTH, LEFT, RIGHT = 720, 190, 670
BAR, ROW = 10, 27


def groups(models):
    """Split the models by their weights, leaving out a kind that has none."""
    titles = {False: "Float32 models", True: "Quantised and float16 models"}
    split = {
        title: {name: own for name, own in sorted(models.items()) if own["is_quantised"] == kind}
        for kind, title in titles.items()
    }
    return {title: group for title, group in split.items() if group}


def mean(group, figure):
    """Return the geometric mean as text, or nothing unless every model has the figure."""
    values = [own.get(figure) for own in group.values()]
    return "" if None in values else f"{statistics.geometric_mean(values):.2f}"


def cells(name, own):
    return [
        f"`{name}`",
        *(f"{own['ms'][engine]:.1f} ms" if engine in own["ms"] else "" for engine in NAMES),
        f"{own['speed']:.2f}",
        "{:.2f} to {:.2f}".format(*own["spread"]),
        f"{own['one_thread']:.2f}" if "one_thread" in own else "",
        f"{own['peak_mb']['tunebook'] / own['peak_mb']['onnxruntime']:.2f}",
        f"{own['size']:.2f}",
        f"{own['compile_s']:.0f} s" if "compile_s" in own else "",
        f"{own['error']:.0e}",
    ]


def setups(models):
    """Return a sentence for each setup. Models are named only if they do not all share one."""
    users = defaultdict(list)
    for name, own in sorted(models.items()):
        setup = own["setup"]
        versions = ", ".join(f"{NAMES[key]} {value}" for key, value in setup["versions"].items())
        machine = f"{setup['cores']} cores of {setup['processor']}"
        users[f"on {machine}, in {setup['rounds']} turns, with {versions}."].append(f"`{name}`")
    if len(users) == 1:
        return [f"Taken {text}" for text in users]
    return [f"{', '.join(names)}: taken {text}" for text, names in users.items()]


def table(models):
    paragraphs = setups(models)
    for title, group in groups(models).items():
        means = {"Model": "Geometric mean", "Speed": mean(group, "speed")}
        means["On one thread"] = mean(group, "one_thread")
        rows = [
            (title, *HEADINGS[1:]),
            ["---"] * len(HEADINGS),
            *(cells(name, own) for name, own in group.items()),
            [means.get(heading, "") for heading in HEADINGS],
        ]
        paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(paragraphs)


def text(x, y, words, anchor="start", style=""):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}"{style}>{escape(words)}</text>'


def bar(start, end, y, peer):
    place = f'x="{min(start, end):.1f}" y="{y}" width="{max(abs(end - start), 1):.1f}"'
    return f'<rect {place} height="{BAR}" fill="{COLOURS[peer]}"/>'


def chart(models):
    """Draw each speed as a bar from 1, on a scale where a half is as long as a double."""
    speeds = [speed for own in models.values() for speed in own["over"].values()]
    low, high = math.log(min(0.8, *speeds)), math.log(max(1.25, *speeds))

    def x_of(speed):
        return LEFT + (math.log(speed) - low) / (high - low) * (RIGHT - LEFT)

    level, bold, small = x_of(1), ' font-weight="bold"', ' font-size="11"'
    title = "tunebook's speed with no tuning"
    parts = [text(0, 16, title, style=bold)]
    for x, peer in zip((LEFT + 80, LEFT + 260), COLOURS, strict=True):
        parts += [bar(x, x + 16, 7, peer), text(x + 22, 16, f"over {NAMES[peer]}")]
    parts += [text(level - 8, 44, "← slower", "end"), text(level + 8, 44, "faster →")]
    y = 44
    for heading, group in groups(models).items():
        parts.append(text(0, y + 14, heading, style=bold))
        y += 24
        for name, own in sorted(group.items(), key=lambda item: -item[1]["speed"]):
            parts.append(text(0, y + 15, name))
            for peer, speed in own["over"].items():
                top, end = y + (BAR + 1) * list(COLOURS).index(peer), x_of(speed)
                x, anchor = (end + 4, "start") if speed >= 1 else (end - 4, "end")
                parts += [
                    bar(level, end, top, peer),
                    text(x, top + 9, f"{speed:.2f}", anchor, small),
                ]
            y += ROW
    parts.append(f'<path d="M{level:.1f} 32V{y}" stroke="{INK}"/>')
    parts.append(text(level, y + 16, "1: the same speed", "middle"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 24}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}" role="img">'
    )
    return "\n".join([head, f"<title>{escape(title)}</title>", *parts, "</svg>", ""])


def write(models, docs):
    page = docs / "benchmarks.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    if END not in rest:
        sys.exit(f"{page} needs the lines {START} and {END} around its table.")
    after = rest.partition(END)[2]
    page.write_text(f"{before}{START}\n\n{table(models)}\n\n{END}{after}", encoding="utf-8")
    (docs / "speed.svg").write_text(chart(models), encoding="utf-8")


if __name__ == "__main__":
    if not RESULTS.exists():
        sys.exit(f"{RESULTS} is absent. Run zoo_speed.py first.")
    write(json.loads(RESULTS.read_text()), DOCS)
