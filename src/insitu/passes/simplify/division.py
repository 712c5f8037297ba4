"""Python's // and %, which JAX spells as a division towards zero and a correction."""

from __future__ import annotations

from insitu.analysis.ranges import is_negative_test, wrapped_index
from insitu.hlo import Instruction
from insitu.passes.patterns import splat_value
from insitu.passes.rewrite import Rewriter, Rules


def _differs_from(test: Instruction, number: int) -> Instruction | None:
    """The integer x in `x != number`."""
    if test.opcode != "compare" or test.attrs["direction"] != "NE":
        return None
    x, y = test.operands
    return x if x.shape.dtype.is_integer and splat_value(y) == number else None


def _by_bits(b: Rewriter, division: Instruction) -> Instruction | None:
    """A quotient or remainder by a power of two, rounded down."""
    x, divisor = division.operands[0], splat_value(division.operands[1])
    if not x.shape.dtype.is_integer or not divisor or divisor < 0 or divisor.bit_count() > 1:
        return None
    if division.opcode == "remainder":
        return b.op("and", x, b.full(x.shape, divisor - 1))
    shift = "arithmetic" if x.shape.dtype.kind == "signed" else "logical"
    return b.op(f"shift-right-{shift}", x, b.full(x.shape, divisor.bit_length() - 1))


def needs_correction(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Each asks if the signs differ and a remainder is left. Then the remainder is negative."""
    for signs, other in (inst.operands, inst.operands[::-1]):
        if not (rest := _differs_from(other, 0)):
            continue
        if is_negative_test(signs) and signs.operands[0] is rest:
            return signs
        sign = _differs_from(signs, 1) if rest.opcode == "remainder" else None
        if sign and sign.opcode == "sign" and sign.operands[0] is rest.operands[0]:
            return b.compare("LT", rest, other.operands[1])
    return None


def floored_by_bits(b: Rewriter, inst: Instruction) -> Instruction | None:
    test, corrected, plain = inst.operands
    if wrapped_index(inst) and plain.opcode == "remainder":
        return _by_bits(b, plain) if corrected.operands[1] is plain.operands[1] else None
    if plain.opcode != "divide" or corrected.opcode != "add" or not is_negative_test(test):
        return None
    rest, (quotient, step) = test.operands[0], corrected.operands
    is_floored = rest.opcode == "remainder" and rest.operands == plain.operands
    is_floored &= quotient is plain and splat_value(step) == -1
    return _by_bits(b, plain) if is_floored else None


def natural_by_bits(b: Rewriter, inst: Instruction) -> Instruction | None:
    is_natural = inst.shape.dtype.is_integer and b.ranges.of(inst.operands[0])[0] >= 0
    return _by_bits(b, inst) if is_natural else None


RULES: Rules = {
    "and": [needs_correction],
    "select": [floored_by_bits],
    "divide": [natural_by_bits],
    "remainder": [natural_by_bits],
}
