"""How a trace tells which sketch made it, and which knob each of its samples is.

A trace of ours begins by sampling each knob in order. A sample holds its list of values and the
choice, but no name. Where the knobs are those of release 0.1, the table below names them. Any
other trace carries a label: an annotation that the next instruction takes off again, so that the
program is the same without it and stock TVM replays it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm.s_tir import Schedule

_LABEL = "tunebook.knobs"

_TILES = ("rows", "vectors", "chunk", "group", "rows_first", "depth", "unroll", "pack", "pad")
_ROWS = {"vectors": [1, 2, 4, 8], "parallel": [0, 1]}
_PARTIALS, _BY_ROW = {"partials": [1, 2, 4, 8]}, {"by_row": [0, 1]}
_THREADS = {"threads": None, "unroll": [0, 16, 64]}
#: By the start of a sketch's name, each set of knobs that it had in release 0.1, with their values
#: (None for those that depend on the kernel). Stored records rely on this: never change it.
_RELEASED: Mapping[str, Sequence[Mapping[str, list[int] | None]]] = {
    "tiles": [dict.fromkeys(_TILES)],
    "rows": [_ROWS, _ROWS | _PARTIALS, _ROWS | _BY_ROW, _ROWS | _PARTIALS | _BY_ROW],
    "outer": [{"parallel": [0, 1]}],
    "threads": [_THREADS, _THREADS | {"shared_sums": [0, 1]}],
}


def released(sketch: str, samples: Sequence[Sequence[Any]]) -> list[str] | None:
    """Name the knobs of a trace with no label, if that sketch sampled these lists of values."""
    for knobs in _RELEASED.get(sketch.partition("-")[0], ()):
        pairs = zip(knobs.values(), samples, strict=False)
        if len(knobs) == len(samples) and all(was in (None, list(now)) for was, now in pairs):
            return list(knobs)
    return None


def label(sch: Schedule, block: Any, sketch: str, knobs: Mapping[str, Sequence[Any]]) -> None:
    """Write the names of a sketch and its knobs into the trace, unless the table has them."""
    if released(sketch, list(knobs.values())) != list(knobs):
        sch.annotate(block, _LABEL, " ".join([sketch, *knobs]))
        sch.unannotate(block, _LABEL)


def labelled(instructions: list[Any]) -> tuple[str, list[str]] | None:
    """Return the names of the sketch and its knobs, if the trace has a label."""
    for kind, inputs, attributes, _ in instructions:
        if kind == "Annotate" and attributes[0] == _LABEL:
            sketch, *knobs = str(inputs[1]).strip('"').split()
            return sketch, knobs
    return None
