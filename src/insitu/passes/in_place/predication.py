"""select(p, loop(x), x), which `vmap` makes of a branch around a loop, runs the loop on x itself.

The predicate goes into the loop, which then leaves alone the members that do not take its side.
If both sides change x, they do so one after the other.
"""

from __future__ import annotations

from typing import NamedTuple

from insitu.analysis.loops import has_bodies, result_bodies
from insitu.analysis.registers import is_large
from insitu.hlo import Computation, Instruction
from insitu.hlo.ops import WITH_BODIES
from insitu.hlo.shape import Dims
from insitu.passes.editor import Editor, compact
from insitu.passes.in_place.chains import (
    can_overwrite,
    elements_written,
    operand_behind,
    since_common_version,
    versions,
)
from insitu.passes.in_place.guarded import guard_updates, masked
from insitu.passes.in_place.places import is_few, is_update, write_of
from insitu.passes.in_place.reading import read_at
from insitu.passes.in_place.taint import Change, Members, Use, members_of
from insitu.passes.patterns import without_ones

MAX_CHAIN = 64


class _Choice(NamedTuple):
    """A select between two chains of versions of `old`."""

    select: Instruction
    axes: Dims  # of the members
    old: Instruction
    sides: tuple[list[Instruction], list[Instruction]]


def leave_idle_members_alone(b: Editor) -> None:
    groups: dict[Members, list[Instruction]] = {}
    for select in b.live(["select"]) if any(map(has_bodies, b.live())) else ():
        if is_large(select.shape) and compact(select.operands[0])[1]:
            groups.setdefault(members_of(select.operands[0], True)[0], []).append(select)
    for selects in groups.values():
        for select in selects:
            _start_from_unmasked(b, select)
        choices = [choice for x in selects if x in b.users and (choice := _choice_of(b, x))]
        if choices and _can_take_turns(b, choices):
            first, second = changes = [_change(b, choices, side) for side in (0, 1)]
            if first.is_harmless() and second.is_harmless() and not first.steered & second.steered:
                _run_in_turn(b, choices, changes)
        for select in selects:  # They may lie on a side of a later group, as in a `switch`.
            b.origin = select.origin
            if select in b.users and (guarded := guard_updates(b, select)):
                b.replace(select, guarded)
        b.finish_edits()


def _start_from_unmasked(b: Editor, select: Instruction) -> None:
    """A gradient hands a side zeros for its idle members: select(p, loop(select(p, x, 0)), x)."""
    for side in (1, 2) if select in b.users else ():
        *steps, start = versions(select.operands[side])
        if start.opcode != "select" or start.operands[0] is not select.operands[0]:
            continue
        active, axes = members_of(select.operands[0], side == 1)
        if any(step.opcode == "get-tuple-element" for step in steps):
            if Change(b.computation, active, {(start, 3 - side): axes}).is_harmless():
                b.replace(start, start.operands[side])


def _choice_of(b: Editor, select: Instruction) -> _Choice | None:
    test, first, second = select.operands
    (source, axes), found = compact(test), since_common_version(first, second, MAX_CHAIN, True)
    if not found or axes != members_of(test, True)[1] or not is_few(source.shape.size, test.shape):
        return None
    old, steps = found[0], found[1] + found[2]
    controls = [step.operands[0] for step in steps if step.opcode == "get-tuple-element"]
    if not controls or not can_overwrite(b, old) or any(x.shape != select.shape for x in steps):
        return None
    # A predicate that comes from a side cannot be handed to it.
    if any(b.depends(source, step) for step in (*steps, *controls)):
        return None
    # Beside writes to most of the array, one select costs less than a mask on each of them.
    is_worthwhile = is_few(sum(elements_written(step) or 0 for step in steps), select.shape)
    return _Choice(select, axes, old, (found[1], found[2])) if is_worthwhile else None


def _target_of(step: Instruction) -> Use:
    """The instruction that makes a version, and the number of the operand that it changes."""
    if is_update(step):
        return step, 0
    number = operand_behind(step.operands[0], step.attrs["index"])
    assert number is not None
    return step.operands[0], number


