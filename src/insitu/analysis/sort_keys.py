"""Recognises a comparator that orders by keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from insitu.hlo import Computation, Instruction
from insitu.hlo.indexing import is_total_order
from insitu.hlo.ir import reachable
from insitu.hlo.shape import PRED


@dataclass(frozen=True)
class Key:
    code: Computation  # takes one element of each operand
    descending: bool
    is_total: bool  # If not, the two zeros are equal.


def keys_of(comparator: Computation) -> list[Key] | None:
    """The keys, most significant first, of `a < b`, or of `a < b or (a == b and ...)`."""
    keys, rest = [], comparator.root
    while rest.opcode == "or" and rest.operands[1].opcode == "and":
        first, (tie, rest) = rest.operands[0], rest.operands[1].operands
        is_tie = tie.opcode == "compare" and tie.attrs == first.attrs | {"direction": "EQ"}
        if not is_tie or tie.operands != first.operands:
            return None
        keys.append(_key(comparator, first))
    keys.append(_key(comparator, rest))
    return list(filter(None, keys)) if all(keys) else None


def _key(comparator: Computation, test: Instruction) -> Key | None:
    if test.opcode != "compare" or test.attrs["direction"] not in ("LT", "GT"):
        return None
    dtype = test.operands[0].shape.dtype
    if not (dtype is PRED or dtype.bits >= (16 if dtype.is_float else 8)):
        return None
    is_total = is_total_order(test)
    firsts, seconds = comparator.parameters[::2], comparator.parameters[1::2]
    for direction, (x, y) in (("GT", test.operands), ("LT", test.operands[::-1])):
        if _is_mirrored(x, y, firsts, seconds):
            needed = reachable([x, *firsts])
            steps = [inst for inst in comparator.instructions if inst in needed]
            code = Computation(comparator.name, firsts, steps, x)
            return Key(code, test.attrs["direction"] == direction, is_total)
    return None


def _is_mirrored(
    x: Instruction, y: Instruction, firsts: Sequence[Instruction], seconds: Sequence[Instruction]
) -> bool:
    """Whether `y` is the same function of the second elements as `x` is of the first."""
    seen, pending = set(zip(firsts, seconds, strict=True)), [(x, y)]
    while pending:
        x, y = pair = pending.pop()
        if pair in seen or (x is y and x.opcode == "constant"):
            continue
        seen.add(pair)
        if x.opcode in ("parameter", "constant") or (x.opcode, x.shape) != (y.opcode, y.shape):
            return False
        if x.attrs != y.attrs or len(x.operands) != len(y.operands):
            return False
        pending += zip(x.operands, y.operands, strict=True)
    return True
