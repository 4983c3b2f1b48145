"""Keeps the libraries of exported programs on disk, named by their content and their target."""

import hashlib
import importlib.metadata
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunebook._api.compile import compile
from tunebook._api.tune import tune
from tunebook._compiler import link
from tunebook._core import __version__
from tunebook._errors import TunebookError
from tunebook._precision.budget import read_budget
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


def library_for(program: Any, threads: int, options: Options) -> Path:
    """Return the path of the program's library, after tuning and compiling it if need be."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(options.cache_dir or Path(home, "tunebook"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a library is code
    target = targets.resolve(threads=threads)
    versions = __version__, torch.__version__, importlib.metadata.version("apache-tvm")
    content = _digest(_content(program), str(target), versions, options.budget)
    db = None if options.db is None else Path(options.db).resolve()
    shared: dict[str, Any] = {"db": db, "threads": threads, "max_error": options.budget}
    if db is not None and (options.time_s or options.trials):
        mark = folder / f"{_digest(content, db, options.time_s, options.trials)}.tuned"
        if not (mark.exists() and db.exists()):
            tune(program, time_s=options.time_s, trials=options.trials, **shared)
            mark.touch()
    records = sorted(db.glob("*.json*")) if db else []
    state = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in records]
    path = folder / f"{_digest(content, db, state)}.so"
    if not path.exists():
        with warnings.catch_warnings():
            # Most graphs of a model have no layer that could be narrower.
            warnings.filterwarnings("ignore", "Every layer keeps float32: no layer")
            link.export(compile(program, check=False, **shared), target, path)
    return path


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


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
