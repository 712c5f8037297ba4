"""For each opcode that moves or folds data: which elements of its operands one of its own reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from insitu.hlo.algebra import (
    Expr,
    Index,
    any_index,
    both,
    clamped,
    flattened,
    holds,
    inside,
    number,
    unflattened,
    within,
)
from insitu.hlo.indexing import Windows, dot_sides, windows_of
from insitu.hlo.ir import Instruction
from insitu.hlo.shape import other_axes

ALWAYS, ZERO = number(1), number(0)


class Read(NamedTuple):
    """Of data that is moved, the first read whose condition holds is the element.

    A read is made for each value of the variables that it is `over`.
    """

    operand: int
    at: Index
    when: Expr = ALWAYS
    over: Index = ()


Integers = Callable[[Instruction, Index], Expr]  # gives an element of an array of integers
IndexRule = Callable[[Instruction, Index, Integers], list[Read]]


def name_of(inst: Instruction) -> str:
    """For the variables that it sums over."""
    return f"terms of {inst.name} {id(inst)}"


def in_step(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    return [Read(n, index if x.shape.rank else ()) for n, x in enumerate(inst.operands)]


def broadcast(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    return [Read(0, tuple(index[axis] for axis in inst.attrs["dimensions"]))]


def reshape(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    """Each run of axes is merged and split on its own, which keeps the indices simple."""
    new, old, at = inst.shape.dims, inst.operands[0].shape.dims, list[Expr]()
    first = 0
    for stop in range(len(new) + 1):
        size = math.prod(new[:stop])
        ends = [n for n in range(len(at), len(old) + 1) if math.prod(old[:n]) == size]
        if ends:
            merged = flattened(index[first:stop], new[first:stop])
            at += unflattened(merged, old[len(at) : ends[-1]])
            first = stop
    return [Read(0, tuple(ZERO if size == 1 else x for x, size in zip(at, old, strict=True)))]


def transpose(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    order = inst.attrs["dimensions"]
    return [Read(0, tuple(index[order.index(axis)] for axis in range(len(order))))]


def reverse(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    axes, dims = inst.attrs["dimensions"], inst.shape.dims
    return [Read(0, tuple(dims[a] - 1 - x if a in axes else x for a, x in enumerate(index)))]


def static_slice(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    ranges = zip(index, inst.attrs["slice"], strict=True)
    return [Read(0, tuple(x * taken.stride + taken.start for x, taken in ranges))]


def concatenate(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    (axis,), reads, at = inst.attrs["dimensions"], [], list(index)
    for n, part in enumerate(inst.operands):
        reads.append(Read(n, tuple(at), within(at[axis], 0, part.shape.dims[axis] - 1)))
        at[axis] -= part.shape.dims[axis]
    return reads


def pad(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    shifted = [
        (x - p.low, p.interior + 1) for x, p in zip(index, inst.attrs["padding"], strict=True)
    ]
    at, on_grid = tuple(x // step for x, step in shifted), (holds(-(x % n)) for x, n in shifted)
    return [Read(0, at, both(inside(at, inst.operands[0].shape.dims), *on_grid)), Read(1, ())]


def _corner(inst: Instruction, first: int, sizes: Sequence[int], integers: Integers) -> list[Expr]:
    spans = zip(inst.operands[first:], inst.operands[0].shape.dims, sizes, strict=True)
    return [clamped(integers(x, ()), 0, n - size) if size < n else ZERO for x, n, size in spans]


def dynamic_slice(inst: Instruction, index: Index, integers: Integers) -> list[Read]:
    return [Read(0, tuple(map(Expr.__add__, index, _corner(inst, 1, inst.shape.dims, integers))))]


def dynamic_update_slice(inst: Instruction, index: Index, integers: Integers) -> list[Read]:
    sizes = inst.operands[1].shape.dims
    at = tuple(map(Expr.__sub__, index, _corner(inst, 2, sizes, integers)))
    return [Read(1, at, inside(at, sizes)), Read(0, index)]


def _starts(inst: Instruction, w: Windows, box: Sequence[Expr], integers: Integers) -> list[Expr]:
    """Along each axis of the operand, for one box of a gather or a scatter."""
    starts = [ZERO] * w.operand_rank
    for n, axis in enumerate(w.start_axes):
        at = (*box[: w.vector_axis], number(n), *box[w.vector_axis :])
        starts[axis] = integers(inst.operands[1], at[: w.indices_rank])
    for axis, along in zip(w.operand_batching, w.indices_batching, strict=True):
        starts[axis] = box[w.indices_axes.index(along)]
    return starts


def gather(inst: Instruction, index: Index, integers: Integers) -> list[Read]:
    w = windows_of(inst)
    starts = _starts(inst, w, [index[axis] for axis in w.batch_axes], integers)
    spans = zip(starts, inst.operands[0].shape.dims, inst.attrs["slice_sizes"], strict=True)
    at = [clamped(start, 0, n - size) for start, n, size in spans]
    for axis, along in zip(w.spanned_axes, w.window_axes, strict=True):
        at[axis] += index[along]
    return [Read(0, tuple(at))]


def scatter(inst: Instruction, index: Index, integers: Integers) -> list[Read]:
    """Of one array. Each read of the updates is combined with the element so far."""
    w, dims, given = windows_of(inst), inst.shape.dims, inst.operands[2].shape.dims
    box = list(any_index(tuple(given[a] for a in w.batch_axes), name_of(inst)))
    sizes = w.sizes(given)
    for axis, along in zip(w.operand_batching, w.indices_batching, strict=True):
        box[w.indices_axes.index(along)] = index[axis]
    tests, own = [], {x for x in box if x not in index and x.variables}
    for axis, start in enumerate(_starts(inst, w, box, integers)):
        listed = [x for x in start.terms if x in own and x in box]
        if (
            sizes[axis] == 1 and len(start.terms) == len(listed) == 1
        ):  # Evenly spaced, as in x[::2].
            step, n = start.terms[listed[0]], box.index(listed[0])
            box[n] = (index[axis] - start.offset) * (1 if step > 0 else -1) // abs(step)
            tests.append(within(box[n], 0, listed[0].high))
    starts, at = _starts(inst, w, box, integers), dict(zip(w.batch_axes, box, strict=True))
    offsets = list(map(Expr.__sub__, index, starts))
    at |= {along: offsets[axis] for axis, along in zip(w.spanned_axes, w.window_axes, strict=True)}
    tests += (
        within(x, 0, n - size) for x, n, size in zip(starts, dims, sizes, strict=True) if size > 1
    )
    over = tuple(x for x in box if x in own)
    when = both(inside(offsets, sizes), *tests)
    return [Read(2, tuple(at[axis] for axis in range(len(given))), when, over), Read(0, index)]


def reduce(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    """Of one array."""
    dims, axes = inst.operands[0].shape.dims, inst.attrs["dimensions"]
    over = any_index(tuple(dims[axis] for axis in axes), name_of(inst))
    at = dict(zip((*other_axes(len(dims), axes), *axes), (*index, *over), strict=True))
    return [Read(0, tuple(at[axis] for axis in range(len(dims))), ALWAYS, over)]


def dot(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    sides, reads = dot_sides(inst), []
    over = any_index(
        tuple(inst.operands[0].shape.dims[a] for a in sides[0].contracting), name_of(inst)
    )
    batch, rest = index[: len(sides[0].batch)], index[len(sides[0].batch) :]
    for n, side in enumerate(sides):
        own, rest = rest[: len(side.free)], rest[len(side.free) :]
        at = dict(zip(side.batch + side.free + side.contracting, batch + own + over, strict=True))
        reads.append(Read(n, tuple(at[axis] for axis in range(len(at))), ALWAYS, over))
    return reads
