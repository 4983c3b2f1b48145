"""Makes a kernel raise on an index that comes from data and is out of range.

Dividing an integer by zero would crash the process too, and is caught in the same way. So is a
condition that the frontend has marked as required.

A vector loop cannot raise, and TVM loses an error from a parallel one. So the kernel first runs a
small serial program, which is its unscheduled form cut down to the work that finds those indices.
For an embedding, that is one loop over the token ids.

This is a step of building, after scheduling, so a kernel keeps its identity in a database.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunebook._ir.analysis import call_name, find, position
from tunebook._ir.statements import substituted

Expr = Any
Stmt = Any

#: The attribute of a kernel that keeps its indices in range by itself.
SAFE_INDICES = "tunebook.safe_indices"
#: The annotation of a block whose results must all be true. It holds the error's message.
REQUIRED = "tunebook.required"

# Sorts and searches have these. They make their own indices, and checking would repeat their work.
_NOT_FOLLOWED = (tirx.While, tirx.Break, tirx.Continue, tirx.DeclBuffer)
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


def with_safe_indices(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    return kernel.with_attr(SAFE_INDICES, True)


def check_indices(scheduled: tvm.IRModule, unscheduled: tvm.IRModule) -> None:
    """Add the checks to the kernels of ``scheduled``, which must be for a CPU."""
    for var, plain in unscheduled.functions_items():
        if isinstance(plain, tirx.PrimFunc) and _may_have_hazards(plain):
            name = str(var.name_hint)
            scheduled[name] = _checked(scheduled[name], plain, name)


def _may_have_hazards(func: tirx.PrimFunc) -> bool:
    if func.attrs.get(SAFE_INDICES):
        return False
    if any(REQUIRED in block.annotations for block in find(func.body, s_tir.SBlock)):
        return True
    indices = [load.indices for load in find(func.body, tvm.ir.TensorLoad)]
    indices += [store.indices for store in find(func.body, tirx.BufferStore)]
    indices += [n.b for kind in _DIVISIONS for n in find(func.body, kind) if _is_integer(n)]
    named = [n.value for kind in (tirx.Bind, tirx.Let) for n in find(func.body, kind)]
    named += [block.iter_values for block in find(func.body, s_tir.SBlockRealize)]
    if not find([*indices, *named], tvm.ir.TensorLoad):
        return False
    calls_out = any("call_" in call_name(call) for call in find(func.body, tvm.ir.Call))
    return not calls_out and not any(find(func.body, kind) for kind in _NOT_FOLLOWED)


def _is_integer(expr: Expr) -> bool:
    return "int" in str(expr.ty.dtype)


def _checked(func: tirx.PrimFunc, plain: tirx.PrimFunc, name: str) -> tirx.PrimFunc:
    cutter = _Cutter(_plain_loops(plain, func), name)
    checks = cutter.checks()
    if checks is None or any(position(func.params, b) is not None for b in cutter.recomputed):
        return func
    steps = [tirx.AllocBuffer(cutter.fault), tirx.BufferStore(cutter.fault, 0, [0])]
    steps.append(cutter.unless_failed(_own_scope(checks)))
    for number, cause in enumerate(cutter.causes, 1):
        kind = tvm.ir.StringImm("IndexError" if "out of range" in cause else "ValueError")
        parts = [tvm.ir.StringImm(cause)]
        # The condition comes first, whatever the names of the parameters say.
        steps.append(tirx.AssertStmt(cutter.fault[0] != number, kind, parts))
    body = tirx.SeqStmt([*steps, _own_scope(func.body)])
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "checked", body))
    return func.with_body(root)


def _own_scope(body: Stmt) -> Stmt:
    """Keep the body's allocations inside it, since a failed assertion frees nothing.

    TVM lifts allocations to the nearest pragma, and this one only restates a default.
    """
    return tirx.AttrStmt(0, "pragma_auto_unroll_max_step", tirx.const(0), body)


def _plain_loops(plain: tirx.PrimFunc, func: tirx.PrimFunc) -> Stmt:
    """Return the body of ``plain`` on the buffers of ``func``, with no blocks or ``Let``."""
    asserting = tvm_ffi.structural_map(plain.body, (s_tir.SBlock, _with_assertion))
    mod = tvm.IRModule({"main": s_tir.renew_defs(plain.with_body(asserting))})
    for step in ("LowerInitBlock", "ConvertBlocksToOpaque", "LowerMatchBuffer", "LowerOpaqueBlock"):
        mod = getattr(s_tir.transform, step)()(mod)
    pairs = list(zip(mod["main"].params, func.params, strict=True))
    for ours, theirs in list(pairs):
        if tirx.is_buffer_var(ours):
            pairs += zip(ours.shape, theirs.shape, strict=True)
    body = substituted(mod["main"].body, {a: b for a, b in pairs if isinstance(a, tvm.ir.Var)})
    inline = (tirx.Let, lambda let: substituted(let.body, {let.var: let.value}))
    return tvm_ffi.structural_map(body, inline)


def _with_assertion(block: Any) -> Any:
    """Have a required block assert the value that it stores."""
    if REQUIRED not in block.annotations:
        return block
    kind, cause = map(tvm.ir.StringImm, ("ValueError", str(block.annotations[REQUIRED])))
    body = tirx.SeqStmt([block.body, tirx.AssertStmt(block.body.value, kind, [cause])])
    return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body)


def _uses(root: Any, var: Any) -> bool:
    return position(find(root, tvm.ir.Var), var) is not None


def _sequence(steps: Sequence[Stmt | None]) -> Stmt | None:
    kept = [step for step in steps if step is not None]
    return tirx.SeqStmt(kept) if len(kept) > 1 else next(iter(kept), None)


def _hazards(expr: Expr, guards: tuple[Expr, ...] = ()) -> Iterator[tuple[Any, tuple[Expr, ...]]]:
    """Yield each load and division, inner ones first, with the conditions that lead to it."""
    outermost = []

    def stop_at(node: Any) -> Any:
        if isinstance(node, tvm.ir.Call) and call_name(node) != "if_then_else":
            return tvm_ffi.WalkResult.ADVANCE
        outermost.append(node)
        return tvm_ffi.WalkResult.SKIP

    kinds = (tvm.ir.TensorLoad, tirx.Select, tvm.ir.Call, *_DIVISIONS)
    tvm_ffi.structural_walk(expr, [(kind, stop_at) for kind in kinds], order="pre")
    for node in outermost:
        if isinstance(node, (tvm.ir.TensorLoad, *_DIVISIONS)):
            operands = [node.a, node.b] if isinstance(node, _DIVISIONS) else node.indices
            yield from _hazards(operands, guards)
            yield node, guards
            continue
        is_select = isinstance(node, tirx.Select)
        test, yes, no = (
            (node.condition, node.true_value, node.false_value) if is_select else node.args
        )
        yield from _hazards(test, guards)
        yield from _hazards(yes, (*guards, test))
        yield from _hazards(no, (*guards, tirx.Not(test)))


class _Cutter:
    """Cuts a program down to its tests of indices, and whatever computes the values they test."""

    def __init__(self, body: Stmt, name: str) -> None:
        self._body, self._name = body, name
        #: Zero, or the number in `causes`, from 1, of what went wrong.
        self.fault = tirx.decl_buffer((1,), "int32", "fault", scope="local")
        self.causes: list[str] = []
        #: The buffers that the kernel writes and that the tests read.
        self.recomputed: set[Any] = set()
        self._from_data: list[Any] = []

    def checks(self) -> Stmt | None:
        written = {store.buffer for store in find(self._body, tirx.BufferStore)}
        while (checks := self._cut([self._body])) is not None:
            needed = written & {load.source for load in find(checks, tvm.ir.TensorLoad)}
            if needed <= self.recomputed:
                break
            self.recomputed |= needed
        return checks

    def unless_failed(self, body: Stmt | None) -> Stmt | None:
        """After one bad index, a later load might be out of range too."""
        return None if body is None else tirx.IfThenElse(self.fault[0] == 0, body, None)

    def _cut(self, steps: Sequence[Stmt]) -> Stmt | None:
        kept = []
        for at, step in enumerate(steps):
            if isinstance(step, tirx.Bind | tirx.AllocBuffer):  # these hold for the steps after
                kept.append(self._cut_definition(step, steps[at + 1 :]))
                break
            kept.append(self._cut_step(step))
        return _sequence(kept)

    def _cut_definition(self, step: Stmt, later: Sequence[Stmt]) -> Stmt | None:
        is_value = isinstance(step, tirx.Bind)
        if is_value and self._depends_on_data(step.value):
            self._from_data.append(step.var)
        rest = self._cut(later)
        if rest is not None and _uses(rest, step.var if is_value else step.buffer):
            rest = tirx.SeqStmt([step, rest])
        return self._after_tests(step.value, rest) if is_value else rest

    def _cut_step(self, step: Stmt) -> Stmt | None:
        if isinstance(step, tirx.SeqStmt):
            return self._cut(list(step.seq))
        if isinstance(step, tirx.AttrStmt):
            return self._cut([step.body])
        if isinstance(step, tirx.For):
            return self._after_tests([step.min, step.extent], self._cut_loop(step))
        if isinstance(step, tirx.IfThenElse):
            yes, no = (self._cut([case]) for case in (step.then_case, step.else_case))
            choice = tirx.IfThenElse(step.condition, tirx.Evaluate(0) if yes is None else yes, no)
            return self._after_tests(step.condition, None if yes is None and no is None else choice)
        if isinstance(step, tirx.BufferStore):
            place = tirx.BufferLoad(step.buffer, step.indices)
            kept = step if step.buffer in self.recomputed else None
            return self._after_tests([step.value, place], kept)
        if isinstance(step, tirx.AssertStmt):
            return self._test(step.condition, str(step.message_parts[0].value), ())
        return None

    def _cut_loop(self, loop: Stmt) -> Stmt | None:
        if self._depends_on_data([loop.min, loop.extent]):
            self._from_data.append(loop.loop_var)
        body = self._cut([loop.body])
        if body is None:
            return None
        only_tests = all(store.buffer.same_as(self.fault) for store in find(body, tirx.BufferStore))
        if only_tests and not _uses(body, loop.loop_var):
            return tirx.IfThenElse(loop.extent > 0, body, None)
        # A lone test does no harm after a fault, and LLVM vectorises a loop that never stops.
        is_lone = only_tests and len(find(body, tirx.BufferStore)) == 1
        is_lone = (
            is_lone and isinstance(body, tirx.IfThenElse) and _uses(body.condition, self.fault)
        )
        body, serial = body.then_case if is_lone else body, tirx.ForKind.SERIAL
        loop = tirx.For(loop.loop_var, loop.min, loop.extent, serial, body, step=loop.step)
        return self.unless_failed(loop) if is_lone else loop

    def _after_tests(self, expr: Expr, body: Stmt | None) -> Stmt | None:
        tests = [
            self._test(is_valid, f"{cause}, in kernel {self._name}", guards)
            for node, guards in _hazards(expr)
            for is_valid, cause in self._conditions(node)
            if not tvm.sym.Analyzer().can_prove(is_valid)
        ]
        return _sequence([*tests, self.unless_failed(body)]) if tests else body

    def _conditions(self, node: Expr) -> Iterator[tuple[Expr, str]]:
        """Yield what must hold for a load or a division, and what to say if it does not."""
        if isinstance(node, _DIVISIONS):
            if _is_integer(node) and self._depends_on_data(node.b):
                yield (
                    tirx.NE(node.b, tirx.const(0, node.b.ty.dtype)),
                    "an integer is divided by zero",
                )
            return
        for index, size in zip(node.indices, node.source.shape, strict=True):
            if self._depends_on_data(index):
                wide, text = index.astype("int64"), getattr(size, "value", size)
                # The kernel may clamp the index itself.
                if not tvm.sym.Analyzer().can_prove(
                    tirx.And(wide >= 0, wide < size.astype("int64"))
                ):
                    # One comparison serves for both ends, and leaves the loop without a branch.
                    is_inside = tirx.reinterpret("uint64", wide) < size.astype("uint64")
                    yield is_inside, f"an index is out of range for a dimension of size {text}"

    def _test(self, is_valid: Expr, cause: str, guards: Sequence[Expr]) -> Stmt | None:
        if cause not in self.causes:
            self.causes.append(cause)
        note = tirx.BufferStore(self.fault, self.causes.index(cause) + 1, [0])
        for condition in reversed([*guards, tirx.Not(is_valid)]):
            note = tirx.IfThenElse(condition, note, None)
        return self.unless_failed(note)

    def _depends_on_data(self, expr: Expr) -> bool:
        return bool(find(expr, tvm.ir.TensorLoad)) or any(_uses(expr, v) for v in self._from_data)
