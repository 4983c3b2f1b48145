"""Compiles and checks the library that a ``Generator`` runs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tunebook._api.compile import Compiled, Request, write_library
from tunebook._cache.models import Decoder
from tunebook._check.inputs import Inputs
from tunebook._check.reference import onnx_runtime, without_weights
from tunebook._compiler.frontend.onnx.decoder import COUNT, MARKER, TOKENS, write_step
from tunebook._generation.sampling import Sampler

# The lengths of the past and of the new tokens in the calls that are checked. Each is short enough
# for any model's table of positions, and the longest fill several blocks of keys.
_CALLS = (0, 1), (0, 13), (5, 1), (7, 57), (61, 1)
_TEXTS, _ROOM = 3, 67


def write_decoder(source: Path, decoder: Decoder, request: Request, library: Path) -> Compiled:
    """The rewritten model is left beside the library."""
    write_step(source, step := library.with_suffix(".step"), decoder.heads, decoder.head_size)
    request = replace(request, dims={COUNT: (1, decoder.longest_part)})
    caches = without_weights(str(step)).graph.input[2:]
    samples = _made_up(caches) if request.max_error is None else _own_text(step, caches)
    return write_library(step, request, library, list(samples), True)


def _call(caches: Any, past: int, tokens: Any, room: int = _ROOM) -> Inputs:
    rng, arrays = np.random.default_rng(0), {}
    for cache in caches:
        shape = [dim.dim_value or room for dim in cache.type.tensor_type.shape.dim]
        arrays[cache.name] = rng.standard_normal(shape, "float32")
    return {TOKENS: np.array([tokens], "int64"), MARKER: np.zeros(past, "uint8"), **arrays}


def _made_up(caches: Any) -> Iterator[Inputs]:
    rng = np.random.default_rng(0)
    return (_call(caches, past, rng.integers(0, 32, count)) for past, count in _CALLS)


def _own_text(step: Path, caches: Any) -> Iterator[Inputs]:
    """Errors depend on the input, so they are judged on text that the model itself writes."""
    engine, sampler = onnx_runtime(str(step), 0), Sampler(1.0, 0.9, seed=0)
    for first in range(_TEXTS):
        tokens = [first]
        while len(tokens) <= 24:
            inputs = _call(caches, 0, tokens, len(tokens))
            if len(tokens) % 4 == 0:
                yield inputs
            tokens.append(sampler.pick(engine(inputs)[0].reshape(-1)))
