"""Makes known in advance where a counted loop or a case updates an array.

It logs its places, and what a second loop or case needs to make its updates or to undo them. That
second one can then run on any array, as an update at those places.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from insitu.analysis.loops import passed_operands, result_bodies, state_size, trip_count
from insitu.analysis.registers import is_large
from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.builder import Values, build
from insitu.hlo.ir import in_order
from insitu.hlo.ops import FILLS, UPDATES, has_effect
from insitu.passes.editor import Editor
from insitu.passes.in_place.chains import (
    can_overwrite,
    is_needed_after,
    kept_arrays,
    operand_behind,
    reads_little,
    uses,
    versions,
)
from insitu.passes.in_place.places import Place, is_few, is_update, place_of, written_size
from insitu.passes.patterns import without_reshapes


class _Code(NamedTuple):
    """What makes `last` from `first` in one body, and all the places at which it touches them."""

    b: Editor
    first: Instruction
    last: Instruction
    places: list[Place]


Confined = dict[Instruction, list[Place]]  # results of replays, which touch only these places


def steps_inside(result: Instruction) -> list[list[Instruction]]:
    """For each body, the versions of an array that a control makes: the last one first."""
    bodies = result_bodies(result.operands[0])
    return [list(versions(body.root.operands[result.attrs["index"]])) for body in bodies]


def can_replay(result: Instruction) -> bool:
    """Whether nothing else depends on the array, and its elements steer no index and no loop."""
    control = result.operands[0]
    for body, steps in zip(result_bodies(control), steps_inside(result), strict=True):
        b, derived = Editor(body), _derived(body, steps[-1])
        if sum(x in derived for x in body.root.operands) > 1 or any(map(has_effect, derived)):
            return False
        makers = {x.operands[0] if x.opcode == "get-tuple-element" else x for x in steps}
        for user, view in (use for step in steps for use in uses(b, step)):
            is_access = is_update(user) or reads_little(user, view)
            starts = user.operands[1 + (user.opcode == "dynamic-update-slice") :][
                : 1 if user.opcode == "scatter" else None
            ]
            if user is not body.root and not (user in makers or reads_little(user, view)):
                return False
            if is_access and not derived.keys().isdisjoint(starts):
                return False
        for inner in (x for x in steps if x.opcode == "get-tuple-element"):
            if sum(x in derived for x in inner.operands[0].operands) > 1 or not can_replay(inner):
                return False
    test = control.attrs.get("condition")
    return not test or not test.users()[test.parameters[result.attrs["index"]]]


def _derived(body: Computation, first: Instruction) -> dict[Instruction, None]:
    found = {first: None}
    for inst in body.instructions:
        if inst.opcode == "get-tuple-element" and inst.operands[0].opcode in ("loop", "case"):
            number = operand_behind(inst.operands[0], inst.attrs["index"])
            sources = [] if number is None else [inst.operands[0].operands[number]]
        else:
            sources = inst.operands
        if inst is not body.root and not found.keys().isdisjoint(sources):
            found[inst] = None
    return found


def replayed(b: Editor, result: Instruction, confined: Confined) -> Instruction:
    """Replace a result by that of a replay. The control is left with the rest of its work."""
    control, index, codes = result.operands[0], result.attrs["index"], []
    number = operand_behind(control, index)
    assert number is not None
    for body, steps in zip(result_bodies(control), steps_inside(result), strict=True):
        inner, known = Editor(body, origin=result.origin), Confined()
        for step in (x for x in reversed(steps) if x.opcode == "get-tuple-element"):
            replayed(inner, step, known)
        inner.finish_edits()
        chain = list(versions(body.root.operands[index]))
        touching = (
            user
            for x in chain
            for user, view in uses(inner, x)
            if is_update(user) or reads_little(user, view)
        )
        places = [
            *(place_of(inner, x) for x in touching),
            *(p for each in known.values() for p in each),
        ]
        codes.append(_Code(inner, chain[-1], chain[0], places))
    new = _again(b, control, codes, control.operands[number], confined, backwards=False)
    for code in codes:
        inner = Editor(code.b.computation, origin=result.origin)
        inner.set_operand(
            inner.computation.root, index, inner.reshape(code.first, result.shape.dims)
        )
        inner.finish_edits()
    b.set_operand(control, number, b.op("undefined", shape=control.operands[number].shape))
    b.replace(result, new)
    return new


def undone(
    b: Editor, steps: Iterable[Instruction], array: Instruction, confined: Confined
) -> list[Instruction]:
    """What an array was before each of the steps that made it, which come latest first."""
    found = []
    for step in steps:
        if is_update(step):
            place = place_of(b, step)
            array = place.put(b, b.reshape(array, place.whole), place.take(b, step.operands[0]))
        elif step.opcode == "get-tuple-element":
            codes = []
            for body, chain in zip(
                result_bodies(step.operands[0]), steps_inside(step), strict=True
            ):
                inner, known = Editor(body, origin=step.origin), Confined()
                blank = inner.op("undefined", shape=chain[0].shape)
                last = inner.reshape(
                    [blank, *undone(inner, chain[:-1], blank, known)][-1], step.shape.dims
                )
                inner.finish_edits()
                places = [place_of(inner, x) for x in chain if is_update(x)]
                codes.append(
                    _Code(inner, blank, last, places + [p for each in known.values() for p in each])
                )
            array = _again(
                b,
                step.operands[0],
                codes,
                b.reshape(array, step.shape.dims),
                confined,
                backwards=True,
            )
        found.append(array)
    return found


def undo_trial_updates(b: Editor) -> None:
    """Where a version is made only to be read whole, another starts from it, with that undone."""
    for update in (x for x in b.live(UPDATES) if is_update(x) and is_large(x.shape)):
        old = without_reshapes(update.operands[0])
        steps = _updates_from(b, old, update)
        if not steps or not is_few(sum(map(written_size, steps)), old.shape):
            continue
        trial = steps[-1]
        is_read_whole = any(not reads_little(user, view) for user, view in uses(b, trial))
        if is_read_whole and can_overwrite(b, old) and trial not in kept_arrays(b):
            if not is_needed_after(b, trial, update) and not b.depends(trial, update):
                read_from(b, [update], {old: undone(b, steps[::-1], trial, {})[-1]})


def _updates_from(b: Editor, x: Instruction, other_than: Instruction) -> list[Instruction]:
    steps = [x]
    for step in steps:
        users = (user for user, view in uses(b, step) if user.operands[0] is view)
        steps += [user for user in users if is_update(user) and user is not other_than][:1]
    return steps[1:]


def read_from(
    b: Editor, users: Sequence[Instruction], equal: Mapping[Instruction, Instruction]
) -> None:
    others = {without_reshapes(x): y for x, y in equal.items()}
    for user in (x for x in users if x in b.users and x.opcode != "reshape"):
        for n, x in enumerate(user.operands):
            if (other := others.get(without_reshapes(x))) and not b.depends(other, user):
                b.set_operand(user, n, b.reshape(other, x.shape.dims))


def _again(
    b: Editor,
    control: Instruction,
    codes: Sequence[_Code],
    array: Instruction,
    confined: Confined,
    backwards: bool,
) -> Instruction:
    """Run the code of each step, or of the branch that was taken, on an array."""
    trips = trip_count(control) if control.opcode == "loop" else None
    given, places, makers = list[Instruction](), list[Place](), []
    for code in codes:
        body, (work, inputs) = code.b.computation, code_between(code.first, code.last)
        fixed = list(zip(body.parameters, passed_operands(control), strict=True))
        outside = dict(fixed[state_size(control) if trips else 0 :])
        starts = [[p.start(code.b, axis) for axis in range(len(p.whole))] for p in code.places]
        wanted = [
            *(x for x in inputs if x not in outside),
            *(x for each in starts for x in each if x),
        ]
        logs = b.log(control, trips, wanted) if trips else b.hand_out(control, body, wanted)
        for place, each in zip(code.places, starts, strict=True):
            places.append(
                _in_all_steps(b, replace(place, starts=tuple(x and logs[x] for x in each)), trips)
            )
        rows = {x: x not in outside and bool(trips) for x in inputs}
        makers.append(partial(_cloned, work, code.first, rows, len(given)))
        given += (outside.get(x) or logs[x] for x in inputs)
    if trips:

        def step(c: Builder, xs: Values) -> Values:
            row = c.op("subtract", c.index(trips - 1), xs[0]) if backwards else xs[0]
            return [c.op("add", xs[0], c.index(1)), makers[0](c, xs[1:], row)]

        new = b.loop(
            [b.index(0), array], given, lambda c, xs: c.compare("LT", xs[0], c.index(trips)), step
        )[1]
    else:
        shapes = [x.shape for x in (array, *given)]
        branches = tuple(
            build(shapes, partial(_branch, make), "replay", b.origin) for make in makers
        )
        new = b.element(
            b.op("case", control.operands[0], array, *given, branch_computations=branches), 0
        )
    confined[new] = list(dict.fromkeys(places))
    return new


def code_between(first: Instruction, last: Instruction) -> tuple[Values, Values]:
    """What makes one array from another, with its fills, and the other values that this takes."""
    own, everything = {first}, in_order([last], lambda x: x.operands)
    for x in everything:
        if not own.isdisjoint(x.operands):
            own.add(x)
    own.update(x for x in everything if x.opcode in FILLS)
    work = in_order([last], lambda x: [y for y in x.operands if y in own and x is not first])
    inputs = (y for x in work if x is not first for y in x.operands if y not in own)
    return work, list(dict.fromkeys(inputs))


def _branch(make: Callable[..., Instruction], b: Builder, given: Values) -> Instruction:
    return b.op("tuple", make(b, given, None))


def _cloned(
    work: Values,
    first: Instruction,
    inputs: dict[Instruction, bool],
    offset: int,
    b: Builder,
    given: Values,
    row: Instruction | None,
) -> Instruction:
    local = {first: b.reshape(given[0], first.shape.dims)}
    for (x, is_logged), value in zip(inputs.items(), given[1 + offset :], strict=False):
        local[x] = b.row(value, row) if is_logged and row else value
    b.clone_all(work, local)
    return b.reshape(local[work[-1]], given[0].shape.dims)


def _in_all_steps(b: Editor, logged: Place, trips: int | None) -> Place:
    """One list of boxes, from starts that have a row for each step."""
    if not trips:
        return logged
    batch, order = (*logged.batch[:-1], trips * logged.boxes), (*range(1, len(logged.batch) + 1), 0)
    starts = tuple(log and b.reshape(b.transpose(log, order), batch) for log in logged.starts)
    return replace(logged, starts=starts, batch=batch)
