"""Which elements of its operands an instruction reads, relative to the one that it writes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import pairwise

from insitu.analysis.loops import integer_value
from insitu.analysis.registers import is_small, written_parts
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo.ops import READS, writes_slice
from insitu.hlo.shape import Dims

Window = tuple[tuple[Instruction | int, ...], Dims]


def keeps_position(inst: Instruction) -> bool:
    """Whether element n of the result, in row-major order, comes from element n of each operand."""
    if inst.opcode == "bitcast-convert":
        return inst.shape.size == inst.operands[0].shape.size
    return kind_of(inst) is Kind.ELEMENTWISE or inst.opcode in ("reshape", "tuple")


def is_uniform(inst: Instruction) -> bool:
    """Whether it gives one scalar in every place."""
    return inst.opcode in ("constant", "broadcast") and not (inst.operands or [inst])[0].shape.rank


def is_index_grid(inst: Instruction) -> bool:
    """Whether it lists every combination of some indices, as JAX does for a strided update."""
    if inst.opcode != "concatenate" or not inst.shape.dtype.is_integer or is_small(inst.shape):
        return False
    has_vectors = inst.shape.dims[-1] == len(inst.operands)
    return has_vectors and all(x.opcode == "broadcast" for x in inst.operands)


def window_of(inst: Instruction) -> Window | None:
    """The starts and sizes of the box that a slice reads or an update writes.

    Equal windows of one array are the same elements.
    """
    if inst.opcode == "slice" and all(r.stride == 1 for r in inst.attrs["slice"]):
        return tuple(r.start for r in inst.attrs["slice"]), inst.shape.dims
    if inst.opcode == "dynamic-slice":
        given, sizes = inst.operands[1:], inst.shape.dims
    elif writes_slice(inst):
        given, sizes = inst.operands[2:], inst.operands[1].shape.dims
    else:
        return None
    starts: list[Instruction | int] = []
    for start, size, limit in zip(given, sizes, inst.operands[0].shape.dims, strict=True):
        known = 0 if size == limit else integer_value(start)
        starts.append(start if known is None else max(0, min(known, limit - size)))
    return tuple(starts), sizes


def reads_what_is_replaced(read: Instruction, update: Instruction) -> bool:
    """Whether a slice takes just the old elements of a `dynamic-update-slice`."""
    is_of_target = read.opcode in READS and read.operands[0] is update.operands[0]
    return is_of_target and window_of(read) == window_of(update) is not None


def routine_in(inst: Instruction) -> Instruction:
    """The routine that a kCustom fusion wraps. Any other instruction is its own."""
    if inst.opcode != "fusion" or inst.attrs["kind"] != "kCustom":
        return inst
    return next(x for x in inst.called[0].instructions if kind_of(x) is Kind.WHOLE)


def outputs_of(root: Instruction) -> list[Instruction]:
    """What a kernel stores."""
    return root.operands if root.opcode == "tuple" else [root]


def visited_dims(output: Instruction) -> Dims:
    """The indices of a kernel's output, or of the part of it that is updated."""
    if kind_of(output) is Kind.UPDATE:
        return written_parts(output)[0].shape.dims
    return output.shape.leaves()[0][1].dims


def common_dims(views: Iterable[Dims]) -> Dims | None:
    """The dimensions of which each of these, all of one size, merges some neighbours."""
    strides = sorted({math.prod(dims[n:]) for dims in views for n in range(len(dims) + 1)})
    if any(outer % inner for inner, outer in pairwise(strides)):
        return None
    return tuple(outer // inner for inner, outer in pairwise(strides))[::-1]


def row_length(inst: Instruction) -> int | None:
    """For a reduction of one array over its last axes, how many elements make each result."""
    if inst.opcode != "reduce" or inst.shape.is_tuple:
        return None
    dims, axes = inst.operands[0].shape.dims, inst.attrs["dimensions"]
    length = math.prod(dims[axis] for axis in axes)
    return length if length == math.prod(dims[min(axes, default=0) :]) else None


def reads_in_step(body: Computation, number: int) -> bool:
    """Whether a kernel reads an operand only at the index that it is visiting."""
    derived = {body.parameters[number]}
    for step in body.instructions:
        places = [n for n, operand in enumerate(step.operands) if operand in derived]
        if places and keeps_position(step):
            derived.add(step)
        elif places and not (writes_slice(step) and places == [1]):
            if not (row_length(step) and places == [0]):
                return False
    return True


def is_frame(inst: Instruction) -> bool:
    """Whether it is a `pad` that only puts a border around whole rows."""
    if inst.opcode != "pad" or not inst.shape.rank or any(inst.attrs["padding"][-1]):
        return False
    return all(p.low >= 0 and p.high >= 0 and not p.interior for p in inst.attrs["padding"])


def can_share_buffer(inst: Instruction, number: int, result: int | None = None) -> bool:
    """Whether a kernel may write a new array over an operand: the given result, or else some one.

    That is so if each element is read only to compute the element that replaces it.
    """
    if inst.opcode != "fusion":
        return False
    body, operand = inst.called[0], inst.operands[number].shape
    outputs = [(x, leaf) for x in outputs_of(body.root) for _, leaf in x.shape.leaves()]
    chosen = outputs if result is None else [outputs[result]]
    sizes = {(leaf.size, leaf.bytes) for x, leaf in chosen if kind_of(x) is not Kind.UPDATE}
    return (
        (operand.size, operand.bytes) in sizes
        and not is_small(operand)
        and reads_in_step(body, number)
    )


def elements_read_elsewhere(update: Instruction) -> int:
    """How much of its own target an update's new elements read, beyond those they replace.

    A kernel that wrote in place would need all of that set aside first.
    """
    target, window = update.operands[0], window_of(update)
    total, seen, pending = 0, {target}, written_parts(update)[:1]
    while pending and len(seen) < _SEARCHED:
        inst = pending.pop()
        if inst in seen or is_small(inst.shape) or kind_of(inst) not in _FUSED:
            continue
        seen.add(inst)
        pending += inst.operands
        if target in inst.operands and (not window or window_of(inst) != window):
            total += inst.shape.size
    return total


_SEARCHED = 400
_FUSED = (Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.LOOKUP)
