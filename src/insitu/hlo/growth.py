"""How large a module becomes once its calls are inlined and its tuples are taken apart.

Each line of text can double that, so the parser measures it before anything walks a shape.
"""

from __future__ import annotations

from insitu.hlo.ir import Computation, HloError, Instruction
from insitu.hlo.scanner import MAX_TUPLE_DEPTH

MAX_VALUES_PER_CHARACTER = 32  # About a thousand for each line.


class Growth:
    def __init__(self, text: str) -> None:
        self.limit = MAX_VALUES_PER_CHARACTER * len(text)
        self.sizes: dict[Computation, int] = {}

    def check_shape(self, inst: Instruction) -> None:
        """Of one that the text leaves to be inferred."""
        if inst.shape.depth > MAX_TUPLE_DEPTH:
            raise HloError(inst, f"tuples are nested more than {MAX_TUPLE_DEPTH} deep")
        self._check(inst, inst.shape.parts)

    def check_computation(self, computation: Computation) -> None:
        """After those that it calls."""
        size = 0
        for inst in computation.instructions:
            called = inst.called
            size += inst.shape.parts + sum([self.sizes[callee] for callee in called])
            if inst.opcode != "get-tuple-element":  # Every branch takes every operand.
                tuples = [x.shape.parts for x in inst.operands if x.shape.elements]
                size += sum(tuples) * max(len(called), 1)
            self._check(inst, size)
        self.sizes[computation] = size

    def _check(self, inst: Instruction, size: int) -> None:
        if size > self.limit:
            message = (
                "with its calls inlined and its tuples taken apart, the module has more than"
                f" {self.limit:,} values"
            )
            raise HloError(
                inst, f"{message}: {MAX_VALUES_PER_CHARACTER} for each character of its text"
            )
