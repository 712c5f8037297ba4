"""Keeps both operands of a product narrow, where one instruction sums several of their terms.

One operand, a, must have those terms side by side in memory. The other is packed to match.
"""

from __future__ import annotations

from collections.abc import Iterator

from insitu.codegen.formats import BF16
from insitu.codegen.target import Target
from insitu.cpu.products.elements import grouped_types
from insitu.cpu.products.widening import conversion_of, is_plain, tiled_cycles, unwidened
from insitu.hlo import Builder, DType, Instruction
from insitu.hlo.indexing import dot_attributes, dot_sides
from insitu.hlo.shape import F32, S8, S16, S32, U8, Dims
from insitu.passes.rewrite import Rewriter

PASS_CYCLES, TRANSPOSE_CYCLES = 0.1, 0.5  # for each element


def multiply_in_groups(target: Target, b: Rewriter, inst: Instruction) -> Instruction | None:
    if not is_plain(inst):
        return None
    fitting = [t for t in grouped_types(target) if all(_holds(b, t, x) for x in inst.operands)]
    ways = [(t, n) for t in fitting for n in _with_whole_groups(inst, 4 // t.bytes)]
    # The second operand of a convolution cannot change its sign: windows would have to be summed.
    ways = [(t, n) for t, n in ways if not (n and inst.opcode != "dot" and _flips(inst, t))]

    def cycles(way: tuple[DType, int]) -> float:
        (dtype, number), trial = way, _grouped(Builder(), inst, *way)
        a, other = inst.operands[number], inst.operands[1 - number]
        passes = a.shape.size * (dtype.bytes != stored_type(a).bytes)
        passes += _flips(inst, dtype) * (a.shape.size + other.shape.size)
        moved = a.shape.size * (_depth_last(inst, number) is not None)
        return tiled_cycles(trial, target) + PASS_CYCLES * passes + TRANSPOSE_CYCLES * moved

    best = min(ways, key=cycles, default=None)
    if not best:
        return None
    widened = tiled_cycles(inst, target) + PASS_CYCLES * min(x.shape.size for x in inst.operands)
    if cycles(best) >= widened:
        return None
    product = _grouped(b, inst, *best)
    return b.op("add", product, _correction(b, inst, best[1])) if _flips(inst, best[0]) else product


def stored_type(x: Instruction) -> DType:
    return (found.operands[0] if (found := conversion_of(x)) else x).shape.dtype


def _holds(b: Rewriter, dtype: DType, x: Instruction) -> bool:
    """Either type of byte stands for both."""
    if x.shape.dtype is not (F32 if dtype is BF16 else S32):
        return False
    if dtype is S16:
        low, high = b.ranges.of(x)
        return S16.limits[0] <= low and high <= S16.limits[1]
    return stored_type(x) in ((BF16,) if dtype is BF16 else (S8, U8))


def _with_whole_groups(inst: Instruction, terms: int) -> Iterator[int]:
    """The operands whose last axis is summed over in runs of so many terms, or can be made to."""
    if inst.opcode == "dot":
        for number, (x, side) in enumerate(zip(inst.operands, dot_sides(inst), strict=True)):
            if side.contracting and x.shape.dims[max(side.contracting)] % terms == 0:
                yield number
        return
    labels = inst.attrs["dim_labels"]
    if inst.operands[1].shape.dims[labels.rhs[1]] % terms == 0:
        yield from (n for n, axes in enumerate(labels[:2]) if axes[1] == len(axes) - 1)


def _depth_last(inst: Instruction, number: int) -> Dims | None:
    """The transpose that an operand needs first, if any."""
    if inst.opcode != "dot":
        return None
    last, rank = max(dot_sides(inst)[number].contracting), inst.operands[number].shape.rank
    return None if last == rank - 1 else (*range(last), *range(last + 1, rank), last)


def _flips(inst: Instruction, dtype: DType) -> bool:
    """Signed bytes can only meet unsigned ones, so a may have to move by 128."""
    return dtype.bytes == 1 and len({*map(stored_type, inst.operands)}) == 1


def _grouped(b: Builder, inst: Instruction, dtype: DType, number: int) -> Instruction:
    a, other = inst.operands[number], inst.operands[1 - number]
    if dtype is S16:
        is_byte = stored_type(other) in (S8, U8)
        a, other = b.convert(a, S16), unwidened(b, other) if is_byte else b.convert(other, S16)
    else:
        a, other = unwidened(b, a, once=True), unwidened(b, other, once=True)
    if _flips(inst, dtype):
        a = b.op("xor", b.convert(a, U8), b.full(a.shape.with_dtype(U8), 128))
        a = b.convert(a, U8 if other.shape.dtype is S8 else S8)
    attrs = inst.attrs
    if order := _depth_last(inst, number):
        sides = list(dot_sides(inst))
        a, sides[number] = b.transpose(a, order), sides[number].moved(order.index)
        attrs = dot_attributes(inst, *sides)
    return b.op(inst.opcode, *((other, a) if number else (a, other)), shape=inst.shape, **attrs)


def _correction(b: Builder, inst: Instruction, number: int) -> Instruction:
    """What the sums lack when that operand has moved by 128."""
    other, dims = inst.operands[1 - number], inst.shape.dims
    if inst.opcode == "dot":
        sides = dot_sides(inst)
        side = sides[1 - number]
        first = len(side.batch) + (0 if number else len(sides[0].free))
        places = [*range(len(side.batch)), *range(first, first + len(side.free))]
        kept = dict(zip(side.batch + side.free, places, strict=True))
    else:
        labels = inst.attrs["dim_labels"]
        kept = {labels.rhs[0]: labels.out[1]}
    total = b.reduce("add", other, [n for n in range(other.shape.rank) if n not in kept], 0)
    total = b.op("multiply", total, b.full(total.shape, 128 if stored_type(other) is U8 else -128))
    ordered = b.transpose(total, map(sorted(kept).index, kept))
    return b.broadcast(ordered, dims, list(kept.values()))
