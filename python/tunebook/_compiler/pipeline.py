"""Every pass, in order: the one preparation that tuning and compiling share.

Set ``TUNEBOOK_DUMP_IR`` to a folder to have the IR written there after each pass.
"""

import itertools
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._compiler.memory import release_freed_memory
from tunebook._compiler.passes.channels_last import channels_last
from tunebook._compiler.passes.compare_bools import compare_bools
from tunebook._compiler.passes.cut_long_formulas import cut_long_formulas
from tunebook._compiler.passes.cut_tails import cut_tails
from tunebook._compiler.passes.equal_ranks import equal_ranks
from tunebook._compiler.passes.fold_constants import fold_constants, fold_the_rest
from tunebook._compiler.passes.fold_into_weights import fold_into_weights
from tunebook._compiler.passes.fold_shuffles import fold_shuffles
from tunebook._compiler.passes.fuse import fuse_operators, is_fused
from tunebook._compiler.passes.fuse_norms import fuse_norms
from tunebook._compiler.passes.integer_graph import integer_graph
from tunebook._compiler.passes.keep_scalars import keep_scalars
from tunebook._compiler.passes.keep_views import keep_views
from tunebook._compiler.passes.legalize import legalize
from tunebook._compiler.passes.lower_take import lower_take
from tunebook._compiler.passes.merge_kernels import merge_kernels
from tunebook._compiler.passes.merge_projections import merge_projections
from tunebook._compiler.passes.narrow_indices import narrow_indices
from tunebook._compiler.passes.narrow_layers import narrow_layers
from tunebook._compiler.passes.order_bindings import order_bindings
from tunebook._compiler.passes.pack_blocks import pack_blocks
from tunebook._compiler.passes.pack_integers import pack_integers
from tunebook._compiler.passes.pack_weights import pack_weights
from tunebook._compiler.passes.restore_clips import restore_clips
from tunebook._compiler.passes.simplify_indices import simplify_indices
from tunebook._compiler.passes.spell_sizes import spell_sizes
from tunebook._compiler.passes.trim_windows import trim_windows
from tunebook._compiler.passes.vector_math import with_vector_math
from tunebook._compiler.passes.widen_long_sums import widen_long_sums
from tunebook._errors import TunebookError
from tunebook._ir.calls import graphs
from tunebook._kernels.choices import Answers, Asked, Question, answering, by_rule
from tunebook._kernels.kind import Kind, with_noted_settings
from tunebook._kernels.kinds import KINDS, write_loops
from tunebook._schedules.backends import backend_of
from tunebook._tvm.messages import TVM_ERRORS, reason

#: Takes a module (or, after scheduling, a kernel) and the target, and returns a new one.
Step = Callable[[Any, Target], Any]

_PREPARED = "tunebook.prepared"
_log, _progress = logging.getLogger(__name__), logging.getLogger("tunebook.progress")
_dumps = itertools.count(1)


@dataclass(frozen=True)
class Pass:
    """One rewrite, and the steps that tidy up after it.

    Unless it is required, it runs only for a back end that rewrites, and not under --no-rewrite.
    """

    name: str
    steps: tuple[Step, ...]
    is_required: bool = False


def _stock(make: Callable[..., Any], *arguments: Any) -> Step:
    return lambda mod, _: make(*arguments)(mod)


_tvm = relax.transform
_CANONICALIZE, _DROP_UNUSED = _stock(_tvm.CanonicalizeBindings), _stock(_tvm.DeadCodeElimination)
_TO_DATAFLOW = _stock(_tvm.ConvertToDataflow, 1)
_TIDY = _CANONICALIZE, _DROP_UNUSED
_FOLD = fold_constants, *_TIDY, equal_ranks, fold_the_rest, *_TIDY
_LEGALIZE = (
    _stock(relax.backend.DispatchSampling),
    _stock(relax.backend.DispatchSortScan),
    legalize,
    _stock(_tvm.FoldConstant),
)


def _carving(*, early: bool) -> list[Pass]:
    """Return the passes with which kinds of kernel cut their own out of the graph."""
    kinds = (kind for kind in KINDS if kind.carve is not Kind.carve and kind.carves_early == early)
    return [Pass(kind.name, (kind.carve, *_TIDY)) for kind in kinds]


