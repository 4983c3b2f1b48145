"""Profiles a library's file."""

from pathlib import Path

from tunebook._errors import TunebookError
from tunebook._measure.timing_lock import timing_turn
from tunebook._runtime import processor
from tunebook._runtime.inputs import choose_inputs, read_arrays
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model
from tunebook._runtime.profile import Profile, profile_of


def profile(library: Path, inputs: Path | None, repeat: int | None, threads: int | None) -> Profile:
    executable, signature = open_ours(library)
    if processor.device_of(signature) != processor.CPU:
        raise TunebookError(
            "only a library for a CPU can be profiled. `tunebook run` times any library as a whole."
        )
    model = Model(executable, signature, threads)
    arrays = choose_inputs(library, signature, None if inputs is None else read_arrays(inputs))
    with timing_turn():
        return profile_of(model, signature, arrays, repeat)
