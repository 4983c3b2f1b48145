"""Keeps exported programs' libraries in the cache, named by their content and their target."""

import hashlib
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunebook._api.compile import compile
from tunebook._api.tune import tune
from tunebook._cache.store import Cache, Notes, database_state, key_of, toolchain
from tunebook._compiler import link
from tunebook._errors import TunebookError
from tunebook._precision.budget import read_budget
from tunebook._runtime.model import Model
from tunebook._tvm import targets


@dataclass(frozen=True)
class Options:
    """What ``torch.compile(..., options={...})`` may give."""

    db: str | os.PathLike[str] | None = None
    #: How long to tune each graph for, or for how many trials. With neither, nothing is tuned.
    time_s: float | None = None
    trials: int | None = None
    threads: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    #: Whether to notice only those changes to weights that PyTorch counts.
    trust_weights: bool = False
    #: The error allowed in each output of each graph, for which layers may compute in 16 bits.
    max_error: float | str | None = None

    @property
    def budget(self) -> float | None:
        return None if self.max_error is None else read_budget(self.max_error)

    def __post_init__(self) -> None:
        if self.max_error is not None:
            read_budget(self.max_error)
        if (self.time_s or self.trials) and self.db is None:
            raise TunebookError("tuning needs the option 'db', a folder to keep its records in")


def library_for(program: Any, threads: int, options: Options) -> Model:
    """Load the program's library, after tuning and compiling it if need be."""
    cache, target = Cache(options.cache_dir), targets.resolve(threads=threads)
    content = key_of(_content(program), str(target), toolchain(), torch.__version__, options.budget)
    db = None if options.db is None else Path(options.db).resolve()
    shared: dict[str, Any] = {"db": db, "threads": threads, "max_error": options.budget}

    def run_tuning(_: Path) -> Notes:
        tune(program, time_s=options.time_s, trials=options.trials, **shared)
        return {}

    def make(library: Path) -> Notes:
        with warnings.catch_warnings():
            # Most graphs of a model have no layer that could be narrower.
            warnings.filterwarnings("ignore", "Every layer keeps float32: no layer")
            link.export(compile(program, check=False, **shared), target, library)
        return {
            "model": "a graph of torch.compile",
            "threads": threads,
            "max_error": options.budget,
        }

    if db is not None and (options.time_s or options.trials):
        # This entry only notes that the graph was tuned. It holds while the database is there.
        key = key_of(content, db, options.time_s, options.trials)
        cache.fetch(key, run_tuning, lambda _: db.stat())
    key = key_of(content, database_state(db))
    return cache.fetch(key, make, lambda entry: entry.load(threads))


def _content(program: Any) -> str:
    graphs = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    types = [(value.shape, value.dtype) for value in inputs]
    bounds = sorted(map(str, program.range_constraints.items())), program._guards_code
    digest = hashlib.sha256(repr(([graph.code for graph in graphs], types, bounds)).encode())
    for name, tensor in {**program.state_dict, **program.constants}.items():
        digest.update(name.encode())
        digest.update(tensor.detach().contiguous().numpy())
    return digest.hexdigest()
