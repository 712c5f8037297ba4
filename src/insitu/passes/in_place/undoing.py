"""What needs an old version of an array after a write gets the new one, with the write undone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

from insitu.analysis.loops import control_of, has_bodies, progressions, state_size, trip_count
from insitu.analysis.registers import is_large
from insitu.analysis.stacks import Output, stacked_outputs
from insitu.analysis.updates import elements_written, is_few, is_update, previous_version, versions
from insitu.hlo import Instruction
from insitu.passes.control import add_state, log, parameters_for, pass_in, withhold
from insitu.passes.editor import Editor, Use
from insitu.passes.in_place.chains import can_take_over, kept_arrays
from insitu.passes.in_place.journals import journal
from insitu.passes.in_place.places import Write, place_of, written
from insitu.passes.in_place.sinking import elements_read
from insitu.passes.patterns import without_reshapes
from insitu.passes.residuals import reads_rows, stacks_rows


def undoing(b: Editor, step: Instruction) -> list[Write]:
    """The writes that turn a version into the one before it."""
    if not control_of(step):
        return _overwritten(b, step)
    entries = [(len(write.place.batching), write) for write in journal(b, step, _overwritten)]
    return [write.mapped(partial(b.op, "reverse", dimensions=(n,))) for n, write in entries]


def _overwritten(b: Editor, x: Instruction) -> list[Write]:
    return [Write(place := place_of(b, x), place.take(b, x.operands[0]))] if is_update(x) else []


def late_uses(b: Editor, users: Iterable[Instruction], chain: list[Instruction]) -> list[Use]:
    """Those of older versions that could wait for the latest, which is the first of the chain."""
    older = {*map(without_reshapes, chain)} - {*map(without_reshapes, chain[:1])}
    pairs = ((user, x) for user in users for x in user.operands if user.opcode != "reshape")
    return [(y, x) for y, x in pairs if without_reshapes(x) in older and not b.depends(chain[0], y)]


def read_undone(b: Editor, users: Iterable[Instruction], chain: list[Instruction]) -> bool:
    chain, late = [x for x in chain if x.opcode != "reshape"], late_uses(b, users, chain)
    oldest = max((chain.index(without_reshapes(x)) for _, x in late), default=0)
    undone = {chain[0]: chain[0]}
    for step, before in pairwise(chain[: oldest + 1]):
        undone[before] = written(b, undone[step], undoing(b, step))
    late = [(y, x) for y, x in late if not b.depends(undone[without_reshapes(x)], y)]
    for user, x in late:
        b.substitute([user], {x: b.reshape(undone[without_reshapes(x)], x.shape.dims)})
    return bool(late)


def _next_versions(b: Editor, x: Instruction) -> Iterator[Instruction]:
    """Those that take few writes."""
    for user, view in b.uses(x):
        for step in b.users[user] if has_bodies(user) else [user]:
            if previous_version(step) is view and is_few(elements_written(step), step.shape):
                yield step


def read_old_from_new(b: Editor) -> None:
    """For a read whose index, or whose branch, has to wait for the write."""
    for old in b.live():
        is_own = is_large(old.shape) and old.opcode != "reshape" and b.can_overwrite(old)
        if not is_own or len(uses := b.uses(old)) < 2:
            continue
        new = [use for x in _next_versions(b, old) for use in b.uses(x)]
        for user, view in uses if any(elements_read(*use) is None for use in new) else ():
            if user not in b.users or elements_read(user, view) is None:
                continue
            for x in (chain := [old]):
                steps = _next_versions(b, x)
                chain += [step for step in steps if b.depends(user, control_of(step) or step)][:1]
            read_undone(b, [user], chain[::-1])


def undo_trial_updates(b: Editor) -> None:
    """Where a version is made only to be read, another update starts from it."""
    for update in filter(is_update, b.live()):
        chain = [old := without_reshapes(update.operands[0])]
        for x in chain:
            chain += [step for step in _next_versions(b, x) if step is not update][:1]
        if len(chain) > 1 and b.can_overwrite(old) and (trial := chain[-1]) not in kept_arrays(b):
            if is_few(elements_written(*chain[1:]), old.shape) and can_take_over(b, trial, update):
                read_undone(b, [update], chain[::-1])


def undo_instead_of_stacking(b: Editor) -> None:
    """A gradient's backward loop starts from the last version, and undoes one step at a time."""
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
    body, backward, (*_, first) = writer.attrs["body"], reader.attrs["body"], versions(row)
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
