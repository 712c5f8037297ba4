"""Batches of matrices being built, whose rows and columns broadcast as NumPy's do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from insitu.hlo import Builder, Instruction
from insitu.hlo.attributes import Attributes
from insitu.hlo.shape import S32

ROWS, COLUMNS = 0, 1


def swap_last(b: Builder, x: Instruction) -> Instruction:
    rank = x.shape.rank
    return b.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


@dataclass(frozen=True, eq=False)
class Matrix:
    b: Builder
    inst: Instruction

    @staticmethod
    def of_scalars(b: Builder, x: Instruction) -> Matrix:
        return Matrix(b, b.reshape(x, (*x.shape.dims, 1, 1)))

    @staticmethod
    def of_columns(b: Builder, x: Instruction) -> Matrix:
        return Matrix(b, b.reshape(x, (*x.shape.dims, 1)))

    @staticmethod
    def joined(parts: Sequence[Matrix], axis: int) -> Matrix:
        b, rank = parts[0].b, parts[0].inst.shape.rank
        kept = [part.inst for part in parts if part.inst.shape.size] or [parts[0].inst]
        return Matrix(b, b.concatenate(kept, rank - 2 + axis) if len(kept) > 1 else kept[0])

    @property
    def batch(self) -> tuple[int, ...]:
        return self.inst.shape.dims[:-2]

    @property
    def dims(self) -> tuple[int, ...]:
        return self.inst.shape.dims[-2:]

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.b, swap_last(self.b, self.inst))

    def as_scalars(self) -> Instruction:
        return self.b.reshape(self.inst, self.batch)

    def as_vectors(self) -> Instruction:
        return self.b.reshape(self.inst, (*self.batch, math.prod(self.dims)))

    def part(self, axis: int, start: int, stop: int | None = None) -> Matrix:
        stop = self.dims[axis] if stop is None else stop
        return Matrix(self.b, self.b.slice_axis(self.inst, len(self.batch) + axis, start, stop))

    def row(self, n: int) -> Matrix:
        return self.part(ROWS, n, n + 1)

    def column(self, n: int) -> Matrix:
        return self.part(COLUMNS, n, n + 1)

    def counter(self, axis: int) -> Matrix:
        shape = self.inst.shape.with_dtype(S32)
        return Matrix(self.b, self.b.iota(shape, len(self.batch) + axis))

    def identity(self) -> Matrix:
        return self.like(1).where(self.counter(ROWS).equals(self.counter(COLUMNS)), 0)

    def reduce(self, opcode: str, axis: int, start: float) -> Matrix:
        total = self.b.reduce(opcode, self.inst, [len(self.batch) + axis], start)
        dims = [1 if n == axis else size for n, size in enumerate(self.dims)]
        return Matrix(self.b, self.b.reshape(total, (*self.batch, *dims)))

    def spread(self, dims: Sequence[int]) -> Matrix:
        if self.dims == tuple(dims):
            return self
        whole, own = (*self.batch, *dims), self.inst.shape.dims
        axes = [axis for axis, size in enumerate(own) if size != 1]
        squeezed = self.b.reshape(self.inst, (own[axis] for axis in axes))
        return Matrix(self.b, self.b.broadcast(squeezed, whole, axes))

    def like(self, other: Operand) -> Matrix:
        if isinstance(other, Matrix):
            return other
        return Matrix(self.b, self.b.full(self.inst.shape, other))

    def apply(self, opcode: str, *others: Operand, **attrs: Unpack[Attributes]) -> Matrix:
        operands = [self, *map(self.like, others)]
        sizes = ({x.dims[axis] for x in operands} for axis in (ROWS, COLUMNS))
        dims = [max(found - {1}, default=1) for found in sizes]
        arrays = (x.spread(dims).inst for x in operands)
        return Matrix(self.b, self.b.op(opcode, *arrays, **attrs))

    def where(self, test: Matrix, otherwise: Operand) -> Matrix:
        return test.apply("select", self, self.like(otherwise))

    def unless(self, test: Matrix, instead: Operand) -> Matrix:
        return test.apply("select", self.like(instead), self)

    def equals(self, other: Operand) -> Matrix:
        return self.apply("compare", other, direction="EQ")

    def __gt__(self, other: Operand) -> Matrix:
        return self.apply("compare", other, direction="GT")

    def __ge__(self, other: Operand) -> Matrix:
        return self.apply("compare", other, direction="GE")

    def __add__(self, other: Operand) -> Matrix:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Matrix:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Matrix:
        return self.apply("multiply", other)

    def __truediv__(self, other: Operand) -> Matrix:
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> Matrix:
        return self.like(other) / self

    def __neg__(self) -> Matrix:
        return self.apply("negate")

    def __abs__(self) -> Matrix:
        return self.apply("abs")


Operand = Matrix | int | float


def first_failure(is_fine: Matrix) -> Instruction:
    """LAPACK's `info` for a column of tests: the first that fails, counted from 1, or else 0."""
    beyond = is_fine.dims[ROWS] + 1
    first = (is_fine.counter(ROWS) + 1).unless(is_fine, beyond).reduce("minimum", ROWS, beyond)
    return first.unless(first.equals(beyond), 0).as_scalars()
