"""Moves the work done on a part of an array, or on its transpose, onto the array itself."""

from __future__ import annotations

from dataclasses import dataclass, replace

from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.shape import Dims, tuple_shape
from insitu.passes.in_place.chains import (
    can_overwrite,
    is_needed_after,
    kept_arrays,
    operand_behind,
    versions,
)
from insitu.passes.in_place.editor import Editor
from insitu.passes.in_place.places import Place, Write, is_update, write_of
from insitu.passes.patterns import splat_value

MIN_RUN_BYTES = 32  # of neighbouring elements, for a transpose to be as fast in place as stored


@dataclass(frozen=True)
class Transposed:
    """A whole array with its axes in another order. It can stand in for a `Place`."""

    order: Dims
    dims: Dims
    starts: tuple[Instruction | None, ...] = ()

    @property
    def inverse(self) -> Dims:
        return tuple(map(self.order.index, range(len(self.order))))

    def take(self, b: Editor, x: Instruction) -> Instruction:
        return b.transpose(x, self.order)

    def put(self, b: Editor, _: Instruction, values: Instruction) -> Instruction:
        return b.transpose(values, self.inverse)

    def untransposed(self, b: Editor, write: Write) -> Write:
        place, axes, count = write.place, self.inverse, len(write.place.batch)
        moved = replace(
            place,
            whole=tuple(place.whole[axis] for axis in axes),
            sizes=tuple(place.sizes[axis] for axis in axes),
            starts=tuple(place.starts[axis] for axis in axes),
            batching=tuple(self.order[axis] for axis in place.batching),
        )
        values = b.transpose(write.values, [*range(count), *(count + axis for axis in axes)])
        return Write(moved, values, write.way)


def keeps_runs(transpose: Instruction) -> bool:
    """Whether a transpose moves only whole runs of neighbouring elements."""
    shape, last = transpose.shape, transpose.shape.rank - 1
    is_long = shape.dims[last] * shape.dtype.bytes >= MIN_RUN_BYTES
    return is_long and transpose.attrs["dimensions"][last] == last


def update_through_transposes(b: Editor) -> None:
    """transpose(update(transpose(x))) is an update of x. `vmap` puts these around inner scans.

    Likewise a loop writes its outputs in the order in which they are returned.
    """
    for inst in b.live(["transpose"]):
        *later, first = versions(inst.operands[0])
        steps = [step for step in reversed(later) if step.opcode != "reshape"]
        if not is_large(inst.shape) or any(
            x.shape != first.shape for x in (*steps, inst.operands[0])
        ):
            continue
        order = inst.attrs["dimensions"]
        view = Transposed(tuple(map(order.index, range(len(order)))), first.shape.dims)
        if not (array := _array_behind(b, first, view, inst, steps)):
            continue
        for step in steps:
            b.origin = step.origin
            if is_update(step):
                array = view.untransposed(b, write_of(b, step)).onto(b, array)
                b.replace(step, view.take(b, array))
            else:
                array = pass_whole_array(b, step, view, array)
        b.replace(inst, array)


def slice_before_transposing(b: Editor) -> None:
    """So that a transpose of which only slices are taken is not made whole."""
    for inst in b.live(["transpose"]):
        (x,), reads = inst.operands, list(b.users[inst])
        if is_large(x.shape) and all(read.opcode == "dynamic-slice" for read in reads):
            order = inst.attrs["dimensions"]
            axes = Transposed(order, inst.shape.dims).inverse
            for read in reads:
                starts, sizes = read.operands[1:], read.shape.dims
                part = b.dynamic_slice(x, [starts[a] for a in axes], (sizes[a] for a in axes))
                b.replace(read, b.transpose(part, order))


def _array_behind(
    b: Editor, first: Instruction, view: Transposed, last: Instruction, steps: list[Instruction]
) -> Instruction | None:
    if first.opcode == "transpose" and first.attrs["dimensions"] == view.order:
        (array,) = first.operands
        return array if can_overwrite(b, array) and not is_needed_after(b, array, last) else None
    is_blank = first.opcode == "undefined" or splat_value(first) is not None
    if not (is_blank and steps and keeps_runs(last) and all(len(b.users[x]) == 1 for x in steps)):
        return None
    if last not in kept_arrays(b):
        return None
    return b.op(first.opcode, *first.operands, shape=last.shape)


def pass_whole_array(
    b: Editor, result: Instruction, view: Place | Transposed, array: Instruction
) -> Instruction:
    """Give a loop or a case the array in place of the view of it. Returns the array after that.

    Each body then takes the view and puts it back, which is for the next round to improve.
    """
    control, index = result.operands[0], result.attrs["index"]
    operand, is_loop = operand_behind(control, index), control.opcode == "loop"
    assert operand is not None
    if is_loop:
        whole = new_index = b.add_state(control, array)
    else:
        whole, new_index = b.pass_in(control, array), len(control.shape.elements)
        control.shape = tuple_shape([*control.shape.elements, array.shape])
    numbers = [b.pass_in(control, start) if start else None for start in view.starts]
    for callee in control.called:
        inner, given = Editor(callee), callee.parameters
        inner.origin, part, root = result.origin, given[operand - (not is_loop)], callee.root
        local = replace(view, starts=tuple(None if n is None else given[n] for n in numbers))
        if inner.users[part]:
            inner.replace(part, inner.reshape(local.take(inner, given[whole]), part.shape.dims))
        if callee is not control.attrs.get("condition"):
            changed = inner.reshape(root.operands[index], local.dims)
            results = [*root.operands[:new_index], local.put(inner, given[whole], changed)]
            results[index] = part if is_loop else inner.op("undefined", shape=result.shape)
            inner.set_operands(root, results)
            root.shape = control.shape
        inner.finish_edits()
    array = b.element(control, new_index)
    b.replace(result, b.reshape(view.take(b, array), result.shape.dims))
    b.set_operand(control, operand, b.op("undefined", shape=control.operands[operand].shape))
    return array
