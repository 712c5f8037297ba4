"""A few elements of a large array: those that a slice or a gather reads, or an update writes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from insitu.analysis.combiners import identity_of, plain_opcode
from insitu.analysis.registers import is_large
from insitu.analysis.subsets import FRACTION
from insitu.hlo import Computation, Instruction, Shape
from insitu.hlo.algebra import (
    Expr,
    Index,
    any_index,
    clamped,
    flattened,
    inside,
    number,
    unflattened,
)
from insitu.hlo.attributes import Direction
from insitu.hlo.builder import build
from insitu.hlo.indexing import Windows, windows_of
from insitu.hlo.ops import READS, UPDATES
from insitu.hlo.shape import PRED, S32, Dims, array_shape, other_axes
from insitu.passes.editor import Editor
from insitu.passes.patterns import real_axes, without_ones

MAX_APART = 4  # places of one size. More become one list of boxes.
SET = "set"  # the way of combining in which the new element replaces the old


def is_few(elements: int, whole: Shape) -> bool:
    return elements * FRACTION <= whole.size


def matching_axes(old: Dims, new: Dims) -> dict[int, int] | None:
    """Where each axis goes, if the dimensions differ only by axes of size 1."""
    if without_ones(old) != without_ones(new):
        return None
    return dict(zip(real_axes(old), real_axes(new), strict=True))


def bounded(b: Editor, index: Instruction, low: int, high: int) -> Instruction:
    """An integer array of any type, clamped, as s32."""
    if index.shape.dtype.bits < 32:
        index = b.map("convert", index, shape=array_shape(S32))
    if index.shape.dtype.kind == "signed":
        index = b.map("maximum", index, b.full(index.shape, low))
    index = b.map("minimum", index, b.full(index.shape, high))
    return index if index.shape.dtype is S32 else b.map("convert", index, shape=array_shape(S32))


def all_of(b: Editor, tests: Sequence[Instruction], dims: Dims) -> Instruction:
    if not tests:
        return b.full(array_shape(PRED, dims), True)
    return reduce(lambda x, y: b.map("and", x, y), tests)


def within(b: Editor, index: Instruction, greatest: int) -> list[Instruction]:
    """The tests that an s32 array lies from 0 to `greatest`."""
    bounds: dict[Direction, int] = {"GE": 0, "LE": greatest} if greatest else {"EQ": 0}
    return [b.map("compare", index, b.full(index.shape, n), direction=d) for d, n in bounds.items()]


@dataclass(frozen=True)
class Place:
    """Boxes of equal `sizes` in an array whose dimensions are `whole`.

    There is one box if `batch` is empty. Otherwise `batch` has an axis for each of the array's
    `batching` axes, along which the boxes run in step with it, and then one that lists boxes.
    """

    whole: Dims
    sizes: Dims
    starts: tuple[Instruction | None, ...]  # for each axis, an array of `batch`; None is 0
    batch: Dims = ()
    batching: Dims = ()
    drops: bool = False  # A box that does not fit is left out, instead of being moved inside.

    @property
    def dims(self) -> Dims:
        """Of the array that holds a value for each of the place's elements."""
        return *self.batch, *self.sizes

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def boxes(self) -> int:
        """How many boxes may hold any one element."""
        return self.batch[-1] if self.batch else 1

    def greatest(self, axis: int) -> int:
        return self.whole[axis] - self.sizes[axis]

    def start(self, b: Editor, axis: int) -> Instruction | None:
        """As s32. It is outside the array only for a box that is dropped."""
        start, slack = self.starts[axis], int(self.drops)
        if start is None or not (self.greatest(axis) or slack):
            return None
        return bounded(b, start, -slack, self.greatest(axis) + slack)

    def fits(self, b: Editor) -> Instruction:
        """For each box, whether it is kept."""
        starts = {axis: self.start(b, axis) for axis in range(len(self.whole)) if self.drops}
        tests = [t for axis, x in starts.items() if x for t in within(b, x, self.greatest(axis))]
        return all_of(b, tests, self.batch)

    def only_where(self, b: Editor, wanted: Instruction) -> Place:
        """The place without the boxes for which a predicate is false. It must have a batch."""
        starts = [self.start(b, axis) for axis in range(len(self.whole))]
        others = other_axes(len(self.whole), self.batching)
        axis = max(others, key=lambda axis: starts[axis] is not None)
        start = starts[axis] or b.full(array_shape(S32, self.batch), 0)
        starts[axis] = b.map("select", wanted, start, b.full(start.shape, -1))
        return replace(self, starts=tuple(starts), drops=True)

    def corner(self, b: Editor, box: Index) -> list[Expr]:
        """The first index of one box, moved inside the array."""
        given = (b.summaries.exact.element(x, box) if x else number(0) for x in self.starts)
        corner = [clamped(start, 0, self.greatest(axis)) for axis, start in enumerate(given)]
        return [
            box[self.batching.index(n)] if n in self.batching else x for n, x in enumerate(corner)
        ]

    def holds(self, b: Editor, x: Instruction) -> Expr:
        """Whether any element of an array is in the place."""
        index = unflattened(flattened(any_index(x.shape.dims), x.shape.dims), self.whole)
        box = (*(index[axis] for axis in self.batching), *any_index(self.batch[-1:], "boxes"))
        return inside(list(map(Expr.__sub__, index, self.corner(b, box))), self.sizes)

    def take(self, b: Editor, x: Instruction) -> Instruction:
        """The elements of an array that are in the place."""
        if not self.batch:
            return b.dynamic_slice(x, [start or b.index(0) for start in self.starts], self.sizes)
        indices, w = self._indices(b)
        taken = b.op("gather", x, indices, **w.attributes("gather") | {"slice_sizes": self.sizes})
        return b.reshape(taken, self.dims)

    def put(self, b: Editor, x: Instruction, values: Instruction, way: str = SET) -> Instruction:
        """An array with its elements in the place replaced, or combined with the values."""
        if not self.batch:
            new = values if way == SET else b.map(way, self.take(b, x), values)
            return b.op("dynamic-update-slice", x, new, *(s or b.index(0) for s in self.starts))
        scalars = [x.shape.with_dims(())] * 2
        return self.combine(
            b, x, values, build(scalars, lambda c, xs: xs[1] if way == SET else c.op(way, *xs), way)
        )

    def combine(
        self, b: Editor, x: Instruction, values: Instruction, by: Computation
    ) -> Instruction:
        indices, w = self._indices(b)
        values = b.reshape(values, [*self.batch, *(self.sizes[axis] for axis in w.spanned_axes)])
        return b.op("scatter", x, indices, values, **w.attributes("scatter") | {"to_apply": by})

    def _indices(self, b: Editor) -> tuple[Instruction, Windows]:
        rank, count = len(self.whole), len(self.batch)
        given = {axis: x for axis, x in enumerate(self.starts) if x}
        if not given:
            given = {other_axes(rank, self.batching)[0]: b.full(array_shape(S32, self.batch), 0)}
        elif len({x.shape.dtype for x in given.values()}) > 1:
            given = {axis: bounded(b, x, -1, self.greatest(axis) + 1) for axis, x in given.items()}
        columns = [b.reshape(x, (*self.batch, 1)) for x in given.values()]
        dropped = tuple(a for a in other_axes(rank, self.batching) if self.sizes[a] == 1)
        spanned = tuple(range(count, count + rank - len(dropped) - len(self.batching)))
        batching = tuple(sorted(self.batching))
        steps = tuple(map(self.batching.index, batching))
        w = Windows(spanned, dropped, tuple(given), batching, steps, count, rank, count + 1)
        return b.concatenate(columns, count), w


