"""Finds a kernel's own records in a database."""

import os
from collections.abc import Iterator
from pathlib import Path

import tvm
import tvm_ffi
from tvm.target import Target

from tunebook._dispatch.rule import Exact, Rule, replayed
from tunebook._errors import TunebookError
from tunebook._records import files
from tunebook._records.database import Database, Trial, workload_key
from tunebook._tvm.targets import from_record
from tunebook._tvm.upgrade import read_workload
from tunebook._tvm.workloads import workload_line

PathLike = str | os.PathLike[str]


def stored_module(line: str) -> tvm.IRModule | None:
    """Return a stored workload, or None if it cannot be read or upgraded."""
    try:
        return read_workload(line)
    except TunebookError:
        return None


class History:
    """A database, seen as modules and schedules."""

    def __init__(self, path: PathLike, *, must_exist: bool = True) -> None:
        folder = Path(path)
        if folder.is_file() and folder.name.startswith((files.WORKLOAD_FILE, files.RECORD_FILE)):
            folder = folder.parent
        if must_exist and not folder.is_dir():
            raise TunebookError(f"there is no database folder {folder}; `tunebook tune` makes one")
        self.database = Database(folder)
        self._modules: dict[str, tvm.IRModule | None] = {}

    def module(self, line: str) -> tvm.IRModule | None:
        if line not in self._modules:
            self._modules[line] = stored_module(line)
        return self._modules[line]

    def _is_same(self, line: str, mod: tvm.IRModule) -> bool:
        stored = self.module(line)
        return stored is not None and bool(tvm_ffi.structural_equal(stored, mod))

    def find(self, mod: tvm.IRModule) -> list[tuple[int, str]]:
        """Return the number and line of each stored workload that is this kernel.

        Equal kernels may name their blocks differently, so a trace must be applied to the stored
        workload that it was made for.
        """
        return self._find(mod, workload_line(mod))

    def _find(self, mod: tvm.IRModule, own_line: str) -> list[tuple[int, str]]:
        same_key = self.database.workloads(workload_key(own_line))
        return [(number, line) for number, line in same_key if self._is_same(line, mod)]

    def add(self, mod: tvm.IRModule) -> tuple[int, str]:
        own_line = workload_line(mod)
        self.database.add_workload(own_line, lambda line: self._is_same(line, mod))
        return self._find(mod, own_line)[0]

    def serving(self, workloads: list[int], target: Target) -> Iterator[Trial]:
        """Yield the records of these workloads that may be exact for the target, best first."""
        rule = Rule(target)

        def trials() -> Iterator[Trial]:
            winners = set()
            for workload in workloads:
                for winner in self.database.winners(workload):
                    if rule.device_rank(winner.target) == 0:
                        winners.add(winner.line)
                        yield winner
            ranked = self.database.ranked(workloads, rule.wanted)
            yield from (trial for trial in ranked if trial.line not in winners)

        return rule.serving(trials())

    def exact(self, mod: tvm.IRModule, target: Target | None) -> Iterator[Exact]:
        """Yield the kernel's exact records, best first. With no target, those of every target.

        Only as many traces are replayed as the caller takes.
        """
        found = self.find(mod)
        numbers, stored = [number for number, _ in found], [self.module(line) for _, line in found]
        trials = self.serving(numbers, target) if target else self.database.ranked(numbers, None)
        for trial in trials:
            if exact := replayed(
                trial, stored, target or from_record(trial.target) or Target("llvm")
            ):
                yield exact
