"""The gradient of a loop keeps what each step overwrote, and not each version of the array.

The backward loop starts from the last version, and undoes one step at a time.
"""

from __future__ import annotations

from insitu.analysis.loops import progressions, state_size, trip_count
from insitu.analysis.stacks import Output, stacked_outputs
from insitu.hlo import Instruction
from insitu.passes.editor import Editor, parameters_for
from insitu.passes.in_place.chains import elements_written, versions
from insitu.passes.in_place.places import is_few
from insitu.passes.in_place.replays import code_between, undone
from insitu.passes.patterns import without_reshapes
from insitu.passes.residuals import reads_rows, stacks_rows


def undo_instead_of_stacking(b: Editor) -> None:
    for writer in b.live(["loop"]):
        for output in filter(stacks_rows, list(stacked_outputs(writer))):
            stacks = [x for x in b.users[writer] if x.attrs["index"] == output.index]
            readers = {user for stack in stacks for user in b.users[stack]}
            if len(stacks) == len(readers) == 1 and reads_rows(reader := readers.pop(), stacks[0]):
                if _reads_backwards(reader, stacks[0], output):
                    _undo_in(b, reader, stacks[0], output)


def _reads_of(reader: Instruction, stack: Instruction) -> list[Instruction]:
    body = reader.attrs["body"]
    given = [body.parameters[n] for n in parameters_for(reader, stack)]
    return [x for x in body.instructions if x.operands and x.operands[0] in given]


def _reads_backwards(reader: Instruction, stack: Instruction, output: Output) -> bool:
    trips, reads = stack.shape.dims[0], _reads_of(reader, stack)
    if trip_count(reader) != trips or not reads or not output.rises:
        return False
    rows = map(progressions(reader, trips).get, (read.operands[1] for read in reads))
    return all(row and (row.first, row.step) == (trips - 1, -1) for row in rows)


def _undo_in(b: Editor, reader: Instruction, stack: Instruction, output: Output) -> None:
    writer, row = stack.operands[0], without_reshapes(output.update.operands[1])
    body, (*_, first) = writer.attrs["body"], versions(row)
    if first not in body.parameters[: state_size(writer)]:
        return
    chain = list(versions(body.root.operands[number := first.attrs["number"]]))
    counts = list(map(elements_written, chain[:-1]))
    if (
        chain[-1] is not first
        or row not in chain
        or None in counts
        or not is_few(sum(filter(None, counts)), row.shape)
    ):
        return
    scout = Editor(body, origin=writer.origin)
    latest = scout.op("undefined", shape=first.shape)
    older = [latest, *undone(scout, chain[:-1], latest, {})]
    work, inputs = code_between(latest, older[-1])
    logs = {
        x: b.pass_in(reader, log) for x, log in b.log(writer, stack.shape.dims[0], inputs).items()
    }
    state, reads = b.add_state(reader, b.element(writer, number)), _reads_of(reader, stack)
    inner = Editor(backward := reader.attrs["body"], origin=reader.origin)
    local = {
        x: inner.row(backward.parameters[n + 1], reads[0].operands[1]) for x, n in logs.items()
    }
    local[latest] = backward.parameters[state]
    inner.clone_all(work, local)
    inner.set_operand(backward.root, state, inner.reshape(local[older[-1]], first.shape.dims))
    for read in reads:
        inner.replace(read, inner.reshape(local[older[chain.index(row)]], read.shape.dims))
    inner.finish_edits()
    for n in parameters_for(reader, stack):
        b.set_operand(reader, n, b.op("undefined", shape=stack.shape))
