"""Outputs that gain one row in each step, written a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from insitu.analysis.loops import Progression
from insitu.hlo import Instruction
from insitu.hlo.ops import writes_slice
from insitu.passes.blocks.batching import Batch, block_window, stepped_axis


def writes_next_row(
    inst: Instruction,
    is_fixed: Callable[[Instruction], bool],
    positions: Mapping[Instruction, Progression],
) -> bool:
    if not writes_slice(inst):
        return False
    target, row, *starts = inst.operands
    return stepped_axis(target, starts, row.shape.dims, is_fixed, positions) is not None


def with_rows(
    batch: Batch, update: Instruction, target: Instruction, counted: Instruction | None
) -> Instruction:
    """The target after the block's steps, or after those for which `counted` is true."""
    b, (old, row, *starts) = batch.b, update.operands
    b.origin = update.origin
    axis = stepped_axis(old, starts, row.shape.dims, batch.fixed.__contains__, batch.positions)
    assert axis is not None
    corner, sizes = block_window(batch, starts, row.shape.dims, axis)

    def in_order(x: Instruction, along: int) -> Instruction:
        is_forward = batch.positions[starts[axis]].step > 0
        return x if is_forward else b.op("reverse", x, dimensions=(along,))

    rows = b.reshape(batch.moved(batch.operand(row, is_last=False), 0, axis), sizes)
    rows = in_order(rows, axis)
    if counted:
        mask = b.broadcast(in_order(counted, 0), sizes, [axis])
        rows = b.select(mask, rows, b.dynamic_slice(target, corner, sizes))
    return b.with_slice(target, rows, *corner)
