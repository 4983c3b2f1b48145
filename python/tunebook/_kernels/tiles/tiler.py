"""Applies one point of the tiles sketch to a kernel. ``tiles`` shows the loops that result."""

from typing import Any

import tvm
from tvm.s_tir import Schedule

from tunebook._kernels.rows.rows import vectorize_stage
from tunebook._kernels.sketch import Point, at_most, divisors, extent, fuse, peel, vectorize
from tunebook._kernels.tiles.cost_model import PACK_JOB, PAD_INLINE, PAD_JOB, PAD_MASKED
from tunebook._kernels.tiles.shape import TileShape
from tunebook._tvm.processor import Cpu


class Tiler:
    """The steps from an unscheduled kernel to its tiles, and the loops that they hand on."""

    def __init__(
        self, sch: Schedule, blocks: list[Any], shape: TileShape, cpu: Cpu, point: Point
    ) -> None:
        self.sch, self.blocks, self.shape, self.cpu, self.point = sch, blocks, shape, cpu, point
        self.anchor = blocks[shape.anchor.index]
        self.width = shape.lanes * point["vectors"]
        self.is_cut = point["depth"] < shape.depth

    def run(self, sampled: dict[str, Any]) -> None:
        sch, shape, point = self.sch, self.shape, self.point
        inlined = set(shape.inlined)
        if shape.padding and point["pad"] == PAD_INLINE:
            inlined.add(shape.padding.index)
        for index in sorted(inlined):
            sch.compute_inline(self.blocks[index])
        for stage, block in zip(shape.stages, self.blocks, strict=True):
            if stage.index not in inlined and stage not in (
                shape.anchor,
                shape.epilogue,
                shape.padding,
            ):
                for nest in vectorize_stage(sch, block, stage, self.cpu):
                    nest.parallelize(sch, self.cpu)
        packed, unpadding = self.make_packed() if point["pack"] else (None, None)
        epilogue = self.make_epilogue(unpadding)
        self.tile(sampled)
        self.place_epilogue(epilogue)
        if packed is not None:
            self.place_packed(packed)
        if shape.padding and point["pad"] != PAD_INLINE:
            self.place_padding(self.blocks[shape.padding.index])
        sch.parallel(fuse(sch, self.jobs))
        self.finish_tile()

    def make_packed(self) -> tuple[Any, Any]:
        """Return a block that copies the vector operand into panels, each of them contiguous.

        If the last panel needs padding, also return the block that drops it from the result.
        """
        sch, shape, width = self.sch, self.shape, self.width
        unpadding = None
        if shape.columns % width:
            axes = range(len(shape.anchor.extents))
            sch.pad_einsum(self.anchor, [width if axis == shape.vector else 1 for axis in axes])
            operand = sch.get(self.anchor).reads[shape.operand.slot].source
            producers = sch.get_producers(self.anchor)
            packed = next(p for p in producers if sch.get(p).writes[0].source.same_as(operand))
            (unpadding,) = sch.get_consumers(self.anchor)
        else:
            packed = sch.cache_read(self.anchor, shape.operand.slot, "global")
        dim = shape.operand.plain.index(shape.vector)
        self.relayout(
            packed,
            len(shape.operand.plain),
            lambda *i: (i[dim] // width, *i[:dim], *i[dim + 1 :], i[dim] % width),
        )
        return packed, unpadding

    def make_epilogue(self, unpadding: Any) -> Any:
        """Return the block that takes the anchor's result out of a buffer of its own."""
        sch, shape = self.sch, self.shape
        if shape.epilogue is None:
            epilogue = sch.cache_write(self.anchor, 0, "global") if unpadding is None else unpadding
        else:
            epilogue = self.blocks[shape.epilogue.index]
            if unpadding is not None:
                sch.compute_inline(unpadding)
        if shape.is_transposed:
            dim, rank = shape.vector, len(shape.anchor.spatial)
            self.relayout(self.anchor, rank, lambda *i: (*i[:dim], *i[dim + 1 :], i[dim]))
        return epilogue

    def relayout(self, block: Any, rank: int, mapping: Any) -> None:
        dtype = str(self.sch.get(block).iter_vars[0].var.ty.dtype)
        layout = tvm.tirx.IndexMap.from_func(mapping, ndim=rank, index_dtype=dtype)
        self.sch.transform_layout(block, ("write", 0), layout, assume_injective_transform=True)

    def tile(self, sampled: dict[str, Any]) -> None:
        sch, shape, point = self.sch, self.shape, self.point
        loops = list(sch.get_loops(self.anchor))
        groups, self.panel, self.vectors, self.lanes = sch.split(
            loops[shape.vector], [None, sampled["group"], sampled["vectors"], shape.lanes]
        )
        row = sch.add_unit_loop(groups) if shape.row is None else loops[shape.row]
        if shape.around:
            *images, line = (loops[axis] for axis in shape.around)
            chunks, line = sch.split(line, [None, sampled["chunk"]])
            self.row_tiles, self.rows = sch.split(row, [None, sampled["rows"]])
            lines, step = [line], point["rows"]
        else:
            # A chunk is whole tiles. The epilogue only knows the result's own bounds, so a partial
            # tile anywhere but at the very end would overwrite rows of the next chunk.
            tiles = -(-point["chunk"] // point["rows"])
            chunks, self.row_tiles, self.rows = sch.split(row, [None, tiles, sampled["rows"]])
            images, lines, step = [], [], tiles * point["rows"]
        self.is_ragged = shape.rows % step != 0

        self.reductions = [loops[axis] for axis in shape.anchor.reduced]
        self.slices = []
        if self.is_cut:
            at = shape.anchor.reduced.index(shape.cut)
            *self.slices, self.reductions[at] = sch.split(
                self.reductions[at], [None, sampled["depth"]]
            )

        self.jobs = [loops[axis] for axis in shape.batch]
        self.jobs += [*images, chunks, groups] if point["rows_first"] else [groups, *images, chunks]
        # The shorter side of the tile stays in registers while the longer streams past it.
        tile = [self.rows, self.vectors][:: 1 if point["rows"] >= point["vectors"] else -1]
        outside = [*self.jobs, *self.slices, *lines, self.row_tiles, self.panel]
        sch.reorder(*outside, *self.reductions, *tile, self.lanes)

    def own_loops(self, block: Any) -> list[Any]:
        return list(self.sch.get_loops(block))[-len(self.sch.get(block).iter_vars) :]

    def place_epilogue(self, epilogue: Any) -> None:
        sch, shape = self.sch, self.shape
        sch.reverse_compute_at(epilogue, self.jobs[-1] if self.is_cut else self.panel, True)
        if shape.is_transposed or shape.lanes == 1:
            # Left to itself LLVM scatters across the rows, where one store along them would do.
            is_along = shape.row is not None and shape.anchor.write.strides[shape.row] == 1
            if (
                is_along
                and self.point["rows"] in (4, 8, 16)
                and not (self.is_ragged or self.is_cut)
            ):
                sch.vectorize(self.own_loops(epilogue)[shape.row or 0])
            return
        loops = self.own_loops(epilogue)
        steps, lanes = sch.split(loops[shape.vector], [None, shape.lanes])
        sch.reorder(*loops[shape.vector + 1 :], steps, lanes)
        sch.vectorize(lanes)
        is_costly = any(
            shape.stages[i].is_costly for i in range(shape.anchor.index, len(self.blocks))
        )
        is_whole = shape.columns % self.width == 0
        if shape.epilogue is not None:
            is_whole = is_whole and shape.epilogue.extents[shape.vector] == shape.columns
        # Unrolled, the epilogue reads the tile straight from its registers.
        if is_whole and not (self.is_cut or is_costly):
            sch.unroll(steps)
            if shape.row is not None:
                sch.unroll(loops[shape.row])

    def place_packed(self, packed: Any) -> None:
        sch, shape = self.sch, self.shape
        in_job = self.point["pack"] == PACK_JOB
        if in_job:
            sch.compute_at(packed, [*self.jobs, *self.slices][-1], True)
        loops = self.own_loops(packed)
        dim = shape.operand.plain.index(shape.vector)
        panels, steps, lanes = sch.split(loops.pop(dim), [None, self.point["vectors"], shape.lanes])
        is_along = shape.operand.strides[shape.vector] == 1
        order = [*loops, panels] if is_along and in_job else [panels, *loops]
        sch.reorder(*order, steps, lanes)
        sch.vectorize(lanes)
        if not in_job:
            sch.parallel(panels)

    def place_padding(self, block: Any) -> None:
        sch, stage = self.sch, self.shape.padding
        assert stage is not None
        in_job = self.point["pad"] in (PAD_JOB, PAD_MASKED)
        if in_job:
            sch.compute_at(block, self.jobs[-1], True)
        blocks = [block]
        last = len(stage.extents) - 1
        outer = self.own_loops(block)[0]
        is_tested = stage.reads[0].plain[-1] != last
        if is_tested and self.point["pad"] == PAD_MASKED:
            return  # LLVM makes masked loads of the test
        # TVM cannot vectorise a test in each lane, so fill first and then copy the inside.
        if is_tested and sch.can_decompose_padding(block, outer):
            blocks.append(sch.decompose_padding(block, outer))
        for part in blocks:
            *loops, innermost = self.own_loops(part)
            lanes = self.cpu.lanes(stage.write.item_bytes)
            if (extent(sch, innermost) or 0) % lanes == 0:
                vectorize(sch, innermost, lanes)
            if loops and not in_job:
                sch.parallel(fuse(sch, loops[:2]))

    def finish_tile(self) -> None:
        sch = self.sch
        if self.shape.lanes > 1:
            sch.vectorize(self.lanes)
        sch.unroll(self.vectors)
        sch.unroll(self.rows)
        first, budget = self.reductions[0], self.point["unroll"]
        unrolled = []
        for loop in reversed(self.reductions):
            size = extent(sch, loop) or 1
            factor = at_most(divisors(size), budget)
            if factor < size:
                if factor > 1:
                    outer, inner = sch.split(loop, [None, factor])
                    first = outer if loop.same_as(first) else first
                    unrolled.append(inner)
                break
            unrolled.append(loop)
            budget //= size
        for loop in unrolled:
            sch.unroll(loop)
        sch.decompose_reduction(self.anchor, [*self.slices, first][0])
        if self.is_ragged:
            if self.shape.anchor.can_peel:
                peel(sch, self.row_tiles)
            else:
                sch.unroll(self.row_tiles)  # they are few, and each one's test is then a constant
