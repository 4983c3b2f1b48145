"""Loads an ONNX model's library from the cache, after compiling and checking it if need be.

A process of its own compiles, so the caller's imports no compiler and cannot be crashed by it.
"""

import json
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tunebook._cache.digests import digest_of
from tunebook._cache.store import Cache, Entry, Notes, database_state, key_of, toolchain
from tunebook._errors import TunebookError
from tunebook._runtime.model import Model
from tunebook._runtime.threads import thread_count, usable_cores

_WORKER = "tunebook._cli.cache_worker"
# These come from a fault of the compiler's. Any other signal was sent, and may not come again.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class Decoder(NamedTuple):
    """How a language model is compiled for generation."""

    #: The most tokens that one call reads.
    longest_part: int
    #: These stand in for sizes of its past that the model only names.
    heads: int | None
    head_size: int | None


@dataclass(frozen=True)
class Settings:
    """All that decides a library, beside the model and the machine."""

    threads: int | None = None
    max_error: float | None = None
    db: Path | None = None
    #: The sizes of named dimensions. A name that the model lacks is ignored.
    dims: Mapping[str, int] = field(default_factory=dict)
    decoder: Decoder | None = None


@dataclass(frozen=True)
class Cached:
    #: None if the model was refused. The notes then have the ``refusal``.
    model: Model | None
    #: They include the model's ``interface``, if ONNX Runtime can load it.
    notes: Notes


def load_cached(source: Path | bytes, settings: Settings, cache: Cache | None = None) -> Cached:
    """A refusal is kept like a library. What may pass, such as a full disk, raises instead."""
    cache = cache or Cache()
    threads = min(thread_count(settings.threads), usable_cores())
    digest, dims = digest_of(source, cache), dict(sorted(settings.dims.items()))
    state = threads, settings.max_error, database_state(settings.db), dims, settings.decoder
    name = (
        f"a model of {len(source)} bytes" if isinstance(source, bytes) else str(source.absolute())
    )

    messages: list[str] = []

    def make(library: Path) -> Notes:
        if isinstance(model := source, bytes):
            (path := library.with_suffix(".onnx")).write_bytes(model)
        else:
            path = model
        job = {"model": str(path), "name": name, "library": str(library), "threads": threads}
        job |= {"max_error": settings.max_error, "db": settings.db and str(settings.db)}
        notes = _in_worker(
            job | {"dims": dims, "decoder": settings.decoder}, library.with_suffix(".answer")
        )
        if digest_of(source, cache) != digest:
            raise TunebookError("its file changed while it was being compiled")
        messages.extend(notes.pop("warnings", ()))
        return notes | {"model": name, "threads": threads, "max_error": settings.max_error}

    def read(entry: Entry) -> Cached:
        return Cached(None if "refusal" in entry.notes else entry.load(threads), entry.notes)

    cached = cache.fetch(key_of(digest, toolchain(), state), make, read)
    if messages:  # only now, since a warning may be set to raise
        warnings.warn(f"tunebook has compiled {name}, but {'; '.join(messages)}", stacklevel=2)
    return cached


def _in_worker(job: Mapping[str, object], answer: Path) -> Notes:
    if getattr(sys, "frozen", False):  # its executable would start the whole program again
        raise TunebookError("a frozen program has no Python to compile with")
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    done = subprocess.run(
        [sys.executable, "-P", "-m", _WORKER, json.dumps(job), str(answer)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if is_terminal else subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if answer.exists():
        notes: Notes = json.loads(answer.read_bytes())
        if "obstacle" in notes:
            raise TunebookError(notes["obstacle"])
        return notes
    if -done.returncode in _CRASHES:
        return {"refusal": f"the compiler crashes, with {signal.Signals(-done.returncode).name}"}
    said = (done.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
    cause = said or f"status {done.returncode}, perhaps for lack of memory"
    raise TunebookError(f"the compiler's process failed: {cause}")
