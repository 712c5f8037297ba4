"""Shape rules of operations among devices, and of the stages of asynchronous ones."""

from __future__ import annotations

from insitu.hlo.collectives import REDUCING, is_flat
from insitu.hlo.infer.checks import check_equal, require, shapes_of
from insitu.hlo.ir import Instruction
from insitu.hlo.shape import TOKEN, Shape, array_shape, tuple_shape


def collective(inst: Instruction) -> Shape:
    """The size of a group is checked later, since it may depend on the module."""
    shapes, declared = shapes_of(inst.operands), inst.shape.elements or [inst.shape]
    require(inst, len(declared) == len(shapes), "needs one result for each operand")
    if inst.opcode in REDUCING:
        for shape in shapes:
            function, scalar = inst.attrs["to_apply"], shape.with_dims(())
            signature = [x.shape for x in (*function.parameters, function.root)]
            require(inst, signature == [scalar] * 3, f"{function} must combine two {scalar}")
    if inst.opcode in ("all-gather", "reduce-scatter") or inst.attrs.get("dimensions"):
        axes = inst.attrs["dimensions"]
        ranks = [shape.rank for shape in (*shapes, *declared)]
        require(inst, len(axes) == 1 and 0 <= axes[0] < min(ranks), "needs one valid dimension")
        if inst.opcode != "all-to-all":
            pairs = zip(shapes, declared, strict=True)
            shapes = [x.resized(axes[0], result.dims[axes[0]]) for x, result in pairs]
    elif inst.opcode == "all-to-all":
        require(inst, len(set(shapes)) == 1, "its operands must have one shape")
    return tuple_shape(shapes) if inst.shape.is_tuple else shapes[0]


def ragged(inst: Instruction) -> Shape:
    given, result, *lists = shapes_of(inst.operands)
    require(inst, given.rank and result.rank, "its input and its output need rows")
    check_equal(inst, "a row of the output", result.without_axis(0), given.without_axis(0))
    are_lists = all(x.rank == 1 and x.dtype.is_integer and x.dims == lists[0].dims for x in lists)
    require(inst, are_lists, "its offsets and sizes must be equally long lists of integers")
    return result


def done(inst: Instruction) -> Shape:
    start = inst.operands[0].shape
    is_direct = inst.opcode == "all-reduce-done" and is_flat(start)
    require(inst, is_direct or len(start.elements) > 1, "takes the result of a start")
    return start if is_direct else start.elements[1]


def transfer(inst: Instruction) -> Shape:
    """`send` and `recv` give the data, a number that means nothing, and a token."""
    elements, is_to_host = inst.shape.elements, inst.attrs.get("is_host_transfer") == "true"
    require(inst, not is_to_host, "use infeed or outfeed for the host")
    require(inst, len(elements) == 3, "must give its data, a u32 and a token")
    require(inst, all(x.dtype.bits for _, x in elements[0].leaves()), "can only transfer arrays")
    require(inst, inst.operands[-1].shape.dtype is TOKEN, "its last operand must be a token")
    payload = inst.operands[0].shape if inst.opcode == "send" else elements[0]
    return tuple_shape([payload, elements[1], array_shape(TOKEN)])


def transfer_done(inst: Instruction) -> Shape:
    start, token = inst.operands[0], array_shape(TOKEN)
    wanted = inst.opcode.removesuffix("-done")
    require(inst, start.opcode == wanted, f"its operand must be a {wanted} in the same computation")
    return token if wanted == "send" else tuple_shape([start.shape.elements[0], token])


def posted(inst: Instruction) -> Shape:
    """A request is a handle from the library, so only a pass may write these."""
    require(inst, isinstance(inst.attrs.get("tag"), int), "is for insitu's own use")
    return inst.shape
