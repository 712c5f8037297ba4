"""Relates the predicates that `vmap` derives from the selector of one branch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from insitu import reference
from insitu.hlo import Builder, Instruction
from insitu.hlo.shape import Array, Dims
from insitu.passes.editor import compact
from insitu.passes.in_place.places import matching_axes
from insitu.passes.patterns import splat_value

MAX_BRANCHES = 12


def moved_axes(x: Instruction) -> Mapping[int, int] | None:
    """Where each axis goes in a broadcast, or in a reshape that only adds or drops axes of 1."""
    if x.opcode == "broadcast":
        return dict(enumerate(x.attrs["dimensions"]))
    return matching_axes(x.operands[0].shape.dims, x.shape.dims) if x.opcode == "reshape" else None


class Selector(NamedTuple):
    """An array from which predicates follow, and how it is spread to their dimensions."""

    array: Instruction
    axes: Dims  # where each of its axes goes, or -1 if it is of size 1 and dropped
    dims: Dims

    @staticmethod
    def behind(x: Instruction) -> Selector:
        dims, axes = x.shape.dims, tuple(range(x.shape.rank))
        while True:
            if (moved := moved_axes(x)) is not None:
                axes = tuple(
                    axes[moved[a]] if a in moved else -1 for a in range(x.operands[0].shape.rank)
                )
            elif not _is_function_of_one(x):
                return Selector(x, axes, dims)
            x = x.operands[0]

    def numbers(self) -> Sequence[int]:
        """What it may be: a predicate, or the clamped index of a `switch` under `vmap`."""
        x = self.array
        if x.shape.dtype.kind == "pred":
            return 1, 0
        if x.opcode == "minimum" and x.operands[0].opcode == "maximum":
            low, high = splat_value(x.operands[0].operands[1]), splat_value(x.operands[1])
            if (
                x.shape.dtype.is_integer
                and None not in (low, high)
                and 0 <= high - low < MAX_BRANCHES
            ):
                return range(low, high + 1)
        return ()

    def result(self, x: Instruction, number: int) -> Array:
        """The value of something that the selector is behind."""
        if x is self.array:
            return np.array(number, x.shape.dtype.numpy)
        given = self.result(x.operands[0], number)
        if x.opcode in ("broadcast", "reshape"):
            return given
        return evaluate_one(x, [given, *(compact(other)[0].literal for other in x.operands[1:])])


def _is_function_of_one(x: Instruction) -> bool:
    """Whether it only recodes a predicate or a branch's index."""
    if x.opcode == "compare" and splat_value(x.operands[1]) is not None:
        return bool(Selector.behind(x.operands[0]).numbers())
    return x.opcode in ("not", "convert") and x.operands[0].shape.dtype.kind == "pred"


def evaluate_one(x: Instruction, numbers: Sequence[Array]) -> Array:
    """What an elementwise instruction makes of one number for each operand."""
    b, scalars = Builder(), [number.reshape(()) for number in numbers]
    scalar = b.op(x.opcode, *map(b.constant, scalars), shape=x.shape.with_dims(()), **x.attrs)
    return np.asarray(reference.evaluate(scalar, scalars))
