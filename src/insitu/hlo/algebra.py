"""Expressions for indices and elements, with one simplifier and one query of bounds.

Integers are the ideal ones: where HLO's would wrap, `wrapped` says so. A predicate is an integer
that is 0 or 1. Each function here simplifies what it builds, so equal values mostly compare equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from insitu.hlo.ir import Instruction
from insitu.hlo.shape import Dims, DType, row_major_strides

Bounds = tuple[int, int]
_NONE: frozenset[Any] = frozenset()
UNBOUNDED: Bounds = -(2**256), 2**256


class Expr:
    """`build(*args)` makes it again. Anything but a sum of multiples is an *atom*."""

    __slots__ = ("_hash", "_key", "args", "arrays", "build", "high", "low", "size", "variables")

    def __init__(self, build: Callable[..., Expr], args: tuple[Any, ...], bounds: Bounds) -> None:
        self.build, self.args, (self.low, self.high) = build, args, bounds
        self.variables: frozenset[Expr] = _NONE
        self.arrays: frozenset[Instruction] = frozenset(args[:1]) if build is load else _NONE
        self.size = 1
        if build is linear:
            self._key: Hashable = args[0], frozenset(args[1].items())
        else:
            self._key = build, frozenset(args) if build is both else args
        self._hash = hash(self._key)
        for part in self.parts:
            self.size += part.size
            self.variables = self.variables | part.variables if self.variables else part.variables
            self.arrays = self.arrays | part.arrays if self.arrays else part.arrays
        if build is variable:
            self.variables = frozenset([self])

    @property
    def parts(self) -> Iterable[Expr]:
        return self.args[1] if self.build is linear else [x for x in self.args if type(x) is Expr]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self._key == other._key

    def __repr__(self) -> str:
        return f"{getattr(self.build, '__name__', self.build)}{self.args}"

    @property
    def terms(self) -> Mapping[Expr, int]:
        return self.args[1] if self.build is linear else {self: 1}

    @property
    def offset(self) -> int:
        return self.args[0] if self.build is linear else 0

    @property
    def number(self) -> int | None:
        return None if self.terms else self.offset

    @property
    def count(self) -> int:
        """Of the values that it can have."""
        return self.high - self.low + 1

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, Expr):
            return weighted([(self, 1), (other, 1)]) if other.terms else self + other.offset
        if not other or (self.offset == -other and self.terms):
            return linear(0, self.terms) if other else self
        return Expr(
            linear, (self.offset + other, self.terms), (self.low + other, self.high + other)
        )

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other if isinstance(other, int) else weighted([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> Expr:
        return weighted([(self, -1)], other)

    def __mul__(self, factor: int) -> Expr:
        return self if factor == 1 else weighted([(self, factor)])

    def __neg__(self) -> Expr:
        return self * -1

    def __floordiv__(self, divisor: int) -> Expr:
        return quotient(self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        whole = self
        if divisor.bit_count() == 1:  # Wrapping around leaves the low bits alone.
            whole = weighted(
                ((_unwrapped(x, divisor), k) for x, k in self.terms.items()), self.offset
            )
        return whole - whole // divisor * divisor

    def __invert__(self) -> Expr:
        return holds(-1 - self.args[0]) if self.build is holds else 1 - self


Index = tuple[Expr, ...]


def weighted(pairs: Iterable[tuple[Expr | int, int]], offset: int = 0) -> Expr:
    terms: dict[Expr, int] = {}
    for x, weight in pairs:
        if isinstance(x, int):
            offset += x * weight
            continue
        offset += x.offset * weight
        for atom, k in x.terms.items():
            terms[atom] = terms.get(atom, 0) + k * weight
    return linear(offset, {atom: k for atom, k in terms.items() if k})


def linear(offset: int, terms: Mapping[Expr, int]) -> Expr:
    if not offset and list(terms.values()) == [1]:
        return next(iter(terms))
    low = high = offset
    for x, k in terms.items():
        low += k * (x.low if k > 0 else x.high)
        high += k * (x.high if k > 0 else x.low)
    for x, k in terms.items():
        if x.build is quotient and k % x.args[1] == 0 and terms.keys() & x.args[0].terms.keys():
            # A remainder, which is small however large its two parts are.
            (whole, divisor), others = x.args, (term for term in terms.items() if term[0] != x)
            rest, spread = weighted([*others, (whole, k // divisor)], offset), k // divisor - k
            low, high = max(low, rest.low + min(spread, 0)), min(high, rest.high + max(spread, 0))
    return Expr(linear, (low, {}) if low == high else (offset, terms), (low, high))


@lru_cache(maxsize=1024)
def number(value: int) -> Expr:
    return linear(value, {})


def _atom(build: Callable[..., Expr], args: tuple[Any, ...], low: int, high: int) -> Expr:
    return number(low) if low == high else Expr(build, args, (low, high))


def variable(name: Hashable, low: int, high: int) -> Expr:
    return _atom(variable, (name, low, high), low, high)


def load(array: Instruction, at: Expr, bounds: Bounds) -> Expr:
    """An element, by its place in row-major order."""
    return _atom(load, (array, at, bounds), *bounds)


def quotient(x: Expr, divisor: int) -> Expr:
    """Rounded down. The divisor is positive."""
    whole = linear(
        x.offset // divisor, {a: k // divisor for a, k in x.terms.items() if k % divisor == 0}
    )
    rest = x - whole * divisor
    if list(rest.terms.values()) == [1] and (inner := next(iter(rest.terms))).build is quotient:
        dividend, first = inner.args
        if dividend.count < 2**47:  # Long division of a wider one needs a small divisor.
            return whole + quotient(dividend + rest.offset * first, first * divisor)
    for common in {math.gcd(k, divisor) for k in rest.terms.values()} - {1}:
        if (coarse := rest // common).size <= rest.size:
            if not any(a.build is quotient and a not in rest.terms for a in coarse.terms):
                return whole + coarse // (divisor // common)
    return whole + _atom(quotient, (rest, divisor), rest.low // divisor, rest.high // divisor)


def maximum(x: Expr, y: Expr) -> Expr:
    if (gap := x - y).low >= 0 or gap.high <= 0:
        return x if gap.low >= 0 else y
    return _atom(maximum, (x, y), max(x.low, y.low), max(x.high, y.high))


def clamped(x: Expr, low: int, high: int) -> Expr:
    return -maximum(-maximum(x, number(low)), number(-high))


def is_indexed(x: Expr) -> bool:
    """Whether it depends on a variable other than through the elements of arrays."""
    if x.build in (variable, load) or not x.variables:
        return x.build is variable
    return any(map(is_indexed, x.parts))


def indexing_variables(x: Expr) -> frozenset[Expr]:
    """Those on which it depends in that way."""
    if x.build in (variable, load) or not x.variables:
        return x.variables if x.build is variable else _NONE
    return _NONE.union(*map(indexing_variables, x.parts))


def loads_in(x: Expr) -> list[Expr]:
    if x.build is load or not x.arrays:
        return [x] * bool(x.arrays)
    return list(dict.fromkeys(y for part in x.parts for y in loads_in(part)))


def _unwrapped(x: Expr, period: int) -> Expr:
    inner: Expr = x.args[0] if x.build is wrapped and 2 ** x.args[1].bits % period == 0 else x
    return inner


def wrapped(x: Expr, dtype: DType) -> Expr:
    """As an integer of this type holds it."""
    (low, high), period = dtype.limits, 2**dtype.bits
    if low <= x.low and x.high <= high:
        return x
    if x.number is not None:
        return number((x.number - low) % period + low)
    whole = weighted(((_unwrapped(a, period), k) for a, k in x.terms.items()), x.offset)
    return Expr(wrapped, (x, dtype), (low, high)) if whole == x else wrapped(whole, dtype)


def _as_choice(atom: Expr) -> Expr:
    """An index that may wrap around does so at most once, if its other terms have done so first."""
    (x, dtype), period = atom.args, atom.count
    moving = linear(0, {a: k for a, k in x.terms.items() if is_indexed(a)})
    x = moving + wrapped(x - moving, dtype) if x.count > period + moving.count else x
    if x.low < atom.low - period or x.high > atom.high + period:
        return (x - atom.low) % period + atom.low
    return select(holds(atom.high - x), select(holds(x - atom.low), x, x + period), x - period)


def holds(x: Expr) -> Expr:
    """Whether x >= 0. A choice that depends on an index is spelled out, to be solved."""
    if x.low >= 0 or x.high < 0:
        return number(int(x.low >= 0))
    for atom, k in x.terms.items():
        if atom.build is wrapped and is_indexed(atom):
            return holds(x + (_as_choice(atom) - atom) * k)
        if atom.build in (maximum, select) and is_indexed(atom):
            first, second = (holds(x + (side - atom) * k) for side in atom.args[-2:])
            if atom.build is select:
                return select(atom.args[0], first, second)
            return either(first, second) if k > 0 else both(first, second)
    if len(x.terms) <= 2 and all(map(is_predicate, x.terms)):
        atom, k = next(iter(x.terms.items()))
        return select(atom, holds(x + (1 - atom) * k), holds(x - atom * k))
    for step in sorted({abs(k) for k in x.terms.values()} - {1}, reverse=True):
        if (coarse := x // step).terms.keys() <= x.terms.keys():  # The finer terms cannot tip it.
            return holds(coarse)
    return Expr(holds, (x,), (0, 1))


def is_predicate(x: Expr) -> bool:
    return x.low >= 0 and x.high <= 1 and x.build is not variable and x.build is not quotient


def within(x: Expr, low: int, high: int) -> Expr:
    return both(holds(x - low), holds(high - x))


def both(*tests: Expr) -> Expr:
    others: dict[Expr, None] = {}
    bounds: dict[Hashable, Expr] = {}  # Of those on one sum, only the tightest.
    for test in (x for each in tests for x in (each.args if each.build is both else [each])):
        if test.number == 0 or (test.build is linear and ~test in others):
            return number(0)
        if test.build is holds:
            margin = test.args[0]
            mirror = bounds.get(frozenset((x, -k) for x, k in margin.terms.items()))
            if mirror and mirror.args[0].offset + margin.offset < 0:
                return number(0)
            key = frozenset(margin.terms.items())
            if margin.offset < bounds.setdefault(key, test).args[0].offset:
                bounds[key] = test
        elif test.number is None:
            others[test] = None
    found = (*bounds.values(), *others)
    return Expr(both, found, (0, 1)) if len(found) > 1 else found[0] if found else number(1)


def either(*tests: Expr) -> Expr:
    return ~both(*(~test for test in tests))


def implies(test: Expr, other: Expr) -> bool:
    """False if that cannot be shown."""
    if test == other or both(test, ~other).number == 0:
        return True
    if other.build is both:
        return all(implies(test, part) for part in other.args)
    return (~test).build is both and all(implies(~part, other) for part in (~test).args)


def select(test: Expr, x: Expr, y: Expr) -> Expr:
    if test.number is not None or x == y:
        return y if test.number == 0 else x
    if is_predicate(x) and is_predicate(y):
        return either(both(test, x), both(~test, y))
    for taken, inner, other in ((test, x, y), (~test, y, x)):
        if inner.build is select and inner.args[0] in (test, ~test):
            return select(taken, inner.args[1 if inner.args[0] == taken else 2], other)
        if inner.build is select and other in inner.args[1:]:
            way = inner.args[0] if other == inner.args[2] else ~inner.args[0]
            return select(both(taken, way), inner.args[1 if other == inner.args[2] else 2], other)
    return Expr(select, (test, x, y), (min(x.low, y.low), max(x.high, y.high)))


def substituted(x: Expr, values: Mapping[Expr, Expr]) -> Expr:
    known = dict(values)
    is_plain = all(key.build is variable for key in values)

    def visit(x: Expr) -> Expr:
        if is_plain and x.variables.isdisjoint(values):
            return x
        if x not in known:
            if x.offset == 1 and len(x.terms) == 1 and (other := 1 - x).build in (both, load):
                known[x] = ~visit(other)
            elif x.build is linear:
                known[x] = weighted(((visit(atom), k) for atom, k in x.terms.items()), x.offset)
            else:
                known[x] = x.build(*(visit(a) if isinstance(a, Expr) else a for a in x.args))
        return known[x]

    return visit(x)


@lru_cache(maxsize=1024)
def any_index(dims: Dims, name: str = "axis") -> Index:
    """A variable for each axis."""
    return tuple(variable((name, axis), 0, size - 1) for axis, size in enumerate(dims))


@lru_cache(maxsize=1024)
def _any_place(dims: Dims) -> Expr:
    return weighted(zip(any_index(dims), row_major_strides(dims), strict=True))


def flattened(index: Sequence[Expr], dims: Dims) -> Expr:
    if index is any_index(dims):
        return _any_place(dims)
    return weighted(zip(index, row_major_strides(dims), strict=True))


def unflattened(at: Expr, dims: Dims) -> Index:
    index = []
    for size in reversed(dims[1:]):
        index.append(at - (rest := at // size) * size)
        at = rest
    return (at, *reversed(index))[: len(dims)]


def inside(index: Sequence[Expr], dims: Dims) -> Expr:
    return both(*(within(x, 0, size - 1) for x, size in zip(index, dims, strict=True)))
