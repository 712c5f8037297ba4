"""An array of which only a few elements are ever read is not made."""

from __future__ import annotations

import math
from collections.abc import Sequence

from insitu.analysis.loops import has_bodies, passed_operands, state_size, trip_count, usual_bodies
from insitu.analysis.registers import is_large, is_small, runs_in_registers
from insitu.analysis.summaries import has_index_rule
from insitu.analysis.updates import elements_written, is_few, is_update, reads_little, versions
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.algebra import load
from insitu.hlo.ir import in_order
from insitu.hlo.ops import FILLS, WITH_BODIES
from insitu.passes.control import parameters_for, pass_in, withhold
from insitu.passes.editor import Editor
from insitu.passes.in_place.places import as_result_of, place_of
from insitu.passes.in_place.reading import read_at, tries_pairs
from insitu.passes.patterns import without_reshapes

MAX_READS = 32  # of an update. For more it is made and then undone, which takes less code.
MIN_UNREAD = 32  # elements for each one that is read, to do without vectors and a product's kernels
MIN_RUN_BYTES = 32  # of neighbouring elements, for a transpose to be as fast in place as stored
_WRITERS = (Kind.UPDATE, Kind.CONTROL)


def elements_read(user: Instruction, x: Instruction) -> float | None:
    """The most that a read, or a body in all its steps, takes. None if it needs much at a time."""
    if not has_bodies(user):
        return user.shape.size if reads_little(user, x) else None
    numbers, is_loop = parameters_for(user, x), user.opcode == "loop"
    if is_loop and numbers[0] < state_size(user):
        return None
    bodies = usual_bodies(user)
    uses = (use for c in bodies for n in numbers for use in Editor(c).uses(c.parameters[n]))
    counts = [elements_read(*use) for use in uses]
    total, runs = sum(filter(None, counts)), trip_count(user) or math.inf if is_loop else 1
    return None if None in counts else total and total * runs


def read_without_making(b: Editor) -> None:
    for inst in b.live(backwards=True):
        if inst.opcode == "reshape" or not is_large(inst.shape) or not has_index_rule(inst):
            continue
        if inst.opcode == "broadcast" and is_small(inst.operands[0].shape):
            continue
        reads = [user for user, view in b.uses(inst) if reads_little(user, view)]
        bodies = [(user, view) for user, view in b.uses(inst) if user not in reads]
        if _pays_to_read(b, inst, reads, bool(bodies)) and _pays_inside(b, inst, bodies):
            for read in (x for x in reads if x in b.users):  # One may have been another's index.
                code = _with_reshapes(read.operands[0])
                values = read_at(b, place_of(b, read), code[-1], code)
                b.replace(read, as_result_of(b, read, values))
            for control, view in bodies:
                _make_inside(b, control, _with_reshapes(view))


def _with_reshapes(x: Instruction) -> list[Instruction]:
    return [*_with_reshapes(x.operands[0]), x] if x.opcode == "reshape" else [x]


def _pays_to_read(b: Editor, x: Instruction, reads: list[Instruction], has_others: bool) -> bool:
    sizes = [read.shape.size for read in reads]
    if kind_of(x) is Kind.REDUCTION:  # Two reads might sum one element in two orders.
        return len(reads) == 1 and not has_others and MIN_UNREAD * sizes[0] <= x.shape.size
    boxes = place_of(b, x).boxes if is_update(x) else 1
    if (is_update(x) and len(reads) > MAX_READS) or not is_few(boxes * sum(sizes), x.shape):
        return False
    return all(tries_pairs(boxes, size) for size in sizes)


def _pays_inside(b: Editor, x: Instruction, bodies: list[tuple[Instruction, Instruction]]) -> bool:
    """Most of what a body reads in many small pieces is better made once, outside it."""
    counts, source = [elements_read(*use) for use in bodies], x.operands[0]
    if None in counts and not (is_update(x) and [y.opcode for y, _ in bodies] == ["case"]):
        return False
    if is_update(x):
        return not bodies or _would_copy(b, x)
    is_input = source.opcode == "parameter" and not b.can_overwrite(source)
    is_free = x.opcode == "transpose" and keeps_runs(x) and is_input
    return is_free or MIN_UNREAD * sum(filter(None, counts)) <= x.shape.size


