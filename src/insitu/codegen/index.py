"""Symbolic indices, which know whether their lanes are uniform, contiguous or scattered."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate

from insitu.codegen.function import Function
from insitu.codegen.values import Value, join_lanes
from insitu.hlo.shape import PRED, S32, S64, U32, U64, Dims, DType, row_major_strides

RARELY = 16  # once in so many vectors


@dataclass(unsafe_hash=True, slots=True)  # Never changed, but a frozen one is slow to make.
class Variable:
    """A 64-bit value, or a vector of them, from 0 to `greatest`."""

    ref: str
    greatest: int
    value: Value = field(compare=False)
    # A test that nearly always holds, and what the lanes are if it does.
    usual: tuple[Value, Affine] | None = field(default=None, compare=False)


Terms = tuple[tuple[Variable, int], ...]  # in a fixed order, with coefficients that are not 0


@dataclass(unsafe_hash=True, slots=True)
class Affine:
    """constant + step * lane + the sum of coefficient * variable, for each of `lanes` lanes."""

    constant: int = 0
    terms: Terms = ()
    step: int = 0
    lanes: int = 1

    @staticmethod
    def of(value: Value, greatest: int, usual: tuple[Value, Affine] | None = None) -> Affine:
        """`value` is an s64 from 0 to `greatest`."""
        if value.constant is not None or greatest == 0:
            return Affine(int(value.constant or 0))
        return Affine(0, ((Variable(value.ref, greatest, value, usual), 1),), 0, value.lanes)

    @staticmethod
    def each_lane(lanes: int) -> Affine:
        return Affine(0, (), int(lanes > 1), lanes)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms, self.step, self.lanes)
        terms = self.terms or other.terms
        if self.terms and other.terms:
            merged = dict(self.terms)
            for variable, coefficient in other.terms:
                merged[variable] = merged.get(variable, 0) + coefficient
            terms = tuple(sorted([term for term in merged.items() if term[1]], key=_by_variable))
        constant, lanes = self.constant + other.constant, max(self.lanes, other.lanes)
        return _tidy(constant, terms, self.step + other.step, lanes)

    def __mul__(self, factor: int) -> Affine:
        if factor in (0, 1):
            return self if factor else Affine()
        terms = tuple([(variable, coefficient * factor) for variable, coefficient in self.terms])
        return Affine(self.constant * factor, terms, self.step * factor, self.lanes)

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for span in (self.step * (self.lanes - 1), *[c * v.greatest for v, c in self.terms]):
            if span < 0:
                low += span
            else:
                high += span
        return low, high

    @property
    def is_scattered(self) -> bool:
        return self.lanes > 1 and any(variable.value.lanes > 1 for variable, _ in self.terms)

    @property
    def variables(self) -> list[Value]:
        return [variable.value for variable, _ in self.terms]

    def at_lane(self, lane: int) -> Affine:
        """One lane of an index that is not scattered."""
        return Affine(self.constant + self.step * lane, self.terms)

    def value(self, f: Function, dtype: DType = S64) -> Value:
        """Outer loops' terms come first, and vectors last, so that the most can be hoisted."""
        total = None
        for variable, c in sorted(
            self.terms, key=lambda t: (t[0].value.lanes, t[0].value.scope.depth)
        ):
            term = variable.value.resize(dtype)
            term = term if c == 1 else term * c
            total = term if total is None else total + term
        if total is not None and not (self.constant or self.step):
            return total
        steps = range(self.lanes if self.step else 1)
        offsets = join_lanes([f.constant(dtype, self.constant + self.step * n) for n in steps])
        return offsets if total is None else total + offsets

    def within(self, f: Function, limit: int) -> Value:
        """Whether 0 <= self < limit."""
        low, high = self.bounds
        if (low >= 0 and high < limit) or high < 0 or low >= limit:
            return f.constant(PRED, low >= 0 and high < limit)
        if len(self.terms) == 1:
            ((variable, coefficient),) = self.terms
            for first in (self.constant, self.at_lane(self.lanes - 1).constant):
                edges = (
                    (-first, limit - first) if coefficient > 0 else (first + 1, first + 1 - limit)
                )
                f.hints.turning_points[variable.ref].update(
                    -(-n // abs(coefficient)) for n in edges
                )
        narrow = self.lanes > 1 and max(-low, high, limit) < 2**31
        if low >= 0 or high < limit:
            value = self.value(f, S32 if narrow else S64)
            return value < limit if low >= 0 else value >= 0
        return self.value(f, U32 if narrow else U64) < limit

    def clamped(self, f: Function, limit: int) -> Affine:
        """Kept below `limit` if it is one number, so that a load there needs no test."""
        low, high = self.bounds
        if self.lanes > 1 or (low >= 0 and high < limit):
            return self
        if not self.terms:
            return Affine(max(0, min(self.constant, limit - 1)))
        return Affine.of(self.value(f).maximum(0).minimum(limit - 1), limit - 1)

    def divide(self, f: Function, divisor: int) -> tuple[Affine, Affine]:
        """The floor of the quotient, and the remainder."""
        if divisor == 1:
            return self, Affine()
        whole, rest = self._split(divisor)
        low, high = rest.bounds
        whole, rest = whole + low // divisor, rest + -(low // divisor * divisor)
        high -= low // divisor * divisor
        if high < divisor:
            return whole, rest
        # If no vector straddles a multiple of the divisor, one scalar division serves every lane.
        sizes = sorted((abs(c) for _, c in rest.terms if abs(c) > 1), reverse=True)
        for unit in reversed([*accumulate(sizes, math.gcd, initial=divisor)]):
            coarse, fine = rest._split(unit)
            if unit > 1 and 0 <= fine.bounds[0] <= fine.bounds[1] < unit:
                break
        else:
            unit, coarse, fine = 1, rest, Affine()
            if not rest.is_scattered and 0 < rest.step < divisor < high - rest.step * rest.lanes:
                first, left = rest.at_lane(0).divide(f, divisor)
                quotient, remainder = left._divide_lanes(f, divisor, rest)
                return whole + first + quotient, remainder
        value, by = coarse.value(f, U32 if high < 2**32 else U64), divisor // unit
        quotient = Affine.of((value / by).resize(S64), high // divisor)
        return whole + quotient, Affine.of((value % by).resize(S64), by - 1) * unit + fine

    def _divide_lanes(self, f: Function, divisor: int, like: Affine) -> tuple[Affine, Affine]:
        """Of lanes that step on from this number, which is below the divisor."""
        lanes, reach = self + Affine(0, (), like.step, like.lanes), like.step * (like.lanes - 1)
        high, usual = lanes.bounds[1], list[tuple[Value, Affine] | None]([None, None])
        if divisor > RARELY * reach:
            is_unbroken = self.value(f) < divisor - reach
            usual = [(is_unbroken, Affine()), (is_unbroken, lanes)]
        value = lanes.value(f, U32 if high < 2**32 else U64)
        quotient = Affine.of((value / divisor).resize(S64), high // divisor, usual[0])
        return quotient, Affine.of((value % divisor).resize(S64), divisor - 1, usual[1])

    def usual(self) -> tuple[Value, Affine] | None:
        """A test that nearly always holds, and then the same index with lanes that are in step."""
        found, tests = self, []
        for variable, coefficient in self.terms:
            if variable.value.lanes > 1:
                if not variable.usual:
                    return None
                found += Affine(0, ((variable, -coefficient),)) + variable.usual[1] * coefficient
                tests.append(variable.usual[0])
        return reduce(Value.__and__, tests), found

    def _split(self, divisor: int) -> tuple[Affine, Affine]:
        """q and r with self = q * divisor + r, where q takes the terms that divide evenly."""
        even = tuple([(v, c // divisor) for v, c in self.terms if c % divisor == 0])
        uneven = tuple([(v, c) for v, c in self.terms if c % divisor])
        steps = (0, self.step) if self.step % divisor else (self.step // divisor, 0)
        return (
            _tidy(self.constant // divisor, even, steps[0], self.lanes),
            _tidy(self.constant % divisor, uneven, steps[1], self.lanes),
        )


def _by_variable(term: tuple[Variable, int]) -> tuple[str, int]:
    return term[0].ref, term[0].greatest


def _tidy(constant: int, terms: Terms, step: int, lanes: int) -> Affine:
    """With one lane if they are all equal."""
    if lanes > 1 and not step and all(variable.value.lanes == 1 for variable, _ in terms):
        lanes = 1
    return Affine(constant, terms, step, lanes)


def weighted_sum(parts: Iterable[Affine], weights: Iterable[int]) -> Affine:
    return sum((part * weight for part, weight in zip(parts, weights, strict=True)), Affine())


class Index:
    """A place in an array of `dims`, for each lane. It may lie outside, as under a `pad`."""

    def __init__(self, dims: Dims, linear: Affine, axes: Sequence[Affine] | None = None) -> None:
        self.dims, self.linear, self._axes = dims, linear, axes

    @staticmethod
    def at(dims: Dims, axes: Iterable[Affine]) -> Index:
        axes = [axis if size > 1 else Affine() for axis, size in zip(axes, dims, strict=True)]
        return Index(dims, weighted_sum(axes, row_major_strides(dims)), axes)

    @property
    def has_axes(self) -> bool:
        """Whether each axis is known, and need not be recovered from the linear position."""
        return self._axes is not None

    @property
    def key(self) -> Hashable:
        """Places that lie outside along some axis may share their linear position with others."""
        for axis, size in zip(self._axes or (), self.dims, strict=False):
            low, high = axis.bounds
            if low < 0 or high >= size:
                return (*(self._axes or ()),)
        return self.linear

    def span(self, f: Function, first: int, stop: int) -> Affine:
        """The row-major position within the axes from `first` up to `stop`."""
        dims = self.dims
        if self._axes is not None:
            return weighted_sum(self._axes[first:stop], row_major_strides(dims[first:stop]))
        if math.prod(dims[first:stop]) == 1:
            return Affine()
        position = self.linear
        if math.prod(dims[:first]) > 1:
            position = position.divide(f, math.prod(dims[first:]))[1]
        return position.divide(f, math.prod(dims[stop:]))[0]

    def axes(self, f: Function) -> list[Affine]:
        return [self.span(f, axis, axis + 1) for axis in range(len(self.dims))]

    def reshaped(self, dims: Dims) -> Index:
        if self._axes is not None and [n for n in dims if n > 1] == [n for n in self.dims if n > 1]:
            real = iter(
                [axis for axis, size in zip(self._axes, self.dims, strict=True) if size > 1]
            )
            return Index(dims, self.linear, [next(real) if n > 1 else Affine() for n in dims])
        return Index(dims, self.linear)
