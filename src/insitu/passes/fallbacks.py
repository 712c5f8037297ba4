"""Moves the test for rare inputs out of a loop or a case, so that its usual form stands alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from insitu.analysis.loops import result_bodies, trip_count, usual_bodies
from insitu.analysis.registers import is_large, is_small
from insitu.analysis.summaries import has_index_rule
from insitu.hlo import Instruction
from insitu.hlo.ir import instructions_under, reachable
from insitu.hlo.ops import WITH_BODIES, has_effect
from insitu.hlo.shape import PRED, array_shape
from insitu.passes.control import add_result, add_state, choose
from insitu.passes.editor import Editor


def _is_fallback(inst: Instruction) -> bool:
    return len(usual_bodies(inst)) < len(inst.called)


def can_test_first(control: Instruction) -> bool:
    """Whether it has a fallback, and could do no harm by going on after missing one."""
    steps = [control, *instructions_under(*control.called)]
    is_counted = all(trip_count(x) for x in steps if x.opcode == "loop")
    return any(map(_is_fallback, steps)) and is_counted and not has_effect(control)


def test_first(
    b: Editor, top: Instruction, base: Instruction, controls: Sequence[Instruction]
) -> None:
    """Make an array from its base by a branch in which some controls have no fallbacks."""
    needed, code = reachable([top], [base]), dict[Instruction, None]()
    for x in b.live():
        is_step = x in needed and x is not base and is_large(x.shape) and has_index_rule(x)
        is_result = x.opcode == "get-tuple-element" and x.operands[0] in code
        is_later = x in needed and not code.keys().isdisjoint(x.operands)
        if x in controls or is_step or is_result or is_later:
            code[x] = None
    if any(map(has_effect, code)):
        return
    small = (x for x in code if is_small(x.shape) and not x.shape.is_tuple)
    results = [top, *(x for x in small if any(user not in code for user in b.users[x]))]

    def usual() -> tuple[dict[Instruction, Instruction], Instruction]:
        local, tests = {y: y for x in code for y in x.operands if y not in code}, []
        for x in code:
            b.clone_all([x], local)
            if x in controls:
                local[x], test = _assumed(b, local[x])
                tests.append(test)
        return {x: local[x] for x in code}, reduce(partial(b.op, "and"), tests)

    b.attach(test := usual()[1])  # Of this copy, only what the tests need is going to stay.
    copy, _ = usual()
    sides = [copy[x] for x in results], results
    chosen = choose(b, test, sides, {*code, *copy.values()}, fallback=True)
    for old, new in zip(results, chosen, strict=True):
        b.substitute([user for user in b.users.get(old, ()) if user not in code], {old: new})


def _assumed(b: Editor, control: Instruction) -> tuple[Instruction, Instruction]:
    """Takes the fallbacks out of a copy. Returns its results, and whether none was needed."""
    is_loop, true, tests = control.opcode == "loop", b.full(array_shape(PRED), True), []
    number = add_state(b, control, true) if is_loop else 0
    for body in result_bodies(control):
        with b.inside(body) as inner:
            test = body.parameters[number] if is_loop else inner.full(true.shape, True)
            for x in inner.live(WITH_BODIES) if body in usual_bodies(control) else ():
                results, own = _assumed(inner, x)
                inner.attach(test := inner.op("and", test, own))
                for y in list(inner.users[x]) if results is not x else ():
                    inner.replace(y, inner.element(results, y.attrs["index"]))
            if is_loop:
                inner.set_operand(body.root, number, test)
        tests.append(test)
    test = b.element(control, number) if is_loop else add_result(b, control, tests)
    if not _is_fallback(control):
        return control, test
    results = b.inline(control.called[0], control.operands[1:])
    return results, b.op("and", control.operands[0], results.operands[-1])
