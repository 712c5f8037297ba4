"""Questions that many rules ask of an instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from insitu.hlo import Builder, Computation, Instruction, Kind, kind_of


def splat_value(inst: Instruction) -> Any:
    """The Python number that every element equals, or None if that is not known."""
    if inst.opcode == "broadcast":
        inst = inst.operands[0]
    return inst.literal.item() if inst.opcode == "constant" and inst.shape.size == 1 else None


def without_reshapes(x: Instruction) -> Instruction:
    while x.opcode == "reshape":
        x = x.operands[0]
    return x


def without_ones(dims: tuple[int, ...]) -> list[int]:
    return [size for size in dims if size != 1]


def real_axes(dims: tuple[int, ...]) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, size in enumerate(dims) if size != 1]


def is_scalar_code(computation: Computation) -> bool:
    """Whether a computation on scalars can be applied to whole arrays, one operation at a time."""
    return all(
        not inst.shape.rank and kind_of(inst) in (Kind.ELEMENTWISE, Kind.STRUCTURE)
        for inst in computation.instructions
    )


def map_scalars(
    b: Builder, computation: Computation, arrays: Sequence[Instruction]
) -> list[Instruction]:
    """Apply a computation that `is_scalar_code` to each element of arrays of one shape."""
    dims = arrays[0].shape.dims
    values = dict(zip(computation.parameters, arrays, strict=True))
    for inst in computation.instructions:
        operands = [values[operand] for operand in inst.operands]
        if inst.opcode == "constant":
            values[inst] = b.broadcast(b.constant(inst.literal), dims)
        elif inst not in values:
            values[inst] = b.op(inst.opcode, *operands, shape=inst.shape, **inst.attrs)
    return b.elements(values[computation.root])
