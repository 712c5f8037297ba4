"""Moves transposes away from the library calls that make their operands.

A convolution's result is transposed out of cuDNN's layout, and the next one's operand back into it.
Once the work between them is done in that layout, the two cancel.
"""

from __future__ import annotations

from insitu.cuda.libraries.calls import LibraryCall, library_call
from insitu.cuda.libraries.cudnn import Convolution
from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.hlo.shape import Dims
from insitu.passes.patterns import without_reshapes
from insitu.passes.rewrite import Rewriter, Rules

MAX_SEARCHED = 32


def _call_behind(x: Instruction) -> LibraryCall | None:
    """The nearest that `x` is made from, element by element or window by window."""
    found = [x]
    for each in found:
        if call := library_call(without_reshapes(each)):
            return call
        if len(found) < MAX_SEARCHED and _keeps_layout(each):
            found += each.operands
    return None


def _keeps_layout(inst: Instruction) -> bool:
    return kind_of(inst) is Kind.ELEMENTWISE or inst.opcode == "reduce-window"


def _order_out_of_cudnn(x: Instruction) -> Dims | None:
    if x.opcode == "transpose" and isinstance(_call_behind(x.operands[0]), Convolution):
        return tuple(x.attrs["dimensions"])
    return None


def _undoing(order: Dims) -> Dims:
    return tuple(map(order.index, range(len(order))))


def elementwise(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Only if that leaves no other operand to transpose."""
    arrays = [x for x in inst.operands if x.opcode != "broadcast"]
    orders = set(map(_order_out_of_cudnn, arrays))
    if len(orders) != 1 or not (order := orders.pop()):
        return None
    if any(x.shape.dims != inst.shape.dims for x in inst.operands):
        return None
    operands = [b.transpose(x, _undoing(order)) for x in inst.operands]
    shape = inst.shape.with_dims(operands[0].shape.dims)
    return b.transpose(b.op(inst.opcode, *operands, shape=shape, **inst.attrs), order)


def pool(b: Rewriter, inst: Instruction) -> Instruction | None:
    x, *rest = inst.operands
    if inst.shape.is_tuple or not (order := _order_out_of_cudnn(x)):
        return None
    back = _undoing(order)
    if (spanned := [n for n in back if inst.attrs["window"][n].size > 1]) != sorted(spanned):
        return None  # A window's elements would be combined in another order.
    window = tuple(inst.attrs["window"][axis] for axis in back)
    return b.transpose(b.amended(inst, [x.operands[0], *rest], window=window), order)


def part(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Such as the keys among a product's queries, keys and values. The whole is never moved."""
    (x,) = inst.operands
    if x.opcode != "transpose" or not _call_behind(x.operands[0]):
        return None
    order = tuple(x.attrs["dimensions"])
    ranges = tuple(inst.attrs["slice"][axis] for axis in _undoing(order))
    return b.transpose(b.op("slice", x.operands[0], slice=ranges), order)


RULES: Rules = {
    **{opcode: [elementwise] for opcode, op in OPS.items() if op.kind is Kind.ELEMENTWISE},
    "reduce-window": [pool],
    "slice": [part],
}
