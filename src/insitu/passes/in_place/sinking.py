"""Small reads that would otherwise keep a second version of a large array alive."""

from __future__ import annotations

from collections.abc import Sequence

from insitu.analysis.loops import has_bodies, passed_operands, state_size
from insitu.analysis.registers import is_large, is_small, runs_in_registers
from insitu.analysis.summaries import has_index_rule
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo.algebra import load
from insitu.hlo.ir import in_order
from insitu.hlo.ops import FILLS, UPDATES, WITH_BODIES
from insitu.passes.editor import Editor, parameters_for
from insitu.passes.in_place.bodies import keeps_runs
from insitu.passes.in_place.chains import can_overwrite, reads_little, uses
from insitu.passes.in_place.places import as_result_of, is_few, is_update, place_of, written_size
from insitu.passes.in_place.reading import read_at, tries_pairs
from insitu.passes.in_place.replays import undone
from insitu.passes.patterns import without_reshapes

MAX_READS = 32
MAX_CHAIN = 8
MIN_UNREAD = 32  # elements of a fold for each one that is read


def read_without_making(b: Editor) -> None:
    """An array of which only a few elements are ever read is not made.

    A proposal that is scored and then perhaps rejected is such an array.
    """
    for inst in b.live(backwards=True):
        if inst.opcode == "reshape" or not is_large(inst.shape):
            continue
        if inst.opcode == "broadcast" and is_small(inst.operands[0].shape):
            continue
        found = uses(b, inst) if has_index_rule(inst) else []
        if kind_of(inst) is Kind.REDUCTION and not _is_better_in_part(b, inst):
            continue
        reads = [user for user, view in found if reads_little(user, view)]
        bodies = [(user, view) for user, view in found if user not in reads]
        is_for_branch = len(bodies) == 1 and bodies[0][0].opcode == "case" and is_update(inst)
        if not found or not (is_for_branch or all(_body_reads_little(*use) for use in bodies)):
            continue
        boxes = place_of(b, inst).boxes if is_update(inst) else 1
        if len(reads) > MAX_READS or not is_few(
            boxes * sum(r.shape.size for r in reads), inst.shape
        ):
            continue
        if not all(tries_pairs(boxes, read.shape.size) for read in reads):
            continue
        if bodies and not _is_better_inside(b, inst):
            continue
        for read in (x for x in reads if x in b.users):  # One may have been only another's index.
            unmade = [inst, *_reshapes(read.operands[0])]
            values = read_at(b, place_of(b, read), read.operands[0], unmade)
            b.replace(read, as_result_of(b, read, values))
        for control, view in bodies:
            _make_inside(b, control, [inst, *_reshapes(view)[::-1]])


def _is_better_in_part(b: Editor, fold: Instruction) -> bool:
    """Two reads might sum one element in two orders. A whole product has the faster kernels."""
    found = uses(b, fold)
    return (
        len(found) == 1
        and found[0][0].shape.size * MIN_UNREAD <= fold.shape.size
        and reads_little(*found[0])
    )


def _reshapes(x: Instruction) -> list[Instruction]:
    return [x, *_reshapes(x.operands[0])] if x.opcode == "reshape" else []


def _is_better_inside(b: Editor, inst: Instruction) -> bool:
    """Most of what a body reads in many small pieces is better made once, outside it."""
    if inst.opcode == "transpose":
        source = inst.operands[0]
        return keeps_runs(inst) and source.opcode == "parameter" and not can_overwrite(b, source)
    return _would_copy(b, inst)


def _would_copy(b: Editor, update: Instruction) -> bool:
    """Whether it, or an update just before it, changes an array that is still wanted."""
    for _ in range(MAX_CHAIN):
        if not is_update(update) or not is_few(written_size(update), update.shape):
            break
        target = without_reshapes(update.operands[0])
        others = (user for user, _ in uses(b, target) if user is not update)
        if any(user is b.computation.root or kind_of(user) in _WRITERS for user in others):
            return True
        if target.opcode == "parameter" and not can_overwrite(b, target):
            return True
        update = target
    return False


_WRITERS = (Kind.UPDATE, Kind.CONTROL)


def _body_reads_little(control: Instruction, x: Instruction) -> bool:
    if not has_bodies(control):
        return False
    numbers = parameters_for(control, x)
    if control.opcode == "loop" and numbers[0] < state_size(control):
        return False
    return all(_only_reads_little(callee, n) for callee in control.called for n in numbers)


def _only_reads_little(computation: Computation, number: int) -> bool:
    found = uses(Editor(computation), computation.parameters[number])
    return all(reads_little(*use) or _body_reads_little(*use) for use in found)


