"""The gradient of a loop keeps what each step overwrote, and not each version of the array.

The backward loop starts from the last version, and undoes one step at a time.
"""

from __future__ import annotations

from insitu.analysis.loops import progressions, state_size, trip_count
from insitu.analysis.stacks import Output, stacked_outputs
from insitu.analysis.updates import elements_written, first_version, is_few, versions
from insitu.hlo import Instruction
from insitu.passes.control import add_state, log, parameters_for, pass_in, withhold
from insitu.passes.editor import Editor
from insitu.passes.in_place.places import written
from insitu.passes.in_place.undoing import undoing
from insitu.passes.patterns import without_reshapes
from insitu.passes.residuals import reads_rows, stacks_rows


def undo_instead_of_stacking(b: Editor) -> None:
    for writer in b.live(["loop"]):
        for output in [x for x in stacked_outputs(writer) if stacks_rows(x) and x.rises]:
            stacks = [x for x in b.users[writer] if x.attrs["index"] == output.index]
            readers = {user for stack in stacks for user in b.users[stack]}
            if len(stacks) == len(readers) == 1 and reads_rows(reader := readers.pop(), stacks[0]):
                if reads := _backward_reads(reader, stacks[0]):
                    _undo_in(b, reader, reads, stacks[0], output)


def _backward_reads(reader: Instruction, stack: Instruction) -> list[Instruction]:
    """None are given unless each takes the rows one by one, from the last."""
    trips, body = stack.shape.dims[0], reader.attrs["body"]
    given = [body.parameters[n] for n in parameters_for(reader, stack)]
    reads = [x for x in body.instructions if x.operands and x.operands[0] in given]
    rows = map(progressions(reader, trips).get, (read.operands[1] for read in reads))
    is_backward = all(row and (row.first, row.step) == (trips - 1, -1) for row in rows)
    return reads if is_backward and trip_count(reader) == trips else []


def _undo_in(
    b: Editor, reader: Instruction, reads: list[Instruction], stack: Instruction, output: Output
) -> None:
    writer, row = stack.operands[0], without_reshapes(output.update.operands[1])
    body, backward, first = writer.attrs["body"], reader.attrs["body"], first_version(row)
    if first not in body.parameters[: state_size(writer)]:
        return
    chain = list(versions(body.root.operands[number := first.attrs["number"]]))
    if row not in chain or not is_few(elements_written(*chain), row.shape):
        return
    with b.inside(body) as inner:
        undoings = [undoing(inner, step) for step in chain]
    parts = (x for writes in undoings for write in writes for x in write.parts)
    logs = log(b, writer, stack.shape.dims[0], parts)
    state = add_state(b, reader, b.element(writer, number))
    given = {x: backward.parameters[pass_in(b, reader, each)] for x, each in logs.items()}
    with b.inside(backward) as inner:
        array, at = backward.parameters[state], reads[0].operands[1]
        local = {x: inner.row(each, at) for x, each in given.items()}
        for step, writes in zip(chain, undoings, strict=True):
            for read in reads if step is row else ():
                inner.replace(read, inner.reshape(array, read.shape.dims))
            array = written(inner, array, (write.mapped(local.__getitem__) for write in writes))
        inner.set_operand(backward.root, state, array)
    withhold(b, reader, stack)
