"""Running totals, such as `cumsum`, in linear time.

JAX spells one as a `reduce-window` as long as the axis, which taken literally is quadratic. A back
end calls `use_cumulate` if it has a routine for them, and `cumulate_in_blocks` if not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from insitu.analysis.registers import is_small
from insitu.hlo import Builder, Instruction, Module
from insitu.hlo.attributes import Padding, WindowDim
from insitu.hlo.builder import Values
from insitu.hlo.indexing import fold_operands
from insitu.passes.expand.windows import starts_neutral
from insitu.passes.patterns import is_scalar_code, map_scalars
from insitu.passes.rewrite import Rewriter, Rule, Rules, rewrite

BLOCK = 16


class _Run(NamedTuple):
    axis: int
    is_reverse: bool

    def window(self, dims: Sequence[int]) -> tuple[WindowDim, ...]:
        size = dims[self.axis]
        padding = (0, size - 1) if self.is_reverse else (size - 1, 0)
        running = WindowDim(size, 1, *padding)
        return tuple(running if axis == self.axis else WindowDim(1) for axis in range(len(dims)))

    def shifted(self, b: Builder, x: Instruction, filler: Instruction, by: int) -> Instruction:
        """Each element moves `by` places on. With a negative `by`, none moves and `x` grows."""
        ends = (by, -by) if by > 0 else (0, -by)
        moved = Padding(*(ends[::-1] if self.is_reverse else ends))
        padding = (moved if axis == self.axis else Padding(0, 0) for axis in range(x.shape.rank))
        return b.op("pad", x, filler, padding=tuple(padding))

    def part(self, b: Builder, x: Instruction, start: int, limit: int) -> Instruction:
        """A slice, counted in the direction of the run."""
        size = x.shape.dims[self.axis]
        ends = (size - limit, size - start) if self.is_reverse else (start, limit)
        return b.slice_axis(x, self.axis, *ends)


def _run_of(inst: Instruction) -> _Run | None:
    if inst.opcode != "reduce-window" or not is_scalar_code(inst.attrs["to_apply"]):
        return None
    dims = inst.operands[0].shape.dims
    runs = (_Run(axis, way) for axis, n in enumerate(dims) if n > 1 for way in (False, True))
    return next((run for run in runs if run.window(dims) == inst.attrs["window"]), None)


def _in_registers(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Doubling the distance each round keeps the chain of dependent operations short."""
    run, (xs, initial), combine = _run_of(inst), fold_operands(inst), inst.attrs["to_apply"]
    if not run or not is_small(inst.shape):
        return None
    dims = xs[0].shape.dims
    size, order = dims[run.axis], -1 if run.is_reverse else 1
    for distance in (1 << level for level in range((size - 1).bit_length())):
        earlier = [run.part(b, x, 0, size - distance) for x in xs]
        later = map_scalars(b, combine, earlier + [run.part(b, x, distance, size) for x in xs])
        pairs = zip(xs, later, strict=True)
        xs = [b.concatenate([run.part(b, x, 0, distance), y][::order], run.axis) for x, y in pairs]
    return b.result(inst, map_scalars(b, combine, [*(b.broadcast(x, dims) for x in initial), *xs]))


def _as_cumulate(b: Rewriter, inst: Instruction) -> Instruction | None:
    if not (run := _run_of(inst)):
        return None
    axes, combine = (run.axis,), inst.attrs["to_apply"]
    return b.op(
        "cumulate", *inst.operands, dimensions=axes, is_reverse=run.is_reverse, to_apply=combine
    )


def _in_blocks(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A running total within each block, to which that of the blocks before it is added."""
    run, (xs, initial), combine = _run_of(inst), fold_operands(inst), inst.attrs["to_apply"]
    dims = xs[0].shape.dims
    if not run or dims[run.axis] <= BLOCK or not starts_neutral(inst):
        return None
    size, inner = dims[run.axis], math.prod(dims[run.axis + 1 :])
    count, outer = -(-size // BLOCK), math.prod(dims[: run.axis])
    across, within = _Run(1, run.is_reverse), _Run(2, run.is_reverse)

    def totals(along: _Run, arrays: Values) -> list[Instruction]:
        window = along.window(arrays[0].shape.dims)
        return b.elements(b.op("reduce-window", *arrays, *initial, window=window, to_apply=combine))

    grown = [run.shifted(b, *pair, size - count * BLOCK) for pair in zip(xs, initial, strict=True)]
    blocks = [b.reshape(x, (outer, count, BLOCK, inner)) for x in grown]
    sums = b.elements(b.op("reduce", *blocks, *initial, dimensions=(2,), to_apply=combine))
    before = [
        across.shifted(b, *pair, 1) for pair in zip(totals(across, sums), initial, strict=True)
    ]
    carried = [b.broadcast(x, blocks[0].shape.dims, (0, 1, 3)) for x in before]
    results = map_scalars(b, combine, carried + totals(within, blocks))
    return b.result(
        inst, [run.part(b, b.reshape(x, grown[0].shape.dims), 0, size) for x in results]
    )


def _apply(rule: Rule, module: Module) -> None:
    if any(_run_of(inst) for each in module.computations for inst in each.instructions):
        rewrite(module, {"reduce-window": [rule]})


def use_cumulate(module: Module) -> None:
    _apply(_as_cumulate, module)


def cumulate_in_blocks(module: Module) -> None:
    _apply(_in_blocks, module)


RULES: Rules = {"reduce-window": [_in_registers]}
