"""Shape rules of tuples, calls and control flow."""

from __future__ import annotations

from insitu.hlo.indexing import branches_of
from insitu.hlo.infer.checks import (
    check_call,
    check_equal,
    one_axis,
    one_or_tuple,
    require,
    same_dims,
    shapes_of,
)
from insitu.hlo.ir import HloError, Instruction
from insitu.hlo.shape import PRED, S32, TOKEN, U32, Shape, array_shape, tuple_shape


def declared(inst: Instruction) -> Shape:
    return inst.shape


def like_operand(inst: Instruction) -> Shape:
    return inst.operands[0].shape


def dimension_size(inst: Instruction) -> Shape:
    operand = inst.operands[0].shape
    require(inst, operand.dims[one_axis(inst, operand.rank)] < 2**31, "the size is beyond s32")
    return array_shape(S32)


def map_elements(inst: Instruction) -> Shape:
    scalars = [shape.with_dims(()) for shape in shapes_of(inst.operands)]
    result = check_call(inst, inst.attrs["to_apply"], scalars)
    require(inst, result.dtype.bits and not result.rank, "its function must give a scalar")
    return result.with_dims(same_dims(inst, inst.operands))


def scan(inst: Instruction) -> Shape:
    count, given = inst.attrs["num_carries"], shapes_of(inst.operands)
    require(inst, 0 <= count < len(given), "needs an input as well as its carries")
    inputs, carries = given[: len(given) - count], given[len(given) - count :]
    axis = one_axis(inst, min(shape.rank for shape in inputs))
    length = inputs[0].dims[axis]
    require(inst, all(x.dims[axis] == length for x in inputs), "inputs must be equally long")
    rows = [shape.without_axis(axis) for shape in inputs]
    result = check_call(inst, inst.attrs["to_apply"], rows + carries)
    results = list(result.elements or [result])
    rows = results[: max(len(results) - count, 0)]
    check_equal(inst, "the next carries", results[len(rows) :], carries)
    require(inst, all(x.dtype.bits and x.rank >= axis for x in rows), "cannot stack its outputs")
    outputs = [x.with_dims((*x.dims[:axis], length, *x.dims[axis:])) for x in rows]
    return (tuple_shape if inst.shape.is_tuple else one_or_tuple)(outputs + carries)


def device_number(inst: Instruction) -> Shape:
    return array_shape(U32)


def make_tuple(inst: Instruction) -> Shape:
    return tuple_shape(shapes_of(inst.operands))


def tuple_element(inst: Instruction) -> Shape:
    operand, index = inst.operands[0].shape, int(inst.attrs["index"])
    if not 0 <= index < len(operand.elements):
        raise HloError(inst, f"{operand} has no element {index}")
    return operand.elements[index]


def token(inst: Instruction) -> Shape:
    return array_shape(TOKEN)


def call(inst: Instruction) -> Shape:
    callee = inst.attrs["calls" if inst.opcode == "fusion" else "to_apply"]
    return check_call(inst, callee, shapes_of(inst.operands))


def while_loop(inst: Instruction) -> Shape:
    """The rule for `while`, and for `loop`, whose first operands are the state."""
    given = shapes_of(inst.operands)
    test = check_call(inst, inst.attrs["condition"], given)
    check_equal(inst, "the condition's result", test, array_shape(PRED))
    result = check_call(inst, inst.attrs["body"], given)
    state = given[0] if inst.opcode == "while" else tuple_shape(given[: len(result.elements)])
    check_equal(inst, "the body's result", result, state)
    return state


def conditional(inst: Instruction) -> Shape:
    """The rule for `conditional`, and for `case`, whose branches all take every operand."""
    named = {"true_computation", "false_computation"} <= inst.attrs.keys()
    require(inst, named or inst.attrs.get("branch_computations"), "needs branches")
    branches, (selector, *given) = branches_of(inst), shapes_of(inst.operands)
    if selector != array_shape(PRED) or len(branches) != 2:
        check_equal(inst, "the branch index", selector, array_shape(S32))
    if inst.opcode == "conditional":
        check_equal(inst, "the number of branch operands", len(given), len(branches))
    for n, branch in enumerate(branches):
        result = check_call(inst, branch, given if inst.opcode == "case" else [given[n]])
        check_equal(inst, f"the result of {branch}", result, branches[0].root.shape)
    return branches[0].root.shape
