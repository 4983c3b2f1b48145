"""Calls of a model whose sizes vary."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax

from tunebook import TunebookError
from tunebook._compiler.executable import build_model
from tunebook._compiler.prepared import prepare_all
from tunebook._tvm import targets

LONGEST, WIDTH = 2000, 64


@pytest.fixture(scope="module")
def model():
    """Adds a row to a cache, and doubles a mark for each earlier row."""
    past, builder = tvm.ir.Var("past", "int64"), relax.BlockBuilder()
    cache = relax.Var("cache", relax.TensorType((past, WIDTH), "float32"))
    marks = relax.Var("marks", relax.TensorType((past,), "float32"))
    with builder.function("main", [cache, marks]):
        row = relax.const(np.ones((1, WIDTH), "float32"))
        longer = builder.emit(relax.op.concat([cache, row]))
        builder.emit_func_output([longer, relax.op.add(marks, marks)])
    prepared = prepare_all([builder.get()], targets.resolve(), None, True)
    bounded = replace(prepared.models[0], bounds={"past": (0, LONGEST)})
    sources = {kernel.name: "default" for kernel in prepared.kernels}
    return build_model(replace(prepared, models=[bounded]), bounded.mod.clone(), sources)


def zeros(*shape):
    return np.zeros(shape, "float32")


def test_a_size_out_of_range_or_in_dispute_is_named(model):
    assert [t.shape for t in model.inputs] == [("past", WIDTH), ("past",)]
    assert [t.shape for t in model.outputs] == [(None, WIDTH), ("past",)]
    with pytest.raises(TunebookError, match=r"'past' is 2001 in input 'cache', .* for 0 to 2000"):
        model(zeros(LONGEST + 1, WIDTH), zeros(LONGEST + 1))
    with pytest.raises(TunebookError, match="'past' is 4 in input 'marks', but 3 in input 'cache'"):
        model(zeros(3, WIDTH), zeros(4))


def test_a_cache_grows_from_nothing_with_no_copy_and_memory_stays_level(model):
    cache = zeros(0, WIDTH)
    assert model(cache, zeros(0))["output_1"].shape == (0,)
    for past in range(LONGEST):
        cache = model(cache, zeros(past))["output_0"]
        assert cache.ctypes.data % 64 == 0  # so the next call takes it as it is
    assert cache.shape == (LONGEST, WIDTH)
    assert (cache == 1).all()
    # The last output, and twice a call's peak to spare. A block of each size would be 500 MB.
    assert cache.nbytes <= model._model._executable.held_bytes() <= 4 * cache.nbytes
