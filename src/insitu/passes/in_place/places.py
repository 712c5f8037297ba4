"""A few elements of a large array: those that a slice or a gather reads, or an update writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from insitu.analysis.access import window_of
from insitu.analysis.updates import SET, way_of
from insitu.hlo import Computation, Instruction
from insitu.hlo.algebra import Expr, Index, clamped, number
from insitu.hlo.builder import build
from insitu.hlo.indexing import Windows, windows_of
from insitu.hlo.shape import S32, Dims, array_shape, other_axes
from insitu.passes.editor import Editor

MAX_APART = 4  # places of one size. More become one list of boxes.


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
    in_order: bool = False  # Even a GPU must write the boxes one after another.

    @property
    def dims(self) -> Dims:
        """Of the array that holds a value for each of the place's elements."""
        return *self.batch, *self.sizes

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
        return b.bounded(start, -slack, self.greatest(axis) + slack)

    def only_where(self, b: Editor, wanted: Instruction) -> Place:
        """The place without the boxes for which a predicate is false. It must have a batch."""
        starts = [self.start(b, axis) for axis in range(len(self.whole))]
        axis = max(other_axes(len(starts), self.batching), key=lambda axis: bool(starts[axis]))
        start = starts[axis] or b.full(array_shape(S32, self.batch), 0)
        starts[axis] = b.map("select", wanted, start, b.full(start.shape, -1))
        return replace(self, starts=tuple(starts), drops=True)

    def corner(self, b: Editor, box: Index) -> list[Expr]:
        """The first index of one box, as it is given."""
        corner = [b.summaries.exact.element(x, box) if x else number(0) for x in self.starts]
        for axis, x in zip(self.batching, box, strict=False):
            corner[axis] = x
        return corner

    def index(self, b: Editor, element: Index) -> Index:
        """In the array, of an index into `dims`. Every box is moved inside."""
        box, offsets = element[: len(self.batch)], element[len(self.batch) :]
        corner = (clamped(x, 0, self.greatest(n)) for n, x in enumerate(self.corner(b, box)))
        return tuple(map(Expr.__add__, corner, offsets))

    def take(self, b: Editor, x: Instruction) -> Instruction:
        """The elements in the place, of an array that has the size of `whole`."""
        x = b.reshape(x, self.whole)
        if not self.batch:
            return b.dynamic_slice(x, [start or b.index(0) for start in self.starts], self.sizes)
        indices, w = self._indices(b)
        taken = b.op("gather", x, indices, **w.attributes("gather") | {"slice_sizes": self.sizes})
        return b.reshape(taken, self.dims)

    def put(
        self, b: Editor, x: Instruction, values: Instruction, way: str | Computation = SET
    ) -> Instruction:
        """The array with its elements in the place replaced, or combined with the values."""
        view = b.reshape(x, self.whole)
        if not self.batch:
            new = values if way == SET else b.map(str(way), self.take(b, x), values)
            view = b.with_slice(view, new, *(s or b.index(0) for s in self.starts))
            return b.reshape(view, x.shape.dims)
        if isinstance(name := way, str):
            scalars = [x.shape.with_dims(())] * 2
            way = build(scalars, lambda c, xs: xs[1] if name == SET else c.op(name, *xs), name)
        assert isinstance(way, Computation)
        indices, w = self._indices(b)
        values = b.reshape(values, [*self.batch, *(self.sizes[axis] for axis in w.spanned_axes)])
        attrs = w.attributes("scatter") | {"to_apply": way, "in_order": self.in_order}
        return b.reshape(b.op("scatter", view, indices, values, **attrs), x.shape.dims)

    def _indices(self, b: Editor) -> tuple[Instruction, Windows]:
        rank, count = len(self.whole), len(self.batch)
        others, given = other_axes(rank, self.batching), dict(enumerate(self.starts))
        starts = {axis: x for axis, x in given.items() if x}
        if len({x.shape.dtype for x in starts.values()}) > 1:
            starts = {axis: b.bounded(x, -1, self.greatest(axis) + 1) for axis, x in starts.items()}
        starts = starts or {others[0]: b.full(array_shape(S32, self.batch), 0)}
        dropped = tuple(axis for axis in others if self.sizes[axis] == 1)
        spanned = tuple(range(count, count + len(others) - len(dropped)))
        batching = tuple(sorted(self.batching))
        steps = tuple(map(self.batching.index, batching))
        w = Windows(spanned, dropped, tuple(starts), batching, steps, count, rank, count + 1)
        return b.concatenate([b.reshape(x, (*self.batch, 1)) for x in starts.values()], count), w


