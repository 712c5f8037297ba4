"""Sums of an array and of one that is mostly zero, with work the size of the terms.

Where a loop or a branch builds the terms, it hands them over instead of making the array.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from insitu.analysis.loops import passed_operands, trip_count
from insitu.analysis.registers import is_large
from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.builder import Values, with_own_bodies
from insitu.hlo.ir import reachable
from insitu.hlo.ops import FILLS
from insitu.hlo.shape import tuple_shape
from insitu.passes.in_place.chains import can_overwrite, is_needed_after
from insitu.passes.in_place.editor import Editor
from insitu.passes.in_place.places import Place, is_few
from insitu.passes.in_place.terms import TermFinder, Terms, is_zero, terms_inside


def add_sparse_terms(b: Editor, inst: Instruction) -> tuple[Instruction, Terms] | None:
    """The sum as updates, and the terms that they add."""
    if inst.opcode not in ("add", "subtract") or inst.shape.dtype.kind == "pred":
        return None
    for side in (1, 0)[: 1 + (inst.opcode == "add")]:
        total, finder = inst.operands[1 - side], TermFinder(b)
        terms = finder.of(inst.operands[side]) if can_overwrite(b, total) else None
        if not terms or (terms.writes is None and not is_few(terms.size, inst.shape)):
            continue
        if finder.of(total) or is_needed_after(b, total, inst):
            continue
        if terms := _brought_out(b, inst, side, {}):
            terms = finder.negated(terms) if inst.opcode == "subtract" else terms
            return terms.added_to(b, total), terms
    return None


def accumulate_inside(b: Editor) -> None:
    """Hand an array to the case whose result is added to it, or to the loop that counts in it."""
    for inst in b.live(["add"]):
        if not is_large(inst.shape) or inst.shape.dtype.kind == "pred":
            continue
        for total, result in (inst.operands, inst.operands[::-1]):
            if result.opcode != "get-tuple-element" or len(b.users[result]) > 1:
                continue
            control = result.operands[0]
            is_exact = control.opcode == "case" or not inst.shape.dtype.is_float
            if is_exact and can_overwrite(b, total) and terms_inside(result):
                is_free = not is_needed_after(b, total, inst) and not b.depends(total, control)
                if is_free and not TermFinder(b).of(total):
                    _start_from(b, result, total)
                    b.replace(inst, result)
                    break


def _start_from(b: Editor, result: Instruction, total: Instruction) -> None:
    control, index = result.operands[0], result.attrs["index"]
    if control.opcode == "loop":
        b.set_operand(control, index, total)
        return
    number = b.pass_in(control, total)
    for branch in control.called:
        inner = Editor(branch)
        inner.origin, term = result.origin, branch.root.operands[index]
        given = branch.parameters[number]
        inner.set_operand(
            branch.root, index, given if is_zero(term) else inner.op("add", given, term)
        )
        inner.finish_edits()


def _brought_out(
    b: Editor, user: Instruction, number: int, known: dict[Instruction, Terms]
) -> Terms | None:
    """The terms of an operand, once no loop or case hides their places."""
    while (terms := TermFinder(b, known).of(user.operands[number])) and terms.inner:
        result = terms.inner[0]
        if result.operands[0].opcode == "case":
            b.replace(result, _out_of_branches(b, result))
        elif found := _replayed(b, result):
            known[found[0]] = found[1]
            b.replace(result, found[0])
        else:
            return None
    return terms


def _split(
    b: Editor, index: int, known: dict[Instruction, Terms]
) -> tuple[Terms, Values, Values] | None:
    """A result's terms, the large work that makes it from them, and the values that this takes."""
    root = b.computation.root
    if not (terms := _brought_out(b, root, index, known)):
        return None
    b.finish_edits()
    fills = {x for x in b.computation.instructions if x.opcode in FILLS}
    others = set(b.computation.instructions) - terms.code - fills
    cone = reachable([root.operands[index]], others)
    code = [x for x in b.computation.instructions if x in cone and x not in others]
    return terms, code, [x for x in cone if x in others]