def _make_inside(b: Editor, control: Instruction, code: Sequence[Instruction]) -> None:
    """Move some work into the bodies that are given its last instruction."""
    inputs = dict.fromkeys(x for inst in code for x in inst.operands if x not in code)
    numbers, given = parameters_for(control, code[-1]), {x: b.pass_in(control, x) for x in inputs}
    for callee in control.called:
        inner, local = Editor(callee), {x: callee.parameters[n] for x, n in given.items()}
        inner.clone_all(code, local)
        for number in numbers:
            if inner.users[callee.parameters[number]]:
                inner.replace(callee.parameters[number], local[code[-1]])
        inner.finish_edits()
    for number in numbers:
        unused = b.op("undefined", shape=code[-1].shape)
        b.set_operand(control, number + (control.opcode == "case"), unused)


def slice_before_transposing(b: Editor) -> None:
    """So that a transpose of which only slices are taken is not made whole."""
    for inst in b.live(["transpose"]):
        reads = list(b.users[inst])
        if is_large(inst.shape) and all(read.opcode == "dynamic-slice" for read in reads):
            for read in reads:
                b.replace(read, read_at(b, place_of(b, read), inst, [inst]))


def sink_masks(b: Editor) -> None:
    """A body can see where a mask or a sparse array is zero only if it makes that itself."""
    for control in b.live(WITH_BODIES):
        count = state_size(control) if control.opcode == "loop" else 1
        for x in dict.fromkeys(control.operands[count:]):
            if not is_large(x.shape) or not has_index_rule(x) or x in control.operands[:count]:
                continue
            if any(y.opcode == "parameter" for y in in_order([x], _large_operands)):
                continue
            base = b.summaries.of(x).base
            if base.build is not load and not any(is_large(each.shape) for each in base.arrays):
                code = in_order([x], lambda y: [z for z in y.operands if _is_made_cheaply(b, z)])
                _make_inside(b, control, code)


def _large_operands(x: Instruction) -> list[Instruction]:
    return [operand for operand in x.operands if not is_small(operand.shape)]


def _is_made_cheaply(b: Editor, x: Instruction) -> bool:
    return is_large(x.shape) and (x.opcode in FILLS or x not in b.summaries.of(x).base.arrays)


def read_before_branching(b: Editor) -> None:
    """A branch that waits for a write, and reads a little of the old array, is handed that part."""
    for case in b.live(["case"]):
        for x in dict.fromkeys(passed_operands(case)):
            if not is_large(x.shape) or not _body_reads_little(case, x):
                continue
            others = [user for user, _ in uses(b, without_reshapes(x)) if user is not case]
            if writes := [y for y in others if kind_of(y) in _WRITERS and b.depends(case, y)]:
                for branch in case.called:
                    _hoist_reads(b, case, branch, x, writes)


def _hoist_reads(
    b: Editor, case: Instruction, branch: Computation, x: Instruction, writes: list[Instruction]
) -> None:
    """Those whose places take little work to find, and are known before the writes."""
    outside, hoisted = dict(zip(branch.parameters, passed_operands(case), strict=True)), {}
    views = {branch.parameters[number] for number in parameters_for(case, x)}
    for inst in list(branch.instructions):
        is_read = bool(inst.operands) and inst.operands[0] in views
        is_light = is_small(inst.shape) and runs_in_registers(inst) and not inst.called
        if inst not in outside and (is_read or is_light) and not has_bodies(inst):
            if not inst.shape.is_tuple and all(operand in outside for operand in inst.operands):
                outside[inst] = b.clone(inst, [outside[operand] for operand in inst.operands])
                if is_read and inst.opcode == "reshape":
                    views.add(inst)
                elif is_read and not any(b.depends(outside[inst], y) for y in writes):
                    hoisted[inst] = b.pass_in(case, outside[inst])
    inner = Editor(branch)
    for read, number in hoisted.items():
        inner.replace(read, branch.parameters[number])
    inner.finish_edits()


def read_old_from_new(b: Editor) -> None:
    """A read of the old array that has to wait for the update reads the new one, update undone."""
    for update in b.live(UPDATES):
        if not is_update(update) or not is_few(written_size(update), update.shape):
            continue
        if not can_overwrite(b, update.operands[0]) or _is_only_read(b, update):
            continue
        for user, view in uses(b, without_reshapes(update.operands[0])):
            is_later = b.position.get(user, 0) > b.position[update]
            if is_later and (reads_little(user, view) or _body_reads_little(user, view)):
                if b.depends(user, update):
                    old = b.reshape(_undone(b, update, user), view.shape.dims)
                    b.set_operands(user, [old if x is view else x for x in user.operands])


def _is_only_read(b: Editor, x: Instruction) -> bool:
    return all(reads_little(*use) or _body_reads_little(*use) for use in uses(b, x))


def _undone(b: Editor, first: Instruction, reader: Instruction) -> Instruction:
    """The target of an update, made from the last version of it that the reader waits for."""
    chain = [first]
    while len(chain) < MAX_CHAIN:
        later = (u for u, view in uses(b, chain[-1]) if is_update(u) and u.operands[0] is view)
        if not (following := next((u for u in later if b.depends(reader, u)), None)):
            break
        chain.append(following)
    return undone(b, reversed(chain), chain[-1], {})[-1]
