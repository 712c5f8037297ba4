"""select(p, loop(x), x), which `vmap` makes of a branch around a loop, runs the loop on x itself.

The predicate goes into the loop, which then leaves the inactive part of the batch alone. If both
sides change x, they do so one after the other.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from insitu.analysis.loops import control_of, has_bodies, result_bodies
from insitu.analysis.registers import is_large
from insitu.analysis.updates import (
    Versions,
    elements_written,
    is_few,
    since_common_version,
    target_of,
    versions,
)
from insitu.hlo import Instruction
from insitu.hlo.ir import instructions_under
from insitu.hlo.ops import WITH_BODIES
from insitu.hlo.shape import Dims
from insitu.passes.control import pass_in
from insitu.passes.editor import Editor
from insitu.passes.in_place.guarded import guard_updates, guarded
from insitu.passes.in_place.taint import Taint, batch_axes, takers
from insitu.passes.patterns import without_ones
from insitu.passes.tidy import compact

_Choices = dict[Instruction, tuple[Versions, Versions]]  # for a select, the steps on each side


def predicate_loops(b: Editor) -> None:
    groups: dict[Hashable, list[Instruction]] = {}
    for select in b.live(["select"]) if any(map(has_bodies, b.live())) else ():
        source, axes = compact(select.operands[0])
        if is_large(select.shape) and axes and is_few(source.shape.size, select.shape):
            groups.setdefault((source.shape, takers(b, select, 1, axes)), []).append(select)
    for selects in groups.values():
        for select in (x for x in selects if x in b.users):
            _start_from_unmasked(b, select)
        choices = {x: sides for x in selects if x in b.users and (sides := _sides(b, x))}
        if choices and _can_take_turns(b, choices):
            first, second = taints = [_taint(b, choices, side) for side in (0, 1)]
            if first.is_harmless() and second.is_harmless() and not first.steered & second.steered:
                _run_in_turn(b, choices, taints)
        for select in selects:  # They may lie on a side of a later group, as in a `switch`.
            b.origin = select.origin
            if select in b.users and (new := guard_updates(b, select)):
                b.replace(select, new)
        b.finish_edits()


def _start_from_unmasked(b: Editor, select: Instruction) -> None:
    """A gradient hands a side zeros where it is inactive: select(p, loop(select(p, x, 0)), x)."""
    for side in (1, 2):
        (*steps, start), axes = versions(select.operands[side]), compact(select.operands[0])[1]
        is_masked = start.opcode == "select" and start.operands[0] is select.operands[0]
        if is_masked and any(map(control_of, steps)):
            if Taint(b, takers(b, select, side, axes), {(start, 3 - side): axes}).is_harmless():
                b.replace(start, start.operands[side])


def _sides(b: Editor, select: Instruction) -> tuple[Versions, Versions] | None:
    found = since_common_version(*select.operands[1:])
    steps = found[1] + found[2] if found else []
    if not found or not b.can_overwrite(found[0]) or not any(map(control_of, steps)):
        return None
    if any(x.shape != select.shape or x.opcode == "reshape" for x in steps):
        return None
    if any(b.depends(select.operands[0], control_of(x) or x) for x in steps):
        return None  # A predicate that comes from a side cannot be handed to it.
    # Beside writes to most of the array, one select costs less than a mask on each of them.
    known = filter(math.isfinite, map(elements_written, steps))
    return found[1:] if is_few(sum(known), select.shape) else None


def _can_take_turns(b: Editor, choices: _Choices) -> bool:
    """Whether each version belongs to one side, and the first sides never wait for the second."""
    firsts, seconds = ([x for sides in choices.values() for x in sides[n]] for n in (0, 1))
    lasts = [x for xs, _ in choices.values() for x in xs[-1:]]
    is_late = any(b.depends(x, target_of(y)[0]) for x in lasts for y in seconds)
    return len({*firsts, *seconds}) == len(firsts) + len(seconds) and not is_late


def _taint(b: Editor, choices: _Choices, side: int) -> Taint:
    axes, select = {x: compact(x.operands[0])[1] for x in choices}, next(iter(choices))
    seeds = {target_of(step): axes[x] for x, sides in choices.items() for step in sides[side]}
    return Taint(b, takers(b, select, side + 1, axes[select]), seeds)


def _run_in_turn(b: Editor, choices: _Choices, taints: list[Taint]) -> None:
    test, b.origin = compact((first := next(iter(choices))).operands[0])[0], first.origin
    masks = test, b.op("not", test)
    for taint, mask in zip(taints, masks, strict=True):
        _stop_inactive(b, taint, mask)
    for select in choices:
        # An earlier choice may have replaced versions, but each side has as many as it had.
        found = since_common_version(*select.operands[1:])
        assert found
        (array, *sides), (_, axes) = found, compact(select.operands[0])
        for steps, taint, mask in zip(sides, taints, masks, strict=True):
            for step in steps:
                array = _masked(b, step, array, mask, axes, taint)
        b.replace(select, array)


def _masked(
    b: Editor, step: Instruction, target: Instruction, mask: Instruction, axes: Dims, taint: Taint
) -> Instruction:
    """Make a version from `target`, changed only where the mask is true."""
    b.origin, (maker, number), dims = step.origin, target_of(step), step.shape.dims
    if maker is step:
        b.replace(step, new := guarded(b, step, target, b.broadcast(mask, dims, axes)))
        return new
    b.set_operand(maker, number, target)
    given, index = pass_in(b, maker, mask), step.attrs["index"]
    for body in result_bodies(maker) if maker not in taint.steered else ():
        with b.inside(body) as inner:
            old = inner.reshape(body.parameters[number - (maker.opcode == "case")], dims)
            wanted = inner.broadcast(body.parameters[given], dims, axes)
            new = inner.select(wanted, body.root.operands[index], old)
            inner.set_operand(body.root, index, new)
    return step


def _stop_inactive(b: Editor, taint: Taint, mask: Instruction) -> None:
    """In every loop that they could steer, which might otherwise never be done."""
    for control in b.live(WITH_BODIES):
        if not taint.steered.isdisjoint([control, *instructions_under(*control.called)]):
            given = pass_in(b, control, mask)
            for callee in control.called:
                with b.inside(callee) as inner:
                    _stop_inactive(inner, taint, callee.parameters[given])
            if control in taint.steered:
                _narrow_condition(b, control, taint, given)


def _narrow_condition(b: Editor, loop: Instruction, taint: Taint, given: int) -> None:
    condition, body = loop.attrs["condition"], loop.attrs["body"]
    with b.inside(condition) as inner:
        going = condition.root.operands[0]
        mask = inner.broadcast(condition.parameters[given], going.shape.dims, taint.axes[going])
        inner.set_operand(condition.root, 0, inner.op("and", going, mask))
    with b.inside(body) as inner:
        going = inner.inline(condition, body.parameters).operands[0]
        going = inner.reshape(going, without_ones(going.shape.dims))
        for n, (old, select) in enumerate(zip(body.parameters, body.root.operands, strict=False)):
            inner.origin, (test, first, second) = select.origin, select.operands
            mask = inner.broadcast(going, old.shape.dims, batch_axes(test))
            new = second if first is old else first
            inner.set_operand(body.root, n, inner.select(mask, new, old))
