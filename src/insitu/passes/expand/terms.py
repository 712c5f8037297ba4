"""Instructions with operators, so that an expansion reads as its formula."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.hlo import Builder, DType, Instruction
from insitu.hlo.attributes import Direction
from insitu.hlo.shape import Dims, array_shape


@dataclass(frozen=True, eq=False)
class Term:
    """An array being built. A Python number beside it stands for an array of its shape."""

    b: Builder
    inst: Instruction

    @property
    def dtype(self) -> DType:
        return self.inst.shape.dtype

    def like(self, other: Operand) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.b, self.b.full(self.inst.shape, other))

    def apply(self, opcode: str, *others: Operand) -> Term:
        return Term(self.b, self.b.op(opcode, self.inst, *(self.like(x).inst for x in others)))

    def compare(self, direction: Direction, other: Operand) -> Term:
        return Term(self.b, self.b.compare(direction, self.inst, self.like(other).inst))

    def select(self, if_true: Operand, if_false: Operand) -> Term:
        typed = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(typed, Term)
        return self.apply("select", typed.like(if_true), typed.like(if_false))

    def spread(self, dims: Dims) -> Term:
        """Broadcast a scalar. An array stays as it is."""
        return self if self.inst.shape.rank else Term(self.b, self.b.broadcast(self.inst, dims))

    def convert(self, dtype: DType) -> Term:
        return Term(self.b, self.b.convert(self.inst, dtype))

    def bitcast(self, dtype: DType) -> Term:
        return Term(self.b, self.b.op("bitcast-convert", self.inst, shape=array_shape(dtype)))

    def equals(self, other: Operand) -> Term:
        return self.compare("EQ", other)

    def differs(self, other: Operand) -> Term:
        return self.compare("NE", other)

    def __lt__(self, other: Operand) -> Term:
        return self.compare("LT", other)

    def __gt__(self, other: Operand) -> Term:
        return self.compare("GT", other)

    def __ge__(self, other: Operand) -> Term:
        return self.compare("GE", other)

    def __add__(self, other: Operand) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Term:
        return self.apply("multiply", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("divide", other)

    def __and__(self, other: Operand) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Term:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Term:
        return self.apply("xor", other)

    def __lshift__(self, other: Operand) -> Term:
        return self.apply("shift-left", other)

    def __rshift__(self, other: Operand) -> Term:
        return self.apply("shift-right-logical", other)

    def __neg__(self) -> Term:
        return self.apply("negate")

    def __invert__(self) -> Term:
        return self.apply("not")

    def __abs__(self) -> Term:
        return self.apply("abs")


Operand = Term | int | float
