"""Turns expressions of the index algebra into instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, reduce

from insitu.hlo import DType, Instruction
from insitu.hlo import algebra as a
from insitu.hlo.algebra import Bounds, Expr, Index
from insitu.hlo.attributes import Direction
from insitu.hlo.shape import PRED, S32, S64, U16, U64, Dims, array_shape
from insitu.passes.editor import Editor

MAX_SPELLED_SIZE = 6
DIGIT = 2**16  # the radix for numbers that 64 bits may not hold
MAX_TERM = 2**48  # that needs no digits


@dataclass(eq=False)
class Expressions(ABC):
    """Gives arrays with an axis for each variable."""

    b: Editor
    variables: Index

    @cached_property
    def dims(self) -> Dims:
        return tuple(x.count for x in self.variables)

    @abstractmethod
    def at(self, x: Instruction, index: Index) -> Instruction:
        """The elements of an array."""

    def integer(self, x: Expr, dtype: DType) -> Instruction:
        """It wraps around if the type cannot hold it."""
        b, shape = self.b, array_shape(dtype, self.dims)
        if x.build is a.linear:
            terms = [self._scaled(atom, k, dtype) for atom, k in x.terms.items()]
            if x.offset or not terms:
                terms.append(b.full(shape, a.wrapped(a.number(x.offset), dtype).number))
            return reduce(lambda p, q: b.map("add", p, q), terms)
        value = self._atom(x, type_for(x))
        return value if value.shape.dtype is dtype else b.map("convert", value, shape=shape)

    def settled(self, x: Expr) -> Expr:
        """With its choices computed, so that a comparison need not spell out each of them."""
        choices = (y for y in x.terms if y.size > MAX_SPELLED_SIZE and a.is_indexed(y))
        return a.substituted(x, {y: self._stored(y) for y in choices if _holding(y)})

    def _stored(self, x: Expr, bounds: Bounds | None = None) -> Expr:
        value = self.integer(x, S64 if bounds else type_for(x))
        return a.load(value, a.flattened(self.variables, self.dims), bounds or (x.low, x.high))

    def _scaled(self, atom: Expr, k: int, dtype: DType) -> Instruction:
        value = self.integer(atom, dtype)
        return value if k == 1 else self.b.map("multiply", value, self.integer(a.number(k), dtype))

    def _atom(self, x: Expr, dtype: DType) -> Instruction:
        b, args = self.b, x.args
        if x.build is a.variable:
            axis = self.variables.index(x)
            return b.broadcast(b.iota(array_shape(dtype, (x.count,)), 0), self.dims, [axis])
        if x.build is a.load:
            return self.at(args[0], a.unflattened(args[1], args[0].shape.dims))
        if x.build is a.wrapped:
            return self.integer(*args)
        if x.build is a.maximum and (common := _holding(*args)):
            return b.map("maximum", *(self.integer(each, common) for each in args))
        if x.build in (a.maximum, a.select):
            is_choice = x.build is a.select
            test = self.test(args[0]) if is_choice else self._compared("GE", args[0] - args[1])
            return b.map("select", test, *(self.integer(side, dtype) for side in args[-2:]))
        if x.build is not a.quotient:
            return self.test(x)
        if _holding(args[0]) or (args[1] > MAX_TERM // 2 and args[1] % DIGIT):
            return self._quotient(*args)
        return self.integer(self._long_quotient(*args), dtype)

    def _long_quotient(self, x: Expr, divisor: int) -> Expr:
        high = self._high(x)
        if divisor % DIGIT == 0:
            return high // (divisor // DIGIT)
        rest = self._stored(high % divisor, (0, divisor - 1)) * DIGIT + a.wrapped(x, U16)
        return high // divisor * DIGIT + self._stored(rest) // divisor

    def _quotient(self, x: Expr, divisor: int) -> Instruction:
        b, below = self.b, min(x.low // divisor, 0)
        shifted = x - below * divisor
        dtype = type_for(x, a.number(divisor))

        def apply(opcode: str, value: Instruction, number: int) -> Instruction:
            return b.map(opcode, value, self.integer(a.number(number), dtype))

        if divisor.bit_count() == 1:
            opcode = "shift-right-arithmetic" if dtype.kind == "signed" else "shift-right-logical"
            return apply(opcode, self.integer(x, dtype), divisor.bit_length() - 1)
        dtype = type_for(x, shifted, a.number(divisor))
        if a.wrapped(shifted, dtype) is shifted:  # Division rounds towards zero.
            return apply("add", apply("divide", self.integer(shifted, dtype), divisor), below)
        signs = apply("shift-right-arithmetic", value := self.integer(x, dtype), dtype.bits - 1)
        return b.map("xor", apply("divide", b.map("xor", value, signs), divisor), signs)

    def test(self, x: Expr) -> Instruction:
        b = self.b
        if x.build is a.holds:
            return self._compared("GE", x.args[0])
        if x.build is not a.both:
            is_negated = x.build is a.linear and x.terms and (~x).build is not a.linear
            if is_negated:
                return b.map("not", self.test(~x))
            value = self.integer(x, S32) if x.build is a.linear else self._atom(x, S32)
            return b.map("convert", value, shape=array_shape(PRED))
        tests, left = [], list(x.args)
        while left:
            part = left.pop()
            if part.build is a.holds and (other := a.holds(-part.args[0])) in left:
                left.remove(other)
                tests.append(self._compared("EQ", part.args[0]))
            else:
                tests.append(self.test(part))
        return reduce(lambda p, q: b.map("and", p, q), tests)

    def _compared(self, direction: Direction, gap: Expr) -> Instruction:
        """With zero. Its two sides need fewer bits than their difference."""
        left = a.linear(0, {atom: k for atom, k in gap.terms.items() if k > 0})
        left += gap.offset if not left.terms else 0
        left = gap if _holding(gap) and not _holding(left, left - gap) else left
        if _holding(left, left - gap):
            sides = [self.integer(x, type_for(left, left - gap)) for x in (left, left - gap)]
            return self.b.map("compare", *sides, direction=direction)
        test = self._compared("GE", self._high(gap))
        return test if direction == "GE" else self.b.map("and", test, self._compared("GE", -gap))

    def _high(self, x: Expr) -> Expr:
        """x // DIGIT, in smaller terms."""
        if x.build is a.linear:
            high = a.number(0)
            for atom, k in x.terms.items():
                if (size := max(-atom.low, atom.high)) * abs(k) > MAX_TERM:
                    low = self._stored(a.wrapped(atom, U16)) if size > DIGIT else atom
                    high += low * (k // DIGIT) + (self._high(atom) * k if size > DIGIT else 0)
                    x += low * (k % DIGIT) - atom * k
            return high + x // DIGIT
        if _holding(x):
            return self._stored(x) // DIGIT
        if x.build is a.quotient:
            return a.quotient(self._high(x.args[0]), x.args[1])
        return x.build(*x.args[:-2], *map(self._high, x.args[-2:]))


def _holding(*xs: Expr) -> DType | None:
    return next((t for t in (S32, S64, U64) if all(a.wrapped(x, t) is x for x in xs)), None)


def type_for(*xs: Expr) -> DType:
    return _holding(*xs) or S64
