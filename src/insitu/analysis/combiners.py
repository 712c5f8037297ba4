"""What is known about the function with which a reduction combines two values."""

from __future__ import annotations

import math
from typing import Any

from insitu.hlo import Computation, DType, Instruction
from insitu.hlo.shape import F32

_ROUNDING = ("add", "subtract", "multiply", "divide", "multiply-add")


def plain_opcode(combiner: Computation) -> str | None:
    """The one operation that it applies to its two parameters, if it does no more."""
    root = combiner.root
    is_plain = len(root.operands) == 2 and set(root.operands) == set(combiner.parameters)
    return root.opcode if is_plain else None


def overwrites(combine: Computation) -> bool:
    """Whether the new element replaces the old."""
    return combine.root is combine.parameters[1]


def identity_of(combiner: Computation) -> Any:
    """The number that leaves any other as it is, or None if that is not known."""
    return neutral_number(plain_opcode(combiner), combiner.root.shape.dtype)


def is_f32_sum(combiner: Computation) -> bool:
    return plain_opcode(combiner) == "add" and combiner.root.shape.dtype is F32


def rounds(combiner: Computation) -> bool:
    """Whether the order in which it meets its terms can change the last bits."""
    arithmetic = (x for x in combiner.instructions if x.opcode in _ROUNDING)
    return any(x.shape.dtype.is_float for x in arithmetic)


def is_rounded(fold: Instruction) -> bool:
    """The same, for a reduction or a product."""
    return rounds(fold.called[0]) if fold.called else fold.shape.dtype.is_float


def right_neutral_number(opcode: str, dtype: DType) -> Any:
    """The second operand that leaves the first as it is, or None."""
    if opcode == "subtract" or opcode.startswith("shift-"):
        return 0
    return 1 if opcode in ("divide", "power") else neutral_number(opcode, dtype)


def neutral_number(opcode: str | None, dtype: DType) -> Any:
    """The same, for an opcode."""
    if opcode in ("maximum", "minimum") and dtype.kind != "complex":
        return ((-math.inf, math.inf) if dtype.is_float else dtype.limits)[opcode == "minimum"]
    if opcode == "and":
        return -1 if dtype.kind == "signed" else dtype.limits[1]
    return {"add": 0, "multiply": 1, "or": 0, "xor": 0}.get(opcode or "")
