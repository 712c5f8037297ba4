"""Follows an axis through an instruction that treats each index along it separately."""

from __future__ import annotations

from collections.abc import Callable

from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.indexing import dot_sides, windows_of
from insitu.hlo.shape import row_major_strides


def axis_in_result(inst: Instruction, number: int, axis: int) -> int | None:
    """The axis of the result whose nth slice takes only the nth along this axis of an operand."""
    if kind_of(inst) is Kind.ELEMENTWISE or inst.opcode == "opt-barrier":
        return axis if axis < inst.shape.rank else None
    rule = _RULES.get(inst.opcode)
    return rule(inst, number, axis) if rule else None


def _reshape(inst: Instruction, _: int, axis: int) -> int | None:
    old, new = (
        list(zip(x.shape.dims, row_major_strides(x.shape.dims), strict=True))
        for x in (inst.operands[0], inst)
    )
    return new.index(old[axis]) if old[axis] in new else None


def _if_taken_whole(inst: Instruction, _: int, axis: int) -> int | None:
    arrays = (x for x in (inst, *inst.operands) if x.shape.rank)
    return axis if len({x.shape.dims[axis] for x in arrays}) == 1 else None


def _unless_named(inst: Instruction, _: int, axis: int) -> int | None:
    return None if axis in inst.attrs["dimensions"] else axis


def _reduce(inst: Instruction, _: int, axis: int) -> int | None:
    folded = inst.attrs["dimensions"]
    return None if axis in folded else axis - sum(other < axis for other in folded)


def _dot(inst: Instruction, number: int, axis: int) -> int | None:
    sides = dot_sides(inst)
    side = sides[number]
    if axis in side.free:
        return len(side.batch) + number * len(sides[0].free) + side.free.index(axis)
    return side.batch.index(axis) if axis in side.batch else None


def _gather(inst: Instruction, number: int, axis: int) -> int | None:
    w = windows_of(inst)
    if number == 0 and axis in w.operand_batching:
        number, axis = 1, w.indices_batching[w.operand_batching.index(axis)]
    if number == 1:
        return dict(zip(w.indices_axes, w.batch_axes, strict=True)).get(axis)
    is_whole = inst.attrs["slice_sizes"][axis] == inst.operands[0].shape.dims[axis]
    return dict(zip(w.spanned_axes, w.window_axes, strict=True)).get(axis) if is_whole else None


def _scatter(inst: Instruction, number: int, axis: int) -> int | None:
    w, indices = windows_of(inst), len(inst.operands) // 2
    if number < indices:
        return axis
    if number > indices and axis in w.window_axes:
        spanned = w.spanned_axes[w.window_axes.index(axis)]
        is_whole = inst.operands[number].shape.dims[axis] == inst.operands[0].shape.dims[spanned]
        return spanned if is_whole and spanned not in w.start_axes else None
    if number > indices:
        axis = w.indices_axes[w.batch_axes.index(axis)]
    return dict(zip(w.indices_batching, w.operand_batching, strict=True)).get(axis)


_RULES: dict[str, Callable[[Instruction, int, int], int | None]] = {
    "broadcast": lambda inst, _, axis: inst.attrs["dimensions"][axis],
    "transpose": lambda inst, _, axis: inst.attrs["dimensions"].index(axis),
    "pad": lambda inst, _, axis: None if any(inst.attrs["padding"][axis]) else axis,
    "topk": lambda inst, _, axis: axis if axis + 1 < inst.operands[0].shape.rank else None,
    **dict.fromkeys(["slice", "dynamic-slice", "dynamic-update-slice"], _if_taken_whole),
    **dict.fromkeys(["concatenate", "reverse", "sort", "cumulate"], _unless_named),
    "reshape": _reshape,
    "reduce": _reduce,
    "dot": _dot,
    "gather": _gather,
    "scatter": _scatter,
}
