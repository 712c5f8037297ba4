"""Computes a few elements of a large array without making the array, by the index rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from insitu.analysis.subsets import variables_of
from insitu.analysis.summaries import has_index_rule
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo import algebra as a
from insitu.hlo.algebra import Expr, Index
from insitu.hlo.index_rules import Read
from insitu.hlo.shape import S32, S64, Dims
from insitu.passes.contraction import sum_of_products
from insitu.passes.editor import Code, Editor
from insitu.passes.expressions import Expressions, type_for
from insitu.passes.in_place.places import Place
from insitu.passes.patterns import map_scalars

MAX_UNROLLED_BOXES = 4
MAX_PAIRS_EACH = 32  # of an element and a box, for each of either


@dataclass
class Scratch:
    """An array that the `users` may write at the places that are read. They have its order."""

    array: Instruction
    users: Code


def read_at(
    b: Editor, place: Place, x: Instruction, unmade: Code = (), scratch: Scratch | None = None
) -> Instruction:
    """The array may have other dimensions than the place's, if it has the same size."""
    variables, view = a.any_index(place.dims, "place"), b.reshape(x, place.whole)
    reader = Reader(b, variables, {*unmade, view} - ({x} - {*unmade}), scratch)
    return reader.at(view, place.index(b, variables))


def tries_pairs(boxes: int, elements: int) -> bool:
    """Whether each element that is read is tried against each box of a scatter, with no scratch."""
    return boxes * elements <= MAX_PAIRS_EACH * (boxes + elements)


def place_around(b: Editor, subset: Index, dims: Dims) -> Place:
    """Boxes that hold the part of a subset that is in the array."""
    index = []
    for x, size in zip(subset, dims, strict=True):
        own = _own_variable(x, subset)
        if own and own.count <= size:
            x -= own * x.terms[own] + own.high * (x.terms[own] < 0)
            index.append(a.clamped(x, 0, size - own.count) + own)
        else:
            index.append(a.clamped(x, 0, size - 1))
    return Reader(b, tuple(variables_of(index))).locate(tuple(index), dims)[0]


def _own_variable(x: Expr, index: Index) -> Expr | None:
    """One along which a coordinate steps by one element, and nothing else moves."""
    others = [atom for y in index for atom in y.terms]
    found = (v for v, k in x.terms.items() if v.build is a.variable and abs(k) == 1)
    free = [v for v in found if sum(v in atom.variables for atom in others) == 1]
    return max(free, key=lambda v: v.count, default=None)