def _cloned(b: Builder, code: Iterable[Instruction], local: dict[Instruction, Instruction]) -> None:
    for inst in code:
        local[inst] = b.clone(with_own_bodies(inst), [local[x] for x in inst.operands])


def _out_of_branches(b: Editor, result: Instruction) -> Instruction:
    """Each branch hands out what its terms are made from, and whether it ran."""
    case, index = result.operands[0], result.attrs["index"]
    total = b.full(result.shape, 0)
    for branch in case.called:
        inner = Editor(branch, origin=result.origin)
        found = _split(inner, index, {})
        assert found
        terms, code, inputs = found
        if terms.size:
            local = dict(zip(branch.parameters, passed_operands(case), strict=True))
            local |= {x: _handed_out(b, case, branch, x) for x in inputs if x not in local}
            _cloned(b, code, local)
            has_run = _handed_out(b, case, branch, inner.constant(np.array(True)))
            total = b.select(has_run, local[branch.root.operands[index]], total)
    return total


def _handed_out(b: Editor, case: Instruction, branch: Computation, x: Instruction) -> Instruction:
    """A new result, which is zero from the other branches."""
    case.shape = tuple_shape([*case.shape.elements, x.shape])
    for each in case.called:
        inner, root = Editor(each, origin=x.origin), each.root
        inner.set_operands(root, [*root.operands, x if each is branch else inner.full(x.shape, 0)])
        root.shape = case.shape
        inner.finish_edits()
    return b.element(case, len(case.shape.elements) - 1)


def _replayed(b: Editor, result: Instruction) -> tuple[Instruction, Terms] | None:
    """The loop only logs its terms. A second loop adds them, when their places are known."""
    loop, index = result.operands[0], result.attrs["index"]
    body, trips = loop.attrs["body"], trip_count(loop)
    inner, running = Editor(body, origin=result.origin), body.parameters[index]
    found = _split(inner, index, {running: Terms()})
    if not found or not trips:
        return None
    (terms, code, inputs), following = found, body.root.operands[index]
    fixed = dict(list(zip(body.parameters, loop.operands, strict=True))[len(loop.shape.elements) :])
    shared = [x for x in inputs if x in fixed]
    varying = [x for x in inputs if x not in fixed and x is not running]
    if trips * sum(x.shape.size for x in varying) > result.shape.size:
        return None
    starts = [[place.start(inner, a) for a in range(len(place.whole))] for place in terms.places]
    logs = b.log(loop, trips, [*varying, *(x for each in starts for x in each if x)])

    def step(c: Builder, given: Values) -> Values:
        row, local = given[0], dict(zip([running, *shared, *varying], given[1:], strict=True))
        local |= {x: c.row(local[x], row) for x in varying}
        _cloned(c, code, local)
        return [c.op("add", row, c.index(1)), local[following]]

    def replay(x: Instruction) -> Instruction:
        state, given = (
            [b.index(0), x],
            [*map(fixed.__getitem__, shared), *(logs[x] for x in varying)],
        )
        return b.loop(state, given, lambda c, xs: c.compare("LT", xs[0], c.index(trips)), step)[1]

    places = [
        _all_steps(b, place, trips, [x and logs[x] for x in each])
        for place, each in zip(terms.places, starts, strict=True)
    ]
    whole, dims = replay(loop.operands[index]), result.shape.dims
    own = Terms(tuple(places), None, lambda x: replay(b.reshape(x, dims)), size=trips * terms.size)
    return whole, replace(own, code=frozenset([whole, whole.operands[0], loop.operands[index]]))


def _all_steps(b: Editor, place: Place, trips: int, logs: list[Instruction | None]) -> Place:
    """The boxes of every step, given the log of each start."""
    batch, order = (*place.batch[:-1], trips * place.boxes), (*range(1, len(place.batch) + 1), 0)
    starts = tuple(log and b.reshape(b.transpose(log, order), batch) for log in logs)
    return replace(place, starts=starts, batch=batch)
