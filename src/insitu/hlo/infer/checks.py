"""What the shape rules have in common."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from insitu.hlo.ir import Computation, HloError, Instruction
from insitu.hlo.shape import PRED, Dims, Shape, tuple_shape

Rule = Callable[[Instruction], Shape]


def require(inst: Instruction, holds: object, message: str) -> None:
    if not holds:
        raise HloError(inst, message)


def shapes_of(instructions: Iterable[Instruction]) -> list[Shape]:
    return [inst.shape for inst in instructions]


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else tuple_shape(shapes)


def check_axes(inst: Instruction, axes: Dims, rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise HloError(inst, f"{list(axes)} must be distinct dimensions of a rank-{rank} array")


def check_equal(inst: Instruction, what: str, found: object, expected: object) -> None:
    if found != expected:
        raise HloError(inst, f"{what} is {found}, expected {expected}")


def check_call(inst: Instruction, callee: Computation, arguments: Iterable[Shape]) -> Shape:
    check_equal(inst, f"what {callee} takes", shapes_of(callee.parameters), list(arguments))
    return callee.root.shape


def same_shapes(inst: Instruction, operands: Sequence[Instruction]) -> Shape:
    shape = operands[0].shape
    for other in operands[1:]:
        if other.shape is not shape and other.shape != shape:
            raise HloError(inst, f"operands {shape} and {other.shape} must have the same shape")
    return shape


def same_dims(inst: Instruction, operands: Sequence[Instruction]) -> Dims:
    require(inst, len({o.shape.dims for o in operands}) == 1, "operands must have equal dimensions")
    return operands[0].shape.dims


def check_bits_carry_over(inst: Instruction) -> None:
    types = {inst.shape.dtype, inst.operands[0].shape.dtype}
    require(inst, PRED not in types or len(types) == 1, "a pred has no bits to reinterpret")
    widths = {dtype.bits for dtype in types}
    require(inst, 6 not in widths or len(widths) == 1, "6 bits cannot be regrouped")


def check_combiner(inst: Instruction, callee: Computation, values: Sequence[Instruction]) -> None:
    scalars = [value.shape.with_dims(()) for value in values]
    result = check_call(inst, callee, scalars * 2)
    check_equal(inst, f"what {callee} returns", [leaf for _, leaf in result.leaves()], scalars)


def declared_array(inst: Instruction, shape: Shape, kinds: Collection[str]) -> Shape:
    require(inst, shape.dtype.kind in kinds, f"cannot give {shape}")
    return shape


_Axes = Literal["dimensions", "lhs_ragged_dims", "rhs_group_dims"]


def one_axis(inst: Instruction, rank: int, name: _Axes = "dimensions") -> int:
    axes = inst.attrs[name]
    check_equal(inst, f"the number of {name}", len(axes), 1)
    check_axes(inst, axes, rank)
    return axes[0]
