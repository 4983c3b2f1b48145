"""Puts figures into the manual: text between marks, and the chart of speed against error."""

import math
from html import escape
from statistics import geometric_mean

COLUMNS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO in float32",
    "openvino_as_it_comes": "OpenVINO as it comes",
    "float32": "tunebook in float32",
    "1%": "At 1%",
    "5%": "At 5%",
}
START, END = "<!-- benches/run.py writes from here: {} -->", "<!-- to here -->"

# These show on white and on black alike, since an image cannot ask a page for its colours.
INK = "#76808b"
COLOURS = dict(
    zip(COLUMNS, ("#76808b", "#d97706", "#db2777", "#2f81f7", "#16a34a", "#9333ea"), strict=True)
)
LEFT, RIGHT, TOP, BOTTOM = 50, 540, 30, 300
# Errors run over these powers of ten. Smaller ones are drawn at the left edge.
LEAST, MOST = -7, -1


def fill(page, name, text):
    before, start, rest = page.read_text(encoding="utf-8").partition(START.format(name))
    if END not in rest:
        raise SystemExit(f"{page} needs the lines {START.format(name)} and {END}.")
    after = rest.partition(END)[2]
    page.write_text(f"{before}{start}\n\n{text.strip()}\n\n{END}{after}", encoding="utf-8")


def speeds(models, column):
    return [own[column]["over_best_peer"] for own in models.values() if column in own]


def headline(models):
    def figure(column):
        own = speeds(models, column)
        return f"{geometric_mean(own):.2f} times ({min(own):.2f} to {max(own):.2f})"

    text = (
        f"With no tuning, {len(models)} real models run in float32 at {figure('float32')} the "
        f"speed of the faster of ONNX Runtime and OpenVINO, both in float32.\n"
        f"With `--max-error 1%` that is {figure('1%')}."
    )
    if narrow := speeds(models, "5%"):
        text += f" With 5% and samples, {len(narrow)} of them reach {figure('5%')}."
    if speeds(models, "openvino_as_it_comes"):
        text += (
            "\nAs installed, OpenVINO computes in bfloat16 where the processor has it, and is then "
            f"faster than our float32.\nHere it has {figure('openvino_as_it_comes')} that speed."
        )
    return text


def chart(models):
    """Draw a dot for each model and engine."""
    top = math.ceil(2 * max(max(speeds(models, column), default=1) for column in COLUMNS)) / 2

    def place(error, speed):
        power = min(max(math.log10(error or 10**LEAST), LEAST), MOST)
        x = LEFT + (power - LEAST) / (MOST - LEAST) * (RIGHT - LEFT)
        return round(x, 1), round(BOTTOM - speed / top * (BOTTOM - TOP), 1)

    def text(x, y, words, anchor="middle"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    def dot(x, y, column, radius=3.5):
        return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{COLOURS[column]}" opacity="0.8"/>'

    title = "Speed over the faster float32 peer, against error"
    parts = [f"<title>{title}</title>", text(LEFT, 14, title, "start")]
    for speed in (half / 2 for half in range(int(2 * top) + 1)):
        y, weight = place(0, speed)[1], 1 if speed == 1 else 0.25
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" stroke-width="{weight}"/>')
        parts.append(text(LEFT - 10, y + 4, f"{speed:g}", "end"))
    for power in range(LEAST, MOST + 1):
        label = f"{10.0**power * 100:g}%" if power > -5 else f"1e{power}"
        parts.append(text(place(10.0**power, 0)[0], BOTTOM + 18, label))
    parts.append(
        text((LEFT + RIGHT) / 2, BOTTOM + 38, "error against ONNX Runtime; a dot for each model")
    )
    for number, (column, label) in enumerate(COLUMNS.items()):
        found = (own[column] for own in models.values() if column in own)
        parts += (dot(*place(own["error"], own["over_best_peer"]), column) for own in found)
        y = TOP + 22 * number
        parts += dot(RIGHT + 24, y, column, 5), text(RIGHT + 36, y + 4, label, "start")
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="730" viewBox="0 0 730 {BOTTOM + 46}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}" role="img">'
    )
    return "\n".join([head, *parts, "</svg>", ""])