@dataclass(eq=False)
class Reader(Expressions):
    """It computes the arrays that are `unmade` from their operands, and takes from the others."""

    unmade: Code = ()
    scratch: Scratch | None = None
    known: dict[tuple[Instruction, Index], Instruction] = field(default_factory=dict)

    def at(self, x: Instruction, index: Index) -> Instruction:
        """What it gives for an index outside the array is not defined."""
        pending, reads = [(x, index)], dict[tuple[Instruction, Index], list[Read]]()
        while pending:  # A chain of updates may be longer than Python's stack.
            inst, here = key = pending[-1]
            if key not in reads:
                reads[key] = [] if key in self.known else self._reads(inst, here)
                wanted = (read for read in reads[key] if not read.over)
                pending += [(inst.operands[read.operand], read.at) for read in wanted]
            elif pending.pop() not in self.known:
                self.known[key] = self._compute(inst, here, reads[key])
        return self.known[x, index]

    def _reads(self, x: Instruction, index: Index) -> list[Read]:
        if x.opcode != "broadcast" and not (x in self.unmade and has_index_rule(x)):
            return []
        if kind_of(x) is Kind.UPDATE or x.opcode in ("concatenate", "pad"):
            index = tuple(map(self.settled, index))
        reads = [read for read in self.b.summaries.reads(x, index) if read.when.number != 0]
        if kind_of(x) in (Kind.ELEMENTWISE, Kind.REDUCTION) or x.opcode == "scatter":
            return reads
        certain = (n for n, read in enumerate(reads) if read.when.number == 1)
        return reads[: next(certain, len(reads)) + 1]

    def _compute(self, x: Instruction, index: Index, reads: Sequence[Read]) -> Instruction:
        b = self.b
        if x.opcode == "iota":
            return self.integer(index[x.attrs["iota_dimension"]], x.shape.dtype)
        if not reads:
            return self.take(x, index)
        if kind_of(x) is Kind.REDUCTION:
            return self.fold(x, reads)
        if x.opcode == "scatter" and len(reads) > 1:
            return self._scattered(x, index, reads[0])
        *given, last = (self.known[x.operands[read.operand], read.at] for read in reads)
        if kind_of(x) is Kind.ELEMENTWISE:
            return b.map(x.opcode, *given, last, shape=x.shape, **x.attrs)
        for read, value in reversed(list(zip(reads, given, strict=False))):
            last = b.map("select", self.test(read.when), value, last)
        return last

    def fold(self, x: Instruction, reads: Sequence[Read]) -> Instruction:
        wide = Reader(self.b, self.variables + reads[0].over, self.unmade)
        terms = [wide.at(x.operands[read.operand], read.at) for read in reads]
        axes = tuple(range(len(self.dims), len(wide.dims)))
        if x.opcode == "dot":
            return sum_of_products(self.b, terms[0], terms[1], axes)
        return self.b.amended(x, [*terms, x.operands[1]], dimensions=axes)

    def _scattered(self, x: Instruction, index: Index, read: Read) -> Instruction:
        """The updates meet each element in their order, as they do in the array."""
        b, (target, _, updates), size = self.b, x.operands, math.prod(self.dims)
        values, count = self.at(target, index), math.prod(v.count for v in read.over)
        if count <= MAX_UNROLLED_BOXES:
            for box in product(*(range(v.count) for v in read.over)):
                given = dict(zip(read.over, map(a.number, box), strict=True))
                when, *at = (a.substituted(each, given) for each in (read.when, *read.at))
                (new,) = map_scalars(b, x.called[0], [values, self.at(updates, tuple(at))])
                values = b.map("select", self.test(when), new, values)
            return values
        lent = self.scratch if self.scratch and x in self.scratch.users else None
        if not lent and tries_pairs(count, size):
            wide = Reader(b, read.over + self.variables, self.unmade)
            own = wide.integer(a.flattened(self.variables, self.dims), S32)
            hits = b.map("select", wide.test(read.when), own, b.full(own.shape, -1))
            starts, in_order = (b.reshape(hits, [count * size]),), x.attrs.get("in_order", False)
            place = Place((size,), (1,), starts, (count * size,), in_order=in_order)
            new = b.reshape(wide.at(updates, read.at), place.dims)
            return place.put(b, values, new, x.called[0])
        # Only these elements of the array count, so nothing need fill it.
        array = b.reshape(lent.array, x.shape.dims) if lent else b.undefined(x.shape)
        array = b.clone(x, [self.put(array, index, values), *x.operands[1:]])
        if lent:
            lent.array = array
        return self.take(array, index)

    # Arrays that exist

    def locate(
        self, index: Index, whole: Dims, clamps: bool = False
    ) -> tuple[Place, list[int], Dims]:
        """The place of some elements, our axes in its order, and its axes that run backwards.

        `clamps` says that the place is only going to be read, which clamps its starts.
        """
        rank, starts, own = len(whole), list(index), dict[int, Expr]()
        for axis, x in enumerate(index):
            if (v := _own_variable(x, index)) and x.low >= 0 and x.high < whole[axis]:
                own[axis], starts[axis] = v, x - v * x.terms[v] - v.high * (x.terms[v] < 0)
        sizes = tuple(own[axis].count if axis in own else 1 for axis in range(rank))
        bare = ((n, x) for n, x in enumerate(starts) if x.build is a.variable)
        steps = {x: n for n, x in bare if x.count == whole[n]}
        steps = steps if len(steps) < sum(x.number != 0 for x in starts) else {}
        moving = {v for x in starts for v in x.variables} - steps.keys()
        listed = [v for v in self.variables if v in moving]
        axes = [self.variables.index(v) for v in (*steps, *listed)]
        batch = (*(v.count for v in steps), math.prod(v.count for v in listed)) if axes else ()

        def start(axis: int) -> Instruction | None:
            x, greatest = starts[axis], whole[axis] - sizes[axis]
            if x.number == 0 or axis in steps.values():
                return None
            x = _unclamped(x, greatest) if clamps or not batch else x
            values = self.b.narrow(self.integer(x, type_for(x)), sorted(axes))
            return self.b.reshape(self.b.transpose(values, map(sorted(axes).index, axes)), batch)

        place = Place(whole, sizes, tuple(map(start, range(rank))), batch, tuple(steps.values()))
        backwards = tuple(len(batch) + axis for axis, v in own.items() if index[axis].terms[v] < 0)
        return place, axes + [self.variables.index(v) for v in own.values()], backwards

    def take(self, x: Instruction, index: Index) -> Instruction:
        b = self.b
        if x.shape.size == 1:
            return b.broadcast(b.reshape(x, ()), self.dims)
        place, axes, backwards = self.locate(index, x.shape.dims, clamps=True)
        values = place.take(b, x)
        values = b.op("reverse", values, dimensions=backwards) if backwards else values
        values = b.reshape(values, (self.dims[axis] for axis in axes))
        values = b.transpose(values, map(axes.index, sorted(axes)))
        return b.broadcast(values, self.dims, sorted(axes))

    def put(self, x: Instruction, index: Index, values: Instruction) -> Instruction:
        """The values must be the same wherever the index is."""
        b, (place, axes, backwards) = self.b, self.locate(index, x.shape.dims)
        for axis in set(range(len(self.dims))) - set(axes):
            values = b.slice_axis(values, axis, 0, 1)
        values = b.reshape(values, (self.dims[axis] for axis in sorted(axes)))
        values = b.reshape(b.transpose(values, map(sorted(axes).index, axes)), place.dims)
        values = b.op("reverse", values, dimensions=backwards) if backwards else values
        return place.put(b, x, values)


def _unclamped(x: Expr, greatest: int) -> Expr:
    inner = -(-x).args[0] if (-x).build is a.maximum else x
    inner = inner.args[0] if inner.build is a.maximum else inner
    is_held = inner.low >= S64.limits[0] and inner.high <= S64.limits[1]
    return inner if is_held and a.clamped(inner, 0, greatest) == x else x
