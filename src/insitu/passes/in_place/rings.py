"""An array that each step of a loop rotates or shifts becomes a ring.

The elements stay where they are, and the loop carries how far the first has moved. The array is put
straight once, after the loop.
"""

from __future__ import annotations

from insitu.analysis.loops import control_of, has_bodies, state_size
from insitu.analysis.registers import is_large
from insitu.analysis.subsets import is_arithmetic, variables_of
from insitu.analysis.summaries import has_index_rule
from insitu.analysis.updates import elements_written, previous_version, reads_little
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo import algebra as a
from insitu.hlo.algebra import Expr, Index
from insitu.hlo.builder import copy_computation
from insitu.hlo.ir import instructions_under
from insitu.hlo.shape import PRED, S32, array_shape, row_major_strides
from insitu.passes.control import add_state
from insitu.passes.editor import Editor
from insitu.passes.in_place.hidden import hopeful_summaries
from insitu.passes.in_place.reading import Reader

MIN_LENGTH = 64  # A shorter queue is moved in the time that its indices would take.
MIN_UNWRITTEN = 256  # elements for each that an inner loop writes, which is then done outside it


def rotate_indices(b: Editor) -> None:
    for loop in b.live(["loop"]):
        body, condition = loop.attrs["body"], loop.attrs["condition"]
        for n in range(state_size(loop)) if any(map(_may_shift, instructions_under(body))) else ():
            is_long = is_large(shape := loop.operands[n].shape) and max(shape.dims) >= MIN_LENGTH
            if is_long and not condition.users()[condition.parameters[n]]:
                _make_ring(b, loop, n)


def _with_select(body: Computation, n: int) -> Computation:
    """If a result is that of a case whose branches only move and map: a copy that runs both."""
    case = control_of(body.root.operands[n])
    if not case or case.opcode != "case" or len(case.called) != 2:
        return body
    steps = [x for each in case.called for x in each.instructions]
    if not all(map(_is_cheap, steps)) or not any(map(_may_shift, steps)):
        return body
    with Editor(copy_computation(body), case.origin) as b:
        case = b.computation.root.operands[n].operands[0]
        selector, *given = case.operands
        sides = list(zip(*(b.inline(each, given).operands for each in case.called), strict=True))
        is_first = b.compare("EQ", selector, b.full(selector.shape, selector.shape.dtype is PRED))
        for result in list(b.users[case]):
            b.replace(result, b.select(is_first, *sides[result.attrs["index"]]))
    return b.computation


def _may_shift(inst: Instruction) -> bool:
    return inst.opcode in ("concatenate", "slice", "gather") and is_large(inst.shape)


def _is_cheap(inst: Instruction) -> bool:
    if kind_of(inst) is Kind.REDUCTION and any(is_large(x.shape) for x in inst.operands):
        return False
    return kind_of(inst) in (Kind.STRUCTURE, Kind.GENERATOR) or has_index_rule(inst)


def _make_ring(b: Editor, loop: Instruction, n: int) -> None:
    body = _with_select(loop.attrs["body"], n)
    inner, old, new = b.inside(body), body.parameters[n], body.root.operands[n]
    if not _may_be_queue(inner, old, new):
        return
    base, dims = hopeful_summaries(inner).of(new).base, old.shape.dims
    shifts = ((axis, _shift(base, old, axis)) for axis, n in enumerate(dims) if n >= MIN_LENGTH)
    axis, shift = next(((axis, x) for axis, x in shifts if x and x.number != 0), (0, None))
    if not shift:
        return
    loop.attrs["body"], batch = body, tuple(variables_of([shift]))  # Under `vmap`, many heads.
    number = add_state(b, loop, b.full(array_shape(S32, tuple(x.count for x in batch)), 0))
    with b.inside(body) as inner:
        head = _head(body.parameters[number], batch, dims[axis])
        moved = (head + shift) % dims[axis]
        inner.set_operand(body.root, number, Reader(inner, batch).integer(moved, S32))
        inner.set_operand(body.root, n, _rotated(inner, new, axis, -moved))
        inner.substitute(inner.users[old], {old: _rotated(inner, old, axis, head)})
    head = _head(b.element(loop, number), batch, dims[axis])
    for result in [x for x in b.users[loop] if x.attrs["index"] == n]:
        b.substitute(b.users[result], {result: _rotated(b, result, axis, head)})


def _head(heads: Instruction, batch: Index, length: int) -> Expr:
    element = a.load(heads, a.flattened(batch, heads.shape.dims), S32.limits)
    return a.clamped(element, 0, length - 1)


def _rotated(b: Editor, x: Instruction, axis: int, by: Expr) -> Instruction:
    index, dims = list(variables := a.any_index(x.shape.dims)), x.shape.dims
    if by.variables:
        index[axis] = (index[axis] + by) % dims[axis]
        return Reader(b, variables).take(x, tuple(index))
    index[axis] += by % dims[axis]
    return Reader(b, variables).take(b.concatenate([x, x], axis), tuple(index))


def _shift(base: Expr, array: Instruction, axis: int) -> Expr | None:
    """How far along an axis each element is from the one of the array that it is."""
    dims, along = array.shape.dims, a.any_index(array.shape.dims)[axis]
    if base.build is a.select:
        test, *sides = base.args
        first, second = (_shift(side, array, axis) for side in sides)
        is_uniform = is_arithmetic(test) and not a.is_indexed(test) and along not in test.variables
        return a.select(test, first, second) if first and second and is_uniform else None
    if base.build is not a.load or base.args[0] is not array:
        return None
    gap, stride = base.args[1] - a.flattened(a.any_index(dims), dims), row_major_strides(dims)[axis]
    shift, is_along = gap // stride % dims[axis], (gap % stride).number == 0
    return shift if is_along and along not in shift.variables and not a.is_indexed(shift) else None


def _may_be_queue(b: Editor, old: Instruction, new: Instruction) -> bool:
    """Whether all that is made of it is shifted into its next version, or read in a few places."""
    found = [old]
    for x in found:
        for user in b.users[x]:
            if user is b.computation.root:
                if x is not new or user.operands.count(x) > 1:
                    return False
            elif has_bodies(user):
                steps = [y for y in b.users[user] if previous_version(y) is x]
                is_sparse = MIN_UNWRITTEN * elements_written(*steps) <= x.shape.size
                if not is_sparse or len(steps) != user.operands.count(x):
                    return False
                found += (y for y in steps if y not in found)
            elif not has_index_rule(user) or kind_of(user) is Kind.REDUCTION:
                return False
            elif not reads_little(user, x) and user not in found:
                found.append(user)
    return new in found and any(map(_may_shift, found))
