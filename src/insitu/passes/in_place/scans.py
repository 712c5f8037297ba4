"""Gives a scan's outputs a place: its inputs' memory, or memory that nothing has filled."""

from __future__ import annotations

from insitu.analysis.access import window_of
from insitu.analysis.loops import state_size
from insitu.analysis.registers import is_large
from insitu.analysis.stacks import Output, stacked_outputs
from insitu.hlo import Instruction
from insitu.passes.editor import Editor, parameters_for
from insitu.passes.in_place.bodies import hopeful_summaries
from insitu.passes.in_place.chains import can_overwrite, is_needed_after, uses
from insitu.passes.patterns import without_reshapes


def leave_outputs_unfilled(b: Editor) -> None:
    for loop in b.live(["loop"]):
        for output in list(stacked_outputs(loop)):
            if loop.operands[output.index].opcode != "undefined":
                b.set_operand(loop, output.index, b.op("undefined", shape=output.update.shape))


def write_over_inputs(b: Editor) -> None:
    """A scan whose outputs are its inputs, changed a little, updates the inputs where they are."""
    for loop in b.live(["loop"]):
        for output in list(stacked_outputs(loop)):
            rows = _rows_behind(Editor(loop.attrs["body"]), output.update)
            if not rows or not _is_read_by_row(loop, rows, output):
                continue
            number, body = without_reshapes(rows).attrs["number"], loop.attrs["body"]
            inputs = loop.operands[number]
            if not can_overwrite(b, inputs) or is_needed_after(b, inputs, loop):
                continue
            inner = Editor(body)
            inner.replace(rows, body.parameters[output.index])
            inner.finish_edits()
            b.set_operand(loop, output.index, b.reshape(inputs, rows.shape.dims))
            b.set_operand(loop, number, b.op("undefined", shape=inputs.shape))


def _rows_behind(b: Editor, update: Instruction) -> Instruction | None:
    """The array from whose same place an update's new elements come, but for a few."""
    row, window = update.operands[1], window_of(update)
    reads = [
        x
        for x in b.live(["dynamic-slice"])
        if x.operands[0].shape == update.shape and window_of(x) == window
    ]
    if not reads or not is_large(row.shape):
        return None
    summaries = hopeful_summaries(b) or b.summaries
    return next(
        (x.operands[0] for x in reads if summaries.of(x).base == summaries.of(row).base), None
    )


def _is_read_by_row(loop: Instruction, rows: Instruction, output: Output) -> bool:
    """Whether it is an input of which each step reads only the row that the step writes."""
    given, condition = without_reshapes(rows), loop.attrs["condition"]
    if given.opcode != "parameter" or (number := given.attrs["number"]) < state_size(loop):
        return False
    if len(parameters_for(loop, loop.operands[number])) > 1:
        return False
    return not condition.users()[condition.parameters[number]] and all(
        view is rows
        and read.opcode == "dynamic-slice"
        and window_of(read) == window_of(output.update)
        for read, view in uses(Editor(loop.attrs["body"]), given)
    )
