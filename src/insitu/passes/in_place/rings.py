"""An array that each step of a loop rotates or shifts becomes a ring.

The elements stay where they are, and the loop carries how far the first has moved. The array is put
straight once, after the loop.
"""

from __future__ import annotations

from insitu.analysis.loops import state_size
from insitu.analysis.registers import is_large
from insitu.analysis.subsets import is_arithmetic, variables_of
from insitu.analysis.summaries import has_index_rule
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo import algebra as a
from insitu.hlo.algebra import Expr, Index
from insitu.hlo.builder import copy_computation
from insitu.hlo.ir import callees_first
from insitu.hlo.shape import PRED, S32, array_shape, row_major_strides
from insitu.passes.editor import Editor
from insitu.passes.in_place.chains import is_sparse_step, reads_little
from insitu.passes.in_place.reading import Reader

MIN_LENGTH = 64  # A shorter queue is moved in the time that its indices would take.
_SHIFTING = ("concatenate", "slice", "gather")


def rotate_indices(b: Editor) -> None:
    for loop in b.live(["loop"]):
        body, condition = loop.attrs["body"], loop.attrs["condition"]
        inside = (x for each in callees_first(body) for x in each.instructions)
        if not any(x.opcode in _SHIFTING and is_large(x.shape) for x in inside):
            continue
        for n in range(state_size(loop)):
            if is_large(loop.operands[n].shape) and not condition.users()[condition.parameters[n]]:
                _make_ring(b, loop, n)


def _with_select(body: Computation, n: int) -> Computation:
    """If a result is that of a case whose branches only move and map: a copy that runs both."""
    new = body.root.operands[n]
    case = new.operands[0] if new.opcode == "get-tuple-element" else new
    steps = [
        x for each in case.called for x in each.instructions if kind_of(x) is not Kind.STRUCTURE
    ]
    if case.opcode != "case" or len(case.called) != 2 or not all(map(_is_cheap, steps)):
        return body
    if not any(x.opcode in _SHIFTING and is_large(x.shape) for x in steps):
        return body
    b = Editor(copy_computation(body), origin=case.origin)
    case = b.computation.root.operands[n].operands[0]
    selector, *given = case.operands
    first, second = (b.inline(each, given).operands for each in case.called)
    is_first = b.compare("EQ", selector, b.full(selector.shape, selector.shape.dtype is PRED))
    for result in list(b.users[case]):
        index = result.attrs["index"]
        b.replace(result, b.select(is_first, first[index], second[index]))
    b.finish_edits()
    return b.computation


def _is_cheap(inst: Instruction) -> bool:
    is_large_fold = kind_of(inst) is Kind.REDUCTION and any(
        is_large(x.shape) for x in inst.operands
    )
    return inst.opcode == "iota" or (has_index_rule(inst) and not is_large_fold)


def _make_ring(b: Editor, loop: Instruction, n: int) -> None:
    body = _with_select(loop.attrs["body"], n)
    inner, old, new = Editor(body, origin=loop.origin), body.parameters[n], body.root.operands[n]
    if is_sparse_step(old, new) or not _is_only_indexed(inner, old, new):
        return
    base, dims = inner.summaries.of(new).base, old.shape.dims
    shifts = (
        (axis, _shift(base, old, axis)) for axis, size in enumerate(dims) if size >= MIN_LENGTH
    )
    axis, shift = next(((axis, x) for axis, x in shifts if x and x.number != 0), (0, None))
    if not shift:
        return
    loop.attrs["body"] = body
    members = tuple(variables_of([shift]))  # Under `vmap`, each has its own head.
    number = b.add_state(loop, b.full(array_shape(S32, tuple(x.count for x in members)), 0))
    inner = Editor(body, origin=loop.origin)
    head = _head(body.parameters[number], members, dims[axis])
    moved = Reader(inner, members).integer((head + shift) % dims[axis], S32)
    inner.set_operand(body.root, number, moved)
    inner.set_operand(body.root, n, _rotated(inner, new, axis, -((head + shift) % dims[axis])))
    _substitute(inner, old, _rotated(inner, old, axis, head))
    inner.finish_edits()
    head = _head(b.element(loop, number), members, dims[axis])
    for result in [x for x in b.users[loop] if x.attrs["index"] == n]:
        _substitute(b, result, _rotated(b, result, axis, head))


def _substitute(b: Editor, x: Instruction, made_from_it: Instruction) -> None:
    users = list(dict.fromkeys(b.users[x]))
    b.attach(made_from_it)
    for user in users:
        b.set_operands(user, [made_from_it if y is x else y for y in user.operands])


def _head(heads: Instruction, members: Index, length: int) -> Expr:
    element = a.load(heads, a.flattened(members, heads.shape.dims), S32.limits)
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
    if base.build is a.select:
        test, *sides = base.args
        first, second = (_shift(side, array, axis) for side in sides)
        is_uniform = is_arithmetic(test) and not a.is_indexed(test)
        if (
            not (first and second and is_uniform)
            or a.any_index(array.shape.dims)[axis] in test.variables
        ):
            return None
        return a.select(test, first, second)
    if base.build is not a.load or base.args[0] is not array:
        return None
    dims = array.shape.dims
    gap, stride = base.args[1] - a.flattened(a.any_index(dims), dims), row_major_strides(dims)[axis]
    shift = gap // stride % dims[axis]
    is_along = (gap % stride).number == 0 and a.any_index(dims)[axis] not in shift.variables
    return shift if is_along and not a.is_indexed(shift) else None


def _is_only_indexed(b: Editor, old: Instruction, new: Instruction) -> bool:
    """Whether all that is made of an array goes into its next version, or is read in few places."""
    found = [old]
    for x in found:
        for user in b.users[x]:
            if user is b.computation.root:
                if x is not new or user.operands.count(x) > 1:
                    return False
            elif not has_index_rule(user) or kind_of(user) is Kind.REDUCTION:
                return False
            elif not reads_little(user, x) and user not in found:
                found.append(user)
    return True
