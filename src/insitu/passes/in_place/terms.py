"""Arrays that are zero but for a few terms, as the gradients of reads are, and how to add one.

Terms that fall on one element must be summed before they meet it. The array that takes them serves
as the scratch space for that: its elements there are set aside and zeroed, the terms are added as
the program adds them, and then each element gets its final value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from insitu.analysis.loops import has_bodies, integer_value, trip_count
from insitu.hlo import Computation, Instruction
from insitu.passes.in_place.editor import Editor
from insitu.passes.in_place.places import (
    SET,
    Place,
    Write,
    is_update,
    padded_place,
    write_of,
    written_size,
)
from insitu.passes.in_place.reading import Reader
from insitu.passes.in_place.sparse import zero_proviso
from insitu.passes.patterns import splat_value

MAX_DEPTH = 32
MAX_TERMS = 64

Change = Callable[[Place, Instruction], Instruction]  # of the values at a place, which keeps zeros


@dataclass(frozen=True)
class Terms:
    """An array that is zero outside `places`, if the provisos are zero."""

    places: tuple[Place, ...] = ()
    writes: tuple[Write, ...] | None = ()  # if adding them one by one rounds no differently
    # Given an array that is zero at the places, this makes it the terms there, but for `changes`.
    fill: Callable[[Instruction], Instruction] = lambda x: x
    changes: tuple[Change, ...] = ()
    provisos: tuple[Instruction, ...] = ()
    code: frozenset[Instruction] = frozenset()  # the instructions that it is made by
    size: int = 0
    inner: tuple[Instruction, ...] = ()  # results of loops and cases, whose places are not known

    def changed(self, change: Change) -> Terms:
        writes = self.writes and [replace(w, values=change(w.place, w.values)) for w in self.writes]
        listed = None if writes is None else tuple(writes)
        return replace(self, writes=listed, changes=(*self.changes, change))

    def added_to(self, b: Editor, x: Instruction) -> Instruction:
        if self.writes is not None:
            return _write(b, x, self.writes)
        old = _take(b, x, self.places)
        zeros = [Write(p, b.full(v.shape, 0)) for p, v in zip(self.places, old, strict=True)]
        x = self.fill(_write(b, x, zeros))
        sums = zip(self.places, old, self._values(b, x), strict=True)
        return _write(b, x, [Write(place, b.map("add", u, v)) for place, u, v in sums])

    def made_in(self, b: Editor, x: Instruction) -> Instruction:
        """The array must be zero at the places."""
        if self.writes is not None:
            return _write(b, x, self.writes)
        x = self.fill(x)
        return _write(b, x, map(Write, self.places, self._values(b, x))) if self.changes else x

    def _values(self, b: Editor, filled: Instruction) -> list[Instruction]:
        values = _take(b, filled, self.places)
        for change in self.changes:
            values = list(map(change, self.places, values))
        return values


def _take(b: Editor, x: Instruction, places: Sequence[Place]) -> list[Instruction]:
    return [place.take(b, b.reshape(x, place.whole)) for place in places]


def _write(b: Editor, x: Instruction, writes: Iterable[Write]) -> Instruction:
    dims = x.shape.dims
    for write in writes:
        x = write.onto(b, b.reshape(x, write.place.whole))
    return b.reshape(x, dims)


def _are_apart(one: Place, other: Place) -> bool:
    if one.batch or other.batch or one.whole != other.whole:
        return False
    for axis, starts in enumerate(zip(one.starts, other.starts, strict=True)):
        m, n = (integer_value(start) if start else 0 for start in starts)
        if m is not None and n is not None:
            m, n = (max(0, min(k, place.greatest(axis))) for k, place in ((m, one), (n, other)))
            if m + one.sizes[axis] <= n or n + other.sizes[axis] <= m:
                return True
    return False


def _joined(x: Instruction, left: Terms, right: Terms, fill: Callable[..., Instruction]) -> Terms:
    places, writes = left.places + right.places, None
    if left.writes is not None and right.writes is not None:
        if not x.shape.dtype.is_float or all(_are_apart(*two) for two in combinations(places, 2)):
            writes = left.writes + right.writes
    provisos, code = left.provisos + right.provisos, left.code | right.code
    size, inner = left.size + right.size, left.inner + right.inner
    return Terms(tuple(dict.fromkeys(places)), writes, fill, (), provisos, code, size, inner)


def is_zero(x: Instruction) -> bool:
    return bool(splat_value(x) == 0)


class TermFinder:
    """`known` are arrays whose terms the caller knows."""

    def __init__(self, b: Editor, known: Mapping[Instruction, Terms] | None = None) -> None:
        self.b, self.known = b, known or {}

    def of(self, x: Instruction, depth: int = MAX_DEPTH) -> Terms | None:
        if x in self.known:
            return self.known[x]
        terms = Terms() if is_zero(x) else self.own(x, depth - 1) if depth else None
        if not terms or len(terms.places) > MAX_TERMS:
            return None
        return replace(terms, code=terms.code | {x})

    def own(self, x: Instruction, depth: int) -> Terms | None:
        b, opcode, operands = self.b, x.opcode, x.operands
        if opcode == "reshape":
            return self.of(operands[0], depth)
        if opcode == "get-tuple-element":
            return self.of_result(x)
        if opcode == "pad":
            place = padded_place(b, x) if is_zero(operands[1]) else None
            return self.after(x, Terms(), Write(place, operands[0], "add")) if place else None
        if is_update(x):
            before = self.of(operands[0], depth) if written_size(x) < x.shape.size else None
            return before and self.of_update(x, before)
        if opcode == "negate":
            terms = self.of(operands[0], depth)
            return terms and self.negated(terms)
        if opcode in ("add", "subtract"):
            right = self.of(operands[1], depth // 2)
            left = right and self.of(operands[0], depth)
            right = right and (self.negated(right) if opcode == "subtract" else right)
            return self.summed(x, left, right) if left and right else None
        if opcode == "select":
            return self.of_select(x, depth // 2)
        return self.of_product(x, depth) if opcode in ("multiply", "divide") else None

    def negated(self, terms: Terms) -> Terms:
        return terms.changed(lambda _, values: self.b.map("negate", values))

    def summed(self, x: Instruction, left: Terms, right: Terms) -> Terms:
        less, more = sorted((right, left), key=lambda terms: len(terms.places))
        return _joined(x, left, right, lambda y: less.added_to(self.b, more.made_in(self.b, y)))

    def of_update(self, x: Instruction, before: Terms) -> Terms | None:
        write = write_of(self.b, x)
        is_first = write.way == SET and write.place.boxes == 1 and not before.size
        if not is_first and write.way != "add":
            return None
        return self.after(x, before, replace(write, way="add"))

    def after(self, x: Instruction, before: Terms, write: Write) -> Terms:
        b, place = self.b, write.place
        is_once = place.boxes == 1 or x.attrs.get("unique_indices") or not x.shape.dtype.is_float
        own = Terms((place,), (write,) if is_once else None, size=place.size)
        return _joined(x, before, own, lambda y: _write(b, before.made_in(b, y), [write]))

    def of_select(self, select: Instruction, depth: int) -> Terms | None:
        def masked(order: int) -> Change:
            def change(place: Place, values: Instruction) -> Instruction:
                sides = values, b.full(values.shape, 0)
                return b.map("select", Reader(b, place).read(test), *sides[::order])

            return change

        b, test = self.b, select.operands[0]
        first, second = (self.of(side, depth) for side in select.operands[1:])
        if not first or not second or test.shape.dims != select.shape.dims:
            return None
        return self.summed(select, first.changed(masked(1)), second.changed(masked(-1)))

    def of_product(self, x: Instruction, depth: int) -> Terms | None:
        b, (sparse, factor) = self.b, x.operands
        if x.opcode == "multiply" and sparse.opcode == "broadcast":
            sparse, factor = factor, sparse
        terms = self.of(sparse, depth)
        provisos = zero_proviso(b, x, factor) if terms else None
        if not terms or provisos is None:
            return None
        scaled = terms.changed(
            lambda p, v: b.map(x.opcode, v, Reader(b, p).read(factor), **x.attrs)
        )
        code = terms.code | {factor} if factor.opcode == "broadcast" else terms.code
        return replace(scaled, provisos=(*terms.provisos, *provisos), code=code)

    def of_result(self, x: Instruction) -> Terms | None:
        control = x.operands[0]
        runs = trip_count(control) if control.opcode == "loop" else 1
        found = terms_inside(x) if runs else None
        if not found or not runs or any(terms.provisos for _, terms in found):
            return None
        return Terms(writes=None, size=runs * sum(terms.size for _, terms in found), inner=(x,))


def terms_inside(result: Instruction) -> list[tuple[Editor, Terms]] | None:
    """For each body, if a loop or a case does nothing to a result but add terms to zeros."""
    control, index = result.operands[0], result.attrs["index"]
    if not has_bodies(control):
        return None
    if control.opcode == "loop":
        condition, body = control.attrs["condition"], control.attrs["body"]
        if not is_zero(control.operands[index]) or condition.users()[condition.parameters[index]]:
            return None
        if not _is_only_added_to(body, index):
            return None
    found = []
    for body in control.called if control.opcode == "case" else [control.attrs["body"]]:
        b = Editor(body, origin=result.origin)
        known = {body.parameters[index]: Terms()} if control.opcode == "loop" else {}
        if not (terms := TermFinder(b, known).of(body.root.operands[index])):
            return None
        found.append((b, terms))
    return found


def _is_only_added_to(body: Computation, index: int) -> bool:
    users, x = body.users(), body.parameters[index]
    while len(users[x]) == 1 and users[x][0].opcode == "add":
        x = users[x][0]
    return users[x] == [body.root] and body.root.operands[index] is x