#: From a graph of operators to a graph of fused kernels.
GRAPH_PASSES = (
    Pass("decompose", (_stock(_tvm.DecomposeOpsForInference), _CANONICALIZE), is_required=True),
    Pass("compare_bools", (compare_bools,), is_required=True),
    Pass("lower_take", (lower_take,), is_required=True),
    Pass("integer_graph", (_TO_DATAFLOW, integer_graph, *_TIDY)),
    Pass("pack_blocks", (pack_blocks, _DROP_UNUSED)),
    Pass("fold_constants", (_TO_DATAFLOW, *_FOLD)),
    Pass("restore_clips", (restore_clips,)),
    Pass("fold_into_weights", (fold_into_weights, *_TIDY)),
    Pass("fold_shuffles", (fold_shuffles, _DROP_UNUSED)),
    Pass("trim_windows", (trim_windows,)),
    Pass("fuse_norms", (fuse_norms, *_TIDY)),
    Pass("merge_projections", (merge_projections, *_TIDY)),
    *_carving(early=True),
    Pass("channels_last", (channels_last, *_TIDY, *_FOLD)),
    Pass("narrow_layers", (narrow_layers, *_TIDY)),
    *_carving(early=False),
    Pass("pack_integers", (pack_integers, *_TIDY)),
    Pass("pack_weights", (pack_weights, *_TIDY)),
    Pass("legalize", (keep_scalars, *_LEGALIZE), is_required=True),
    Pass("widen_long_sums", (widen_long_sums,)),
    Pass("keep_views", (keep_views,)),
    Pass("cut_long_formulas", (cut_long_formulas,), is_required=True),
    Pass(
        "fuse",
        (
            spell_sizes,
            fuse_operators,
            _stock(_tvm.FuseTIR),
            with_noted_settings,
            order_bindings,
            _DROP_UNUSED,
        ),
        is_required=True,
    ),
    Pass("narrow_indices", (narrow_indices,)),
    Pass("merge_kernels", (merge_kernels, _DROP_UNUSED), is_required=True),
)

#: What no trace can say. These come after scheduling, so a kernel keeps its place in a database.
KERNEL_PASSES = (
    Pass("simplify_indices", (simplify_indices,)),
    Pass("write_loops", (write_loops,), is_required=True),
    Pass("cut_tails", (cut_tails,)),
    Pass("vector_math", (lambda func, _: with_vector_math(func),)),
)


def is_graph(mod: tvm.IRModule) -> bool:
    return any(graphs(mod))


def has_main(mod: tvm.IRModule) -> bool:
    """Tell whether the module is a model that can be run, and not just kernels or parts."""
    return any(var.name_hint == "main" for var, _ in graphs(mod))


def prepare(
    mod: tvm.IRModule,
    target: Target,
    rewrite: bool,
    answers: Answers = by_rule,
    asked: list[Asked] | None = None,
    first_pass: str = GRAPH_PASSES[0].name,
) -> tvm.IRModule:
    """Lower a graph to fused kernels. Lone kernels, and graphs that are fused, stay as they are.

    The passes' questions go to ``answers``, and are added to ``asked``. A graph from there goes on
    with its own pass as ``first_pass``.
    """
    # Fusing a second time would change the kernels, and their records would miss.
    if not is_graph(mod) or _PREPARED in mod.attrs or is_fused(mod):
        return mod
    _dump(mod, "input")
    passes = _chosen(GRAPH_PASSES, target, rewrite)
    first = [entry.name for entry in passes].index(first_pass)
    for number, current in enumerate(passes[first:], first + 1):
        if not first:  # whoever continues a preparation reports its own progress
            _progress.info("pass %d of %d: %s", number, len(passes), current.name.replace("_", " "))
        start = time.perf_counter()
        try:
            with target, answering(_noting(answers, asked, current.name, mod)):
                for step in current.steps:
                    mod = step(mod, target)
        except TVM_ERRORS as error:
            cause = f"{reason(error)} (in the pass {current.name})"
            raise TunebookError(
                f"TVM cannot lower the model: {cause}. "
                "Try --no-rewrite, which keeps the graph as it is."
            ) from error
        release_freed_memory()
        _log.debug("%s took %.2f s", current.name, time.perf_counter() - start)
        _dump(mod, current.name)
    return mod.with_attr(_PREPARED, True)


def _noting(answers: Answers, asked: list[Asked] | None, name: str, mod: tvm.IRModule) -> Answers:
    if asked is None:
        return answers

    def answer(question: Question) -> str:
        asked.append(Asked(question, answers(question), name, mod))
        return asked[-1].answer

    return answer


def finish_kernel(
    func: tirx.PrimFunc, target: Target, rewrite: bool, name: str | None = None
) -> tirx.PrimFunc:
    """Run the late passes on a scheduled kernel. Only one with a ``name`` is dumped."""
    if name:
        _dump(func, f"schedule-{name}")
    for current in _chosen(KERNEL_PASSES, target, rewrite):
        for step in current.steps:
            func = step(func, target)
        if name:
            _dump(func, f"{current.name}-{name}")
    return func


def _chosen(passes: tuple[Pass, ...], target: Target, rewrite: bool) -> list[Pass]:
    rewrites = rewrite and backend_of(target).rewrites
    return [entry for entry in passes if entry.is_required or rewrites]


def _dump(program: Any, name: str) -> None:
    if folder := os.environ.get("TUNEBOOK_DUMP_IR"):
        stem = re.sub(r"[^\w-]", "_", name)[:120]
        path = Path(folder, f"{next(_dumps):03}-{stem}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(program.script(), encoding="utf-8")
        _log.debug("wrote %s", path)