@dataclass(frozen=True)
class Write:
    """What an update does. `way` is SET, or the opcode that combines the old and the new."""

    place: Place
    values: Instruction
    way: str = SET

    def onto(self, b: Editor, x: Instruction) -> Instruction:
        return self.place.put(b, x, self.values, self.way)


def _way_of(combine: Computation) -> str | None:
    if combine.root is combine.parameters[1]:
        return SET
    return None if identity_of(combine) is None else plain_opcode(combine)


def is_update(inst: Instruction) -> bool:
    """Whether the instruction has a `Write`."""
    if inst.opcode not in UPDATES or not is_large(inst.shape):
        return False
    if inst.opcode == "scatter":
        return bool(_way_of(inst.attrs["to_apply"]) and windows_of(inst).start_axes)
    return True


def is_read(inst: Instruction) -> bool:
    """Whether the instruction takes a few elements of a large array, and has a `Place`."""
    if inst.opcode not in READS or not is_large(inst.operands[0].shape):
        return False
    if inst.opcode == "slice" and any(r.stride != 1 for r in inst.attrs["slice"]):
        return False
    if inst.opcode == "gather" and not windows_of(inst).start_axes:
        return False
    return is_few(inst.shape.size, inst.operands[0].shape)


def written_size(update: Instruction) -> int:
    return update.operands[1 + (update.opcode == "scatter")].shape.size