@dataclass(frozen=True)
class Write:
    """What an update does. `way` is SET, or the opcode that combines the old and the new."""

    place: Place
    values: Instruction
    way: str = SET

    @property
    def parts(self) -> list[Instruction]:
        return [*filter(None, self.place.starts), self.values]

    def mapped(self, change: Callable[[Instruction], Instruction]) -> Write:
        """With other `parts`, which may list another number of boxes."""
        starts, values = tuple(x and change(x) for x in self.place.starts), change(self.values)
        batch = values.shape.dims[: len(self.place.batch)]
        return Write(replace(self.place, starts=starts, batch=batch), values, self.way)


def written(b: Editor, x: Instruction, writes: Iterable[Write]) -> Instruction:
    return reduce(lambda x, write: write.place.put(b, x, write.values, write.way), writes, x)


def write_of(b: Editor, update: Instruction) -> Write:
    place = place_of(b, update)
    if update.opcode != "scatter":
        return Write(place, update.operands[1])
    values = b.transpose(update.operands[2], windows_of(update).batch_first)
    return Write(place, b.reshape(values, place.dims), way_of(update) or SET)


def as_result_of(b: Editor, read: Instruction, values: Instruction) -> Instruction:
    """The values at a read's place, with their axes as the read gives them."""
    if read.opcode != "gather":
        return values
    order = windows_of(read).batch_first
    values = b.reshape(values, (read.shape.dims[axis] for axis in order))
    return b.transpose(values, map(order.index, range(len(order))))


def place_of(b: Editor, inst: Instruction) -> Place:
    whole = inst.operands[0].shape.dims
    if window := window_of(inst):
        starts = (x if isinstance(x, Instruction) else b.index(x) if x else None for x in window[0])
        return Place(whole, window[1], tuple(starts))
    w, indices, drops = windows_of(inst), inst.operands[1], inst.opcode == "scatter"
    sizes = w.sizes((inst.operands[2] if drops else inst).shape.dims)
    order, batching = w.stepping_first, tuple(sorted(w.operand_batching))
    boxes = math.prod(indices.shape.dims[axis] for axis in order[len(batching) :])
    batch = (*(whole[axis] for axis in batching), boxes)
    vectors = b.transpose(indices, order + other_axes(w.indices_rank, order))
    column = partial(b.slice_axis, b.reshape(vectors, (*batch, len(w.start_axes))), len(batch))
    given = {axis: b.reshape(column(n, n + 1), batch) for n, axis in enumerate(w.start_axes)}
    every = tuple(map(given.get, range(len(whole))))
    return Place(whole, sizes, every, batch, batching, drops, inst.attrs.get("in_order", False))


def merged(b: Editor, places: Iterable[Place]) -> list[Place]:
    """The same boxes, in few enough places that code for each of them stays short."""
    groups: dict[tuple[Dims, Dims], list[Place]] = {}
    for place in dict.fromkeys(places):
        groups.setdefault((place.sizes, place.batching), []).append(place)
    many = [sum(place.boxes for place in group) > MAX_APART for group in groups.values()]
    pairs = zip(groups.values(), many, strict=True)
    return [x for group, is_many in pairs for x in ([listed(b, group)] if is_many else group)]


def listed(b: Editor, places: Sequence[Place]) -> Place:
    """One place for some that differ only in their lists of boxes."""
    first, starts = places[0], list[Instruction | None]()
    for axis in range(len(first.whole)):
        given = [(place.start(b, axis), place.batch or (1,)) for place in places]
        parts = [b.reshape(x, n) if x else b.full(array_shape(S32, n), 0) for x, n in given]
        is_moving = any(x for x, _ in given)
        starts.append(b.concatenate(parts, len(first.batching)) if is_moving else None)
    batch = (*first.batch[:-1], sum(place.boxes for place in places))
    return replace(first, starts=tuple(starts), batch=batch, drops=any(p.drops for p in places))
