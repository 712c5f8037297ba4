"""The elemental emitter: the value of any instruction at an index, computed from its operands."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Protocol

from insitu.analysis.access import keeps_position
from insitu.codegen.combiner import Combiner
from insitu.codegen.elementwise import emit_elementwise
from insitu.codegen.folds import FOLDS, Term, fold
from insitu.codegen.function import Function, Values
from insitu.codegen.index import Affine, Index
from insitu.codegen.movement import counted, moved, recast
from insitu.codegen.values import Value
from insitu.hlo import HloError, Instruction, Kind, kind_of
from insitu.hlo.shape import Dims

_BY_KIND = {
    Kind.MOVEMENT: moved,
    Kind.LOOKUP: moved,
    Kind.GENERATOR: counted,
    Kind.ELEMENTWISE: recast,
}


class Source(Protocol):
    """An array that exists already."""

    def load(self, at: Affine) -> Value: ...


class Elements:
    def __init__(self, f: Function, sources: Mapping[Instruction, Source]) -> None:
        self.f: Function = f
        self.sources = sources
        self.known: dict[tuple[Instruction, Hashable], list[Value]] = {}

    def at(self, inst: Instruction, index: Index) -> Value:
        """The result has the index's lanes, or one lane if they are all equal."""
        return self.parts_at(inst, index)[0]

    def scalar(self, inst: Instruction) -> Value:
        return self.at(inst, Index(inst.shape.dims, Affine()))

    def parts_at(self, inst: Instruction, index: Index) -> list[Value]:
        """A value for each array of the result."""
        key = inst, index.key
        known = self.known.get(key)
        if known is None or not all(map(self.f.is_visible, known)):
            known = self.known[key] = self._compute(inst, index)
        return known

    def provide(self, inst: Instruction, index: Index, *parts: Value) -> None:
        """Say what the instruction's value is at an index, when loops elsewhere computed it."""
        self.known[inst, index.key] = list(parts)

    def fold(
        self,
        combiner: Combiner,
        extents: Dims,
        term: Term,
        lanes: int,
        wide: bool,
        initial: Values | None = None,
    ) -> Values:
        """Every fold comes through here, so that a GPU can share its terms among threads."""
        return fold(self.f, combiner, extents, term, lanes, wide, initial)

    def _compute(self, inst: Instruction, index: Index) -> list[Value]:
        opcode = inst.opcode
        if inst in self.sources:
            return [self.sources[inst].load(index.linear)]
        if opcode == "constant":
            return [self.f.constant(inst.shape.dtype, inst.literal)]
        if opcode == "tuple":
            return [self.at(x, index.reshaped(x.shape.dims)) for x in inst.operands]
        if opcode == "reshape":
            return [self.at(inst.operands[0], index.reshaped(inst.operands[0].shape.dims))]
        if keeps_position(inst):
            return [emit_elementwise(inst, [self.at(operand, index) for operand in inst.operands])]
        if rule := _BY_KIND.get(kind_of(inst)):
            return [rule(self, inst, index)]
        if opcode not in FOLDS:
            raise HloError(inst, "insitu cannot compile this operation")
        return FOLDS[opcode](self, inst, index)