def write_of(b: Editor, update: Instruction) -> Write:
    if update.opcode != "scatter":
        return Write(place_of(b, update), update.operands[1])
    place, way = place_of(b, update), _way_of(update.attrs["to_apply"])
    assert way
    values = b.transpose(update.operands[2], _batch_first(windows_of(update)))
    return Write(place, b.reshape(values, place.dims), way)


def as_result_of(b: Editor, read: Instruction, values: Instruction) -> Instruction:
    """The values at a read's place, with their axes as the read gives them."""
    if read.opcode != "gather":
        return values
    order = _batch_first(windows_of(read))
    values = b.reshape(values, (read.shape.dims[axis] for axis in order))
    return b.transpose(values, map(order.index, range(len(order))))


def place_of(b: Editor, inst: Instruction) -> Place:
    whole = inst.operands[0].shape.dims
    if inst.opcode in ("gather", "scatter"):
        return _scattered_place(b, inst)
    if inst.opcode == "slice":
        starts, sizes = [b.index(r.start) for r in inst.attrs["slice"]], inst.shape.dims
    elif inst.opcode == "dynamic-slice":
        starts, sizes = inst.operands[1:], inst.shape.dims
    else:
        starts, sizes = inst.operands[2:], inst.operands[1].shape.dims
    return box(whole, sizes, dict(enumerate(starts)))


def padded_place(b: Editor, pad: Instruction) -> Place | None:
    """Where a `pad` puts its operand, if all of that lands in one small box."""
    x, padding = pad.operands[0], pad.attrs["padding"]
    if any(p.low < 0 or p.high < 0 or p.interior for p in padding):
        return None
    starts = {axis: b.index(p.low) for axis, p in enumerate(padding)}
    return box(pad.shape.dims, x.shape.dims, starts) if is_few(x.shape.size, pad.shape) else None


def box(whole: Dims, sizes: Dims, starts: Mapping[int, Instruction | None]) -> Place:
    axes = range(len(whole))
    return Place(whole, sizes, tuple(starts.get(a) if sizes[a] < whole[a] else None for a in axes))


def _batch_first(w: Windows) -> Dims:
    """The axes of a gather's result or a scatter's updates, in a place's order."""
    return *(w.batch_axes[w.indices_axes.index(a)] for a in _indices_order(w)), *w.window_axes


def _indices_order(w: Windows) -> Dims:
    stepping = [
        axis for _, axis in sorted(zip(w.operand_batching, w.indices_batching, strict=True))
    ]
    return *stepping, *(axis for axis in w.indices_axes if axis not in stepping)


def _scattered_place(b: Editor, inst: Instruction) -> Place:
    w, (x, indices), drops = windows_of(inst), inst.operands[:2], inst.opcode == "scatter"
    sizes = w.sizes((inst.operands[2] if drops else inst).shape.dims)
    order, batching = _indices_order(w), tuple(sorted(w.operand_batching))
    listed = math.prod(indices.shape.dims[axis] for axis in order[len(batching) :])
    batch = (*(x.shape.dims[axis] for axis in batching), listed)
    vectors = b.transpose(indices, order + other_axes(w.indices_rank, order))
    vectors = b.reshape(vectors, (*batch, len(w.start_axes)))
    starts = {
        axis: b.reshape(b.slice_axis(vectors, len(batch), n, n + 1), batch)
        for n, axis in enumerate(w.start_axes)
    }
    every = tuple(map(starts.get, range(x.shape.rank)))
    return Place(x.shape.dims, sizes, every, batch, batching, drops)


def merged(b: Editor, places: Iterable[Place]) -> list[Place]:
    """The same boxes, in few enough places that code for each of them stays short."""
    groups: dict[tuple[Dims, Dims], list[Place]] = {}
    for place in dict.fromkeys(places):
        groups.setdefault((place.sizes, place.batching), []).append(place)
    return [
        x
        for group in groups.values()
        for x in ([listed(b, group)] if sum(p.boxes for p in group) > MAX_APART else group)
    ]


def listed(b: Editor, places: Sequence[Place]) -> Place:
    first, starts = places[0], list[Instruction | None]()
    for axis in range(len(first.whole)):
        given = [(place.start(b, axis), place.batch or (1,)) for place in places]
        parts = [
            b.reshape(x, dims) if x else b.full(array_shape(S32, dims), 0) for x, dims in given
        ]
        starts.append(
            b.concatenate(parts, len(first.batching)) if any(x for x, _ in given) else None
        )
    batch = (*first.batch[:-1], sum(place.boxes for place in places))
    return replace(first, starts=tuple(starts), batch=batch)
