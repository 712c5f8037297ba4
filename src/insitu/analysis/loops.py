"""The parts of a `loop` or a `case`, and a loop's counters and trip count."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from insitu.hlo import Computation, Instruction
from insitu.hlo.ops import WITH_BODIES


@dataclass(frozen=True)
class Counter:
    """An element of the state that rises by `step` while it is below `limit`."""

    index: int
    step: int
    limit: Instruction  # a constant, or an operand of the loop

    def trips(self, start: int, limit: int) -> int:
        return max(-((start - limit) // self.step), 0)


@dataclass(frozen=True)
class Progression:
    """An integer that is first + step * n in step n of `count`."""

    first: int
    step: int
    count: int

    @property
    def bounds(self) -> tuple[int, int]:
        last = self.first + self.step * (self.count - 1)
        return min(self.first, last), max(self.first, last)


def has_bodies(inst: Instruction) -> bool:
    return inst.opcode in WITH_BODIES


def control_of(x: Instruction) -> Instruction | None:
    """The loop or the case of which it is a result."""
    return x.operands[0] if x.opcode == "get-tuple-element" and has_bodies(x.operands[0]) else None


def passed_operands(control: Instruction) -> list[Instruction]:
    """Those that become the parameters of what it calls: all but a case's selector."""
    return control.operands[1:] if control.opcode == "case" else control.operands


def result_bodies(control: Instruction) -> Sequence[Computation]:
    """The computations that give its results: all but a loop's condition."""
    return [control.attrs["body"]] if control.opcode == "loop" else control.called


def usual_bodies(control: Instruction) -> Sequence[Computation]:
    """All but a branch that a pass has made for rare inputs."""
    return control.called[:1] if control.attrs.get("made_for") == "fallback" else control.called


def state_size(loop: Instruction) -> int:
    return len(loop.shape.elements)


def integer_value(inst: Instruction) -> int | None:
    is_integer = inst.opcode == "constant" and inst.shape.dtype.is_integer and not inst.shape.rank
    return int(inst.literal) if is_integer else None


def step_of(loop: Instruction, index: int) -> int | None:
    """The constant that each iteration adds to an element of the state, if there is one."""
    body = loop.attrs["body"]
    following = body.root.operands[index]
    if following.opcode == "add" and following.operands[0] is body.parameters[index]:
        return integer_value(following.operands[1])
    return None


def bounding_counters(loop: Instruction) -> list[Counter | None]:
    """For each test that must hold for a loop to go on, its counter if it has one."""
    tests, counters = [loop.attrs["condition"].root], []
    for test in tests:
        if test.opcode == "and":
            tests += [operand for operand in test.operands if operand not in tests]
        else:
            counters.append(_counter(loop, test))
    return counters


def _counter(loop: Instruction, test: Instruction) -> Counter | None:
    body = loop.attrs["body"]
    if test.opcode != "compare" or test.attrs["direction"] != "LT":
        return None
    variable, limit = test.operands
    if variable.opcode != "parameter" or variable.attrs["number"] >= state_size(loop):
        return None
    index = variable.attrs["number"]
    step = step_of(loop, index)
    if limit.opcode == "parameter":
        n = limit.attrs["number"]
        if n < state_size(loop) and body.root.operands[n] is not body.parameters[n]:
            return None
        limit = loop.operands[n]
    elif limit.opcode != "constant":
        return None
    if step is None or step < 1:
        return None
    # A longer step could jump past the type's greatest value and wrap around.
    greatest, bound = limit.shape.dtype.limits[1], integer_value(limit)
    wraps = (greatest if bound is None else bound) - 1 + step > greatest
    return None if wraps else Counter(index, step, limit)


def trip_count(loop: Instruction) -> int | None:
    """How often the body runs, if that is known in advance."""
    counter = _counter(loop, loop.attrs["condition"].root) if loop.opcode == "loop" else None
    if counter is None:
        return None
    start, limit = integer_value(loop.operands[counter.index]), integer_value(counter.limit)
    if start is None or limit is None:
        return None
    return counter.trips(start, limit)


def progressions(loop: Instruction, trips: int) -> dict[Instruction, Progression]:
    """The body's integers that rise or fall by a known amount in each step, and never wrap."""
    body, found = loop.attrs["body"], dict[Instruction, Progression]()
    for inst in body.instructions:
        first = step = None
        given = [found.get(operand) for operand in inst.operands]
        if inst.opcode == "constant":
            first, step = integer_value(inst), 0
        elif inst.opcode == "parameter" and (n := inst.attrs["number"]) < state_size(loop):
            first, step = integer_value(loop.operands[n]), step_of(loop, n)
        elif inst.opcode in _LINEAR and inst.shape.dtype.is_integer and all(given):
            rule, terms = _LINEAR[inst.opcode], list(filter(None, given))
            if inst.opcode != "multiply" or not all(term.step for term in terms):
                first = rule(*(term.first for term in terms))
                step = rule(*(term.first + term.step for term in terms)) - first
        if first is not None and step is not None:
            low, high = (progression := Progression(first, step, trips)).bounds
            if inst.shape.dtype.limits[0] <= low and high <= inst.shape.dtype.limits[1]:
                found[inst] = progression
    return found


_LINEAR: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "convert": int,
}
