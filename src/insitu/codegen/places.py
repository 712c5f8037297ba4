"""Evaluates an instruction's index rule at a symbolic index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from insitu.analysis.reads import Element, as_slice, clamp_in, reads_of
from insitu.analysis.views import View
from insitu.codegen.function import Function
from insitu.codegen.index import Affine, Index, weighted_sum
from insitu.codegen.values import Value, integer_like
from insitu.hlo import Instruction
from insitu.hlo import algebra as a
from insitu.hlo.algebra import Expr
from insitu.hlo.index_rules import Read
from insitu.hlo.shape import PRED, S64, Dims


class Operands(Protocol):
    """Gives the elements that a rule reads."""

    f: Function

    def at(self, inst: Instruction, index: Index) -> Value: ...

    def scalar(self, inst: Instruction) -> Value: ...


def clamped(start: Value, greatest: int) -> Affine:
    if start.constant is not None:
        return Affine(max(0, min(int(start.constant), greatest)))
    unsigned, last = integer_like(start.dtype, signed=False), min(greatest, start.dtype.limits[1])
    if start.dtype.kind != "signed":
        start = start.minimum(last) if last < start.dtype.limits[1] else start
    elif start.lanes > 1:
        start = start.maximum(0).minimum(last)
    else:
        nearest = ~(start >> 8 * start.dtype.bytes - 1) & last
        start = (start.bitcast(unsigned) > last).select(nearest, start, rare=True)
    return Affine.of(start.bitcast(unsigned).resize(S64), greatest)


def offset_of(view: View, scalar: Callable[[Instruction], Value]) -> Affine:
    """Of its first element."""
    starts = (clamped(scalar(start.place), start.greatest) for start in view.starts)
    return weighted_sum(starts, (start.stride for start in view.starts)) + view.offset


class _Span(NamedTuple):
    """Neighbouring axes of the result, which count as one. The first has `inner` steps of it."""

    first: int
    stop: int
    inner: int = 1


class _Form(NamedTuple):
    """A read, prepared. Each of its tests is that an expression lies from 0 up to a limit."""

    spans: dict[Expr, _Span]
    at: list[Expr]
    dims: Dims
    tests: list[tuple[Expr, int]]


@lru_cache(maxsize=4096)
def _form(read: Read, own: Dims, dims: Dims, merges: bool) -> _Form:
    """Axes that a read takes whole can stay merged with the one before, which spares a division.

    A vector can then run across short rows, such as the colours of an image.
    """
    index, at, sizes = a.any_index(own), list[Expr](), list[int]()
    spans = {x: _Span(axis, axis + 1) for axis, x in enumerate(index) if x.variables}
    before = dict(zip([*spans][1:], spans, strict=False))
    loaded = (x for y in read.at for x in y.variables if x not in spans)
    merges = merges and not read.over and not any(x.args[0].at for x in loaded)
    head = last = None  # the first and the last of the axes that are being merged
    for x, size in zip(read.at, dims, strict=True):
        is_whole = x.count == size and x not in read.when.variables
        if head and is_whole and before.get(x) == last:
            spans[head] = _Span(spans[head].first, spans[x].stop, spans[head].inner * size)
            sizes[-1], last = sizes[-1] * size, x
        elif not merges or size > 1 or x.number is None:
            moving = [y for y in x.variables if y in spans and merges]
            head = last = moving[0] if [x.terms.get(y) for y in moving] == [1] else None
            at.append(x)
            sizes.append(size)
    return _Form(spans, at, tuple(sizes), _ranges(read.when))


def _ranges(when: Expr) -> list[tuple[Expr, int]]:
    bounds: dict[Expr, tuple[int, int]] = {}
    for test in when.args if when.build is a.both else [when] if when.number is None else ():
        margin = test.args[0]
        is_lower = margin - margin.offset in bounds or (
            margin.offset - margin not in bounds and next(iter(margin.terms.values())) > 0
        )
        x = margin - margin.offset if is_lower else margin.offset - margin
        low, high = bounds.get(x, (x.low, x.high))
        bounds[x] = (-margin.offset, high) if is_lower else (low, margin.offset)
    return [(x - low, high - low + 1) for x, (low, high) in bounds.items()]


class Access:
    """One read of an instruction, at an index of its result and a value of what it is `over`."""

    def __init__(
        self, e: Operands, inst: Instruction, read: Read, index: Index, over: Sequence[Affine] = ()
    ) -> None:
        self.e, self.inst, self.index, self.array = e, inst, index, inst.operands[read.operand]
        self.form = _form(read, index.dims, self.array.shape.dims, not index.has_axes)
        self.known = dict(zip(read.over, over, strict=True))
        self.is_possible = read.when.number != 0

    def place(self) -> Index:
        """Under a test, a single number is kept inside, so that a load there needs none."""
        axes, dims = list(map(self._value, self.form.at)), self.form.dims
        if self.form.tests:
            axes = [x.clamped(self.e.f, size) for x, size in zip(axes, dims, strict=True)]
        return Index.at(dims, axes).reshaped(self.array.shape.dims)

    def element(self) -> Value:
        return self.e.at(self.array, self.place())

    def ranges(self) -> list[tuple[Affine, int]]:
        """It is made if each of these lies from 0 up to its limit."""
        return [(self._value(x), limit * self._scale(x)) for x, limit in self.form.tests]

    def test(self) -> Value:
        """Outer loops' tests come first, so that they are hoisted."""
        tests = [x.within(self.e.f, limit) for x, limit in self.ranges()]
        result = self.e.f.constant(
            PRED, self.is_possible and all(x.constant is None or x.constant for x in tests)
        )
        for test in sorted(tests, key=lambda test: (test.scope.depth, test.lanes)):
            if test.constant is None and result.constant is not False:
                result = test if result.constant else result & test
        return result

    def _scale(self, x: Expr) -> int:
        spans = self.form.spans
        return max([spans[atom].inner for atom in x.terms if atom in spans], default=1)

    def _value(self, x: Expr) -> Affine:
        """In steps of its merged axes."""
        scale, total = self._scale(x), Affine()
        for atom in [atom for atom in x.terms if atom.build is a.quotient]:
            # Beside a quotient, the dividend is a multiple of it and a remainder, which is small.
            (whole, divisor), (lead, k) = atom.args, next(iter(atom.args[0].terms.items()))
            times = x.terms.get(lead, 0) // k
            quotient, rest = self._value(whole).divide(self.e.f, divisor)
            total += rest * times + quotient * (x.terms.get(atom, 0) + times * divisor)
            x -= whole * times + atom * x.terms.get(atom, 0)
        for atom, k in x.terms.items():
            if atom not in self.known:
                self.known[atom] = self._atom(atom)
            total += self.known[atom] * (k if atom in self.form.spans else k * scale)
        return total + x.offset * scale

    def _atom(self, atom: Expr) -> Affine:
        if span := self.form.spans.get(atom):
            return self.index.span(self.e.f, span.first, span.stop)
        element, greatest, sign = clamp_in(atom)
        assert isinstance(element, Element)
        x = self.inst.operands[element.operand]
        start = self.e.at(x, Index.at(x.shape.dims, map(self._value, element.at)))
        if element.operand - 1 in self.inst.attrs.get("in_bounds_dims", ()):
            return Affine.of(start.resize(S64), greatest) * sign
        return clamped(start, greatest) * sign


def written_place(e: Operands, update: Instruction, index: Index) -> Index:
    """In its target, of a new element of a `dynamic-update-slice`."""
    reads = reads_of(inst := as_slice(update))
    assert reads
    return Access(e, inst, reads[0], index).place()
