"""Which levels of ``x86-64`` a model needs code for, and the check of each that runs here."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tunebook._check.first_difference import Rebuild
from tunebook._check.verdict import Check
from tunebook._compiler.executable import CompiledModel
from tunebook._errors import TunebookError
from tunebook._kernels.formats.table import FORMATS
from tunebook._tvm import portable, targets

_FLOAT_FORMATS = {None, *(format.name for format in FORMATS if format.data == "float32")}

_progress = logging.getLogger("tunebook.progress")


def other_targets(first: Any) -> Iterator[Any]:
    """Yield the targets that are left to build. VNNI makes a difference only to integer kernels."""
    if not isinstance(first, CompiledModel):
        raise TunebookError(f"the target {portable.NAME} needs a module with a function main")
    own = portable.level_of(first.target)
    assert own is not None
    has_integers = any(kernel.format not in _FLOAT_FORMATS for kernel in first.signature.kernels)
    for level in portable.LEVELS:
        if level != own and (has_integers or not level.base):
            _progress.info("compiling for %s", level.name)
            yield targets.resolve(level.config(first.signature.target.get("num-cores")))


def check_levels(model: CompiledModel, run: Callable[..., Check], rebuild: Rebuild | None) -> Check:
    """``run`` checks the library at one level. The first is the one that ``rebuild`` builds."""
    first, *others = filter(None, (portable.level_of(e.target) for e in (model, *model.others)))
    check = run(level=first.name, rebuild=rebuild)
    for level in others:
        if level.runs_here and check.status == "passed":
            found = run(level=level.name)
            if found.status == "failed":
                return replace(found, reason=f"in its code for {level.name}, {found.reason}")
    unchecked = [level.name for level in others if not level.runs_here]
    if check.status != "passed" or not unchecked:
        return check
    note = f"This processor cannot run its code for {', '.join(unchecked)}, so that is unchecked"
    return replace(check, reason=". ".join(filter(None, (check.reason, note))))
