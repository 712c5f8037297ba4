"""Does not fill or copy an array whose elements are all, or nearly all, about to be replaced."""

from __future__ import annotations

from insitu.analysis.access import elements_read_elsewhere, window_of
from insitu.analysis.registers import is_large
from insitu.analysis.stacks import stacked_outputs
from insitu.hlo import Instruction, Module
from insitu.hlo.attributes import Padding
from insitu.hlo.shape import PRED
from insitu.passes.editor import Editor
from insitu.passes.patterns import splat_value
from insitu.passes.stages import run_stages


def skip_needless_fills(module: Module) -> None:
    run_stages(module, [_leave_outputs_unfilled, _make_interiors_anew])


def _leave_outputs_unfilled(b: Editor) -> None:
    for loop in b.live(["loop"]):
        for output in list(stacked_outputs(loop)):
            if loop.operands[output.index].opcode != "undefined":
                b.set_operand(loop, output.index, b.undefined(output.update.shape))


def _make_interiors_anew(b: Editor) -> None:
    """x.at[1:-1].set(f(x[2:], x[:-2])) is one pass that makes a new array.

    A loop then rotates pointers, where an update would set the old elements aside at every step.
    """
    for update in b.live(["dynamic-update-slice"]):
        (target, interior, *_), window = update.operands, window_of(update)
        if (
            not window
            or not is_large(interior.shape)
            or 2 * interior.shape.size <= update.shape.size
        ):
            continue
        starts = [start for start in window[0] if isinstance(start, int)]
        is_free = b.can_overwrite(target) and not elements_read_elsewhere(update)
        if len(starts) == update.shape.rank and not is_free and target.opcode != "undefined":
            b.replace(update, _surrounded(b, interior, starts, target))


def _surrounded(b: Editor, x: Instruction, starts: list[int], rest: Instruction) -> Instruction:
    spans = zip(starts, x.shape.dims, rest.shape.dims, strict=True)
    padding = tuple(Padding(low, whole - size - low) for low, size, whole in spans)

    def padded(inner: Instruction, filler: Instruction) -> Instruction:
        return b.op("pad", inner, filler, padding=padding)

    if splat_value(rest) is not None:
        return padded(x, rest.operands[0])
    scalar, inside = x.shape.with_dims(()), b.full(x.shape.with_dtype(PRED), True)
    mask = padded(inside, b.full(scalar.with_dtype(PRED), False))
    return b.select(mask, padded(x, b.full(scalar, 0)), rest)
