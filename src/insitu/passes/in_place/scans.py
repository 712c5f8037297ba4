"""The stacked outputs of scans: arrays of which a loop writes each row once, and reads none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from insitu.analysis.access import window_of
from insitu.analysis.loops import progressions, state_size, trip_count
from insitu.hlo import Instruction
from insitu.passes.in_place.chains import can_overwrite, is_needed_after, uses
from insitu.passes.in_place.editor import Editor, parameters_for
from insitu.passes.in_place.places import is_large
from insitu.passes.in_place.put_back import round_of
from insitu.passes.patterns import without_reshapes


@dataclass(frozen=True)
class Output:
    """An element of a loop's state, and the update that writes its rows along an axis."""

    index: int
    update: Instruction
    axis: int
    rises: bool  # The first step writes the first row.


def outputs_of(loop: Instruction) -> Iterator[Output]:
    body, condition = loop.attrs["body"], loop.attrs["condition"]
    results = enumerate(body.root.operands)
    updates = {n: x for n, x in results if x.opcode == "dynamic-update-slice" and is_large(x.shape)}
    trips = trip_count(loop) if updates else None
    if not trips:
        return
    users, starts = body.users() | condition.users(), progressions(loop, trips)
    for index, update in updates.items():
        is_private = users[body.parameters[index]] == [update] and users[update] == [body.root]
        dims, sizes = update.shape.dims, update.operands[1].shape.dims
        partial = [axis for axis in range(len(dims)) if sizes[axis] != dims[axis]]
        if not is_private or users[condition.parameters[index]] or len(partial) != 1:
            continue
        size, start = sizes[partial[0]], starts.get(update.operands[2 + partial[0]])
        tilings = (0, size), (size * (trips - 1), -size)
        if start and size * trips == dims[partial[0]] and (start.first, start.step) in tilings:
            yield Output(index, update, partial[0], start.step > 0)


def leave_outputs_unfilled(b: Editor) -> None:
    for loop in b.live(["loop"]):
        for output in list(outputs_of(loop)):
            if loop.operands[output.index].opcode != "undefined":
                b.set_operand(loop, output.index, b.op("undefined", shape=output.update.shape))


def write_over_inputs(b: Editor) -> None:
    """A scan whose outputs are its inputs, changed a little, updates the inputs where they are."""
    for loop in b.live(["loop"]):
        for output in list(outputs_of(loop)):
            found = round_of(output.update)
            if not found or not _is_read_by_row(loop, rows := found.taken.operands[0], output):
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