def _can_take_turns(b: Editor, choices: list[_Choice]) -> bool:
    """Whether each version belongs to one side, and the first sides never wait for the second."""
    firsts, seconds = ([step for c in choices for step in c.sides[side]] for side in (0, 1))
    if len({*firsts, *seconds}) < len(firsts) + len(seconds):
        return False
    ends = [choice.sides[0][-1] for choice in choices if choice.sides[0]]
    return not any(b.depends(end, _target_of(step)[0]) for end in ends for step in seconds)


def _change(b: Editor, choices: list[_Choice], side: int) -> Change:
    active = members_of(choices[0].select.operands[0], side == 0)[0]
    seeds = {_target_of(step): choice.axes for choice in choices for step in choice.sides[side]}
    return Change(b.computation, active, seeds)


def _run_in_turn(b: Editor, choices: list[_Choice], changes: list[Change]) -> None:
    b.origin = choices[0].select.origin
    test = compact(choices[0].select.operands[0])[0]
    masks = test, b.op("not", test)
    for change, mask in zip(changes, masks, strict=True):
        _stop_idle_members(b, change, mask)
    for select, axes, _, _ in choices:
        # An earlier choice may have replaced versions, but each side has as many as it had.
        found = since_common_version(select.operands[1], select.operands[2], MAX_CHAIN, True)
        assert found
        current, *sides = found
        for steps, change, mask in zip(sides, changes, masks, strict=True):
            for step in steps:
                current = _confined(b, step, current, mask, axes, change)
        b.replace(select, current)


def _confined(
    b: Editor, step: Instruction, target: Instruction, mask: Instruction, axes: Dims, change: Change
) -> Instruction:
    """Make a version from `target`, changed only in the members for which the mask is true."""
    b.origin = step.origin
    maker, number = _target_of(step)
    if maker is step:
        write = write_of(b, step)
        wanted = read_at(b, write.place, b.broadcast(mask, step.shape.dims, axes))
        b.replace(step, new := masked(b, write, wanted, target).onto(b, target))
        return new
    b.set_operand(maker, number, target)
    if maker not in change.steered:
        given, index = b.pass_in(maker, mask), step.attrs["index"]
        for body in result_bodies(maker):
            inner, new = Editor(body, origin=step.origin), body.root.operands[index]
            old = inner.reshape(body.parameters[number - (maker.opcode == "case")], new.shape.dims)
            wanted = inner.broadcast(body.parameters[given], new.shape.dims, axes)
            inner.set_operand(body.root, index, inner.select(wanted, new, old))
            inner.finish_edits()
    return step


def _stop_idle_members(b: Editor, change: Change, mask: Instruction) -> None:
    """In every loop that they could steer. Its idle members might otherwise never be done."""
    for control in b.live(WITH_BODIES):
        if _holds_any(control, change.steered):
            given = b.pass_in(control, mask)
            for callee in control.called:
                inner = Editor(callee, origin=control.origin)
                _stop_idle_members(inner, change, callee.parameters[given])
                inner.finish_edits()
            if control in change.steered:
                _narrow_condition(control.attrs["condition"], change, given)
                _follow_condition(control.attrs["body"], control.attrs["condition"])


def _holds_any(inst: Instruction, loops: set[Instruction]) -> bool:
    inside = (x for callee in inst.called for x in callee.instructions if has_bodies(x))
    return inst in loops or any(_holds_any(x, loops) for x in inside)


def _narrow_condition(condition: Computation, change: Change, given: int) -> None:
    b, going = Editor(condition, origin=condition.root.origin), condition.root.operands[0]
    mask = b.broadcast(condition.parameters[given], going.shape.dims, change.axes[going])
    b.set_operand(condition.root, 0, b.op("and", going, mask))
    b.finish_edits()


def _follow_condition(body: Computation, condition: Computation) -> None:
    """Let the members advance for which the condition holds."""
    b = Editor(body, origin=body.root.origin)
    going = b.inline(condition, body.parameters).operands[0]
    going, results = b.reshape(going, without_ones(going.shape.dims)), []
    for old, select in zip(body.parameters, body.root.operands, strict=False):
        b.origin, (test, first, second) = select.origin, select.operands
        mask = b.broadcast(going, old.shape.dims, members_of(test, True)[1])
        results.append(b.select(mask, second if first is old else first, old))
    b.set_operands(body.root, results)
    b.finish_edits()
