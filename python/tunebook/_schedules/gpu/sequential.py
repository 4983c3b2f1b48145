"""Gives threads to the kernels that no schedule can: those whose steps depend on one another."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunebook._ir.analysis import call_name, find, position
from tunebook._ir.lowering import is_handwritten
from tunebook._ir.statements import as_expr, substituted
from tunebook._kernels.kind import settings_of

_THREADS = 128


def bind_sequential(mod: tvm.IRModule) -> tvm.IRModule:
    """Where loops hold plain nests, as in a recurrent layer, the host runs the loops, and each nest
    is launched with a thread for each result. Any other such kernel, as a sort, gets one thread.
    """
    mod = mod.clone()
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and (is_handwritten(func) or settings_of(func)):
            mod[var] = _with_threads(func)
    return mod


def _with_threads(func: tirx.PrimFunc) -> tirx.PrimFunc:
    root = func.body.block if isinstance(func.body, s_tir.SBlockRealize) else None
    body = func.body if root is None else root.body
    body = _launch_nests(body) if find(body, s_tir.SBlock) else _in_one_thread(body)
    block = s_tir.SBlock([], [], [], "root", body, alloc_buffers=root and root.alloc_buffers)
    return func.with_body(s_tir.SBlockRealize([], True, block)).with_attr("tirx.is_scheduled", True)


def _launch_nests(statement: Any) -> Any:
    if isinstance(statement, tirx.SeqStmt):
        return tirx.SeqStmt([_launch_nests(part) for part in statement.seq])
    if not isinstance(statement, tirx.For | s_tir.SBlockRealize):
        return statement
    nest, *others = find(statement, s_tir.SBlockRealize)
    pairs = zip(nest.block.iter_vars, nest.iter_values, strict=True)
    independent = [value for axis, value in pairs if axis.iter_type == tirx.IterVar.DataPar]
    loops, body = [], statement
    while (
        not others
        and isinstance(body, tirx.For)
        and position(independent, body.loop_var) is not None
    ):
        loops.append(body)
        body = body.body
    if not loops and (others or independent):
        inner = _launch_nests(statement.body)
        return tirx.For(statement.loop_var, statement.min, statement.extent, statement.kind, inner)
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    place, count, indices = block * _THREADS + thread, as_expr(1), {}
    for loop in reversed(loops):
        indices[loop.loop_var] = (place // count % loop.extent).astype(str(loop.loop_var.ty.dtype))
        count *= loop.extent
    body = tirx.IfThenElse(place < count, substituted(body, indices), None)
    blocks = (count + _THREADS - 1) // _THREADS
    return _bound(block, blocks, "blockIdx.x", _bound(thread, _THREADS, "threadIdx.x", body))


def _in_one_thread(body: Any) -> Any:
    """A kernel that calls the system, as for a random key, runs only its last store on the GPU."""
    body = tvm_ffi.structural_map(body, (tirx.For, _serial))
    while isinstance(body, tirx.For) and tvm.sym.Analyzer().can_prove_equal(body.extent, 1):
        body = substituted(body.body, {body.loop_var: body.min})
    steps = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
    asks_system = any(call_name(call) == "call_extern" for call in find(body, tvm.ir.Call))
    on_host, on_device = (steps[:-1], steps[-1]) if asks_system else ([], body)
    launch = _bound(tirx.Var("thread", "int64"), 1, "threadIdx.x", on_device)
    return tirx.SeqStmt([*on_host, launch]) if on_host else launch


def _serial(loop: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def _bound(var: Any, extent: Any, tag: str, body: Any) -> Any:
    thread = tirx.IterVar(None, tirx.Var(tag, "int64"), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(var, as_expr(0), as_expr(extent), tirx.ForKind.THREAD_BINDING, body, thread)