def keeps_runs(transpose: Instruction) -> bool:
    """Whether it moves only whole runs of neighbouring elements."""
    shape, last = transpose.shape, transpose.shape.rank - 1
    is_long = shape.dims[last] * shape.dtype.bytes >= MIN_RUN_BYTES
    return is_long and transpose.attrs["dimensions"][last] == last


def _would_copy(b: Editor, last: Instruction) -> bool:
    """Whether an update, or one before it, changes an array that is still wanted."""
    for update in filter(is_update, versions(last, through_control=False)):
        if not is_few(elements_written(update), update.shape):
            break
        target = without_reshapes(update.operands[0])
        others = (user for user, _ in b.uses(target) if user is not update)
        if any(user is b.computation.root or kind_of(user) in _WRITERS for user in others):
            return True
        if target.opcode == "parameter" and not b.can_overwrite(target):
            return True
    return False


def _make_inside(b: Editor, control: Instruction, code: Sequence[Instruction]) -> None:
    """Move some work into the bodies that are given its last instruction."""
    scalars = (x for y in code for x in y.operands if x.opcode == "constant" and not x.shape.rank)
    code = [*scalars, *code]
    inputs = dict.fromkeys(x for inst in code for x in inst.operands if x not in code)
    numbers, given = parameters_for(control, code[-1]), {x: pass_in(b, control, x) for x in inputs}
    for callee in control.called:
        with b.inside(callee) as inner:
            inner.clone_all(code, local := {x: callee.parameters[n] for x, n in given.items()})
            for parameter in (callee.parameters[n] for n in numbers):
                inner.substitute(inner.users[parameter], {parameter: local[code[-1]]})
    withhold(b, control, code[-1])


def sink_masks(b: Editor) -> None:
    """A body can see where a mask or a sparse array is zero only if it makes that itself."""

    def large_operands(x: Instruction) -> list[Instruction]:
        return [operand for operand in x.operands if not is_small(operand.shape)]

    def cheap_operands(x: Instruction) -> list[Instruction]:
        large = (y for y in x.operands if is_large(y.shape))
        return [y for y in large if y.opcode in FILLS or y not in b.summaries.of(y).base.arrays]

    for control in b.live(WITH_BODIES):
        count = state_size(control) if control.opcode == "loop" else 1
        for x in dict.fromkeys(control.operands[count:]):
            if not is_large(x.shape) or not has_index_rule(x) or x in control.operands[:count]:
                continue
            if all(y.opcode != "parameter" for y in in_order([x], large_operands)):
                base = b.summaries.of(x).base
                if base.build is not load and not any(is_large(y.shape) for y in base.arrays):
                    _make_inside(b, control, in_order([x], cheap_operands))


def read_before_branching(b: Editor) -> None:
    """A branch that waits for a write, and reads a little of the old array, is handed that part."""
    for case in b.live(["case"]):
        for x in dict.fromkeys(y for y in passed_operands(case) if is_large(y.shape)):
            others = (user for user, _ in b.uses(without_reshapes(x)) if user is not case)
            writes = [y for y in others if kind_of(y) in _WRITERS and b.depends(case, y)]
            for branch in case.called if writes and elements_read(case, x) is not None else ():
                outside = dict(zip(branch.parameters, passed_operands(case), strict=True))
                given, hoisted = [y for y in outside if outside[y] is x], {}
                for read, _ in (use for y in given for use in Editor(branch).uses(y)):
                    code = in_order([read], lambda y: y.operands)
                    if all(map(runs_in_registers, code[:-1])) and not any(y.called for y in code):
                        b.clone_all(code, outside)
                        if not any(b.depends(outside[read], write) for write in writes):
                            hoisted[read] = branch.parameters[pass_in(b, case, outside[read])]
                with b.inside(branch) as inner:
                    for read, parameter in hoisted.items():
                        inner.replace(read, parameter)
