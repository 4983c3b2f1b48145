"""Stored records keep their decisions when a release changes a sketch's knobs."""

import pytest
import tvm_ffi
from tvm_support import HOST, commit_tiles

from tunebook._compiler.frontend.named import named_kernel
from tunebook._dispatch.lookup import Dispatch
from tunebook._kernels.rows.rows import Rows
from tunebook._kernels.tiles.cost_model import TileModel
from tunebook._schedules import backends
from tunebook._schedules.decode import Decoder
from tunebook._tvm.meta_schedule import replay, trace_json

MATMUL = named_kernel("matmul:32x64x64")
CHANGES = {
    "a longer list": lambda knobs: knobs | {"unroll": sorted([*knobs["unroll"], 3, 16])},
    "a value gone": lambda knobs: knobs | {"rows": [n for n in knobs["rows"] if n != 3]},
    "a new knob": lambda knobs: {"prefetch": [0, 1]} | knobs,
    "another order": lambda knobs: dict(reversed(knobs.items())),
}


def change_tiles(monkeypatch, change):
    knobs, base = TileModel._knobs, TileModel._base
    monkeypatch.setattr(TileModel, "_knobs", lambda self: CHANGES[change](knobs(self)))
    if change == "a new knob":
        monkeypatch.setattr(TileModel, "_base", lambda self: base(self) | {"prefetch": 1})


def made(mod, **tile):
    sketch = backends.own_sketches(mod, HOST)[0]
    point = sketch.model.around(tile) if tile else sketch.guesses()[0]
    return sketch.name, point, sketch.apply(mod, HOST, point)


@pytest.mark.parametrize("change", CHANGES)
def test_an_old_record_decodes_and_lends_after(change, monkeypatch, tmp_path):
    name, point, sch = made(MATMUL, rows=3, vectors=2)
    commit_tiles(tmp_path, MATMUL, 1e-3, rows=3, vectors=2)
    change_tiles(monkeypatch, change)

    sketch, decoded = Decoder(MATMUL, HOST).decode(trace_json(sch.trace))

    added = {"prefetch": 0} if change == "a new knob" else {}
    assert (sketch.name, decoded) == (name, point | added)
    loan = Dispatch(tmp_path, (), True).answer(named_kernel("matmul:96x64x64"), HOST).loan
    assert loan.point["rows"] == (4 if change == "a value gone" else 3)


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_record_replays_and_decodes_with_and_without(change, monkeypatch):
    change_tiles(monkeypatch, change)
    name, point, sch = made(MATMUL, rows=2, vectors=2)
    trace = trace_json(sch.trace)
    assert Decoder(MATMUL, HOST).decode(trace)[1] == point
    assert tvm_ffi.structural_equal(replay(trace, MATMUL, HOST).mod, sch.mod)

    monkeypatch.undo()
    point.pop("prefetch", None)
    sketch, decoded = Decoder(MATMUL, HOST).decode(trace)
    assert (sketch.name, decoded) == (name, point)


def test_the_optional_knobs_of_rows_are_told_apart_after_their_lists_change(monkeypatch):
    mod, start = named_kernel("softmax:16x300"), Rows.__init__
    _, point, old = made(mod)

    def with_other_lists(self, *arguments):
        start(self, *arguments)
        self.knobs["partials"] = [1, 2]

    monkeypatch.setattr(Rows, "__init__", with_other_lists)
    for sch in (old, made(mod)[2]):
        assert Decoder(mod, HOST).decode(trace_json(sch.trace))[1] == point
    assert tvm_ffi.structural_equal(mod, named_kernel("softmax:16x300"))
