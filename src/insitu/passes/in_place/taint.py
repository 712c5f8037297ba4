"""Proves that changing some members of a batch changes no result.

`vmap` runs both sides of a branch on every member, and selects afterwards. So what a side does for
the members that do not take it is *idle*: it may be anything, provided that it reaches no other
member and that a select drops it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from insitu.analysis.axes import axis_in_result
from insitu.analysis.combiners import plain_opcode
from insitu.analysis.loops import has_bodies, passed_operands, result_bodies, state_size
from insitu.hlo import Computation, Instruction
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import Dims
from insitu.passes.in_place.selectors import Selector
from insitu.passes.patterns import real_axes, splat_value
from insitu.passes.rewrite import value_key

Use = tuple[Instruction, int]  # an instruction, and the number of one of its operands or results


class Members(NamedTuple):
    """Those for which an array has one of some values."""

    array: Instruction
    values: frozenset[int]


def members_of(test: Instruction, outcome: bool) -> tuple[Members, Dims]:
    """The members for which a predicate has this outcome, and its axes that tell them apart."""
    selector = Selector.behind(test)
    values = frozenset(n for n in selector.numbers() if selector.result(test, n) == outcome)
    axes = tuple(selector.axes[axis] for axis in real_axes(selector.array.shape.dims))
    return Members(selector.array, values), axes


class _EscapeError(Exception):
    """The change may reach a member that is not idle, a result or an effect."""


class Change:
    """How far it spreads when some operands, `seeds`, change in all but the `active` members."""

    def __init__(self, computation: Computation, active: Members, seeds: Mapping[Use, Dims]):
        self.computation, self.active, self.seeds = computation, active, seeds
        self.axes: dict[Instruction | Use, Dims] = {}  # of the members, in each changed array
        self.steered: set[Instruction] = set()  # the loops whose conditions it changes

    def is_harmless(self) -> bool:
        try:
            count = -1
            while count < len(self.axes):  # A loop hands it from one step to the next.
                count = len(self.axes)
                self._follow(self.computation)
        except _EscapeError:
            return False
        return self.axes.keys().isdisjoint(self.computation.root.operands)

    def _note(self, changed: Instruction | Use, axes: Dims | None) -> None:
        if axes is not None and self.axes.setdefault(changed, axes) != axes:
            raise _EscapeError

    def _given(self, inst: Instruction, number: int) -> Dims | None:
        seeded = self.seeds.get((inst, number))
        axes = self.axes.get(inst.operands[number], seeded)
        if seeded not in (None, axes):
            raise _EscapeError
        return axes

    def _follow(self, computation: Computation) -> None:
        for inst in computation.instructions:
            if has_bodies(inst):
                self._enter(inst)
            elif inst.opcode == "get-tuple-element":
                whole = inst.operands[0]
                self._note(inst, self.axes.get((whole, inst.attrs["index"]), self.axes.get(whole)))
            elif inst is not computation.root:
                for number in range(len(inst.operands)):
                    if (axes := self._given(inst, number)) and not self._drops(inst, number, axes):
                        self._note(inst, _carried_over(inst, number, axes))

    def _drops(self, inst: Instruction, number: int, axes: Dims) -> bool:
        """Whether this is a side of a select that only active members take."""
        if inst.opcode != "select" or number == 0:
            return False
        takers, along = members_of(inst.operands[0], number == 1)
        is_related = takers.array is self.active.array and along == axes
        return is_related and takers.values <= self.active.values

    def _enter(self, control: Instruction) -> None:
        is_loop = control.opcode == "loop"
        for number in range(len(passed_operands(control))):
            axes = self._given(control, number + (not is_loop))  # A selector comes first.
            if is_loop and number < state_size(control):
                self._note((control, number), axes)
                axes = self.axes.get((control, number))
            for callee in control.called:
                self._note(callee.parameters[number], axes)
        for callee in control.called:
            self._follow(callee)
        for body in result_bodies(control):
            for index, result in enumerate(body.root.operands):
                self._note((control, index), self.axes.get(result))
        if is_loop and not self.axes.keys().isdisjoint(control.attrs["condition"].root.operands):
            self._steer(control)

    def _steer(self, loop: Instruction) -> None:
        """Each member may take another number of steps, if it stands still once it is done."""
        if loop not in self.steered and (has_effect(loop) or not _stops_each_member(loop)):
            raise _EscapeError
        self.steered.add(loop)


def _carried_over(inst: Instruction, number: int, axes: Dims) -> Dims:
    moved = [axis_in_result(inst, number, axis) for axis in axes]
    if None in moved:
        raise _EscapeError
    return tuple(axis for axis in moved if axis is not None)


def _stops_each_member(loop: Instruction) -> bool:
    """Whether it is what `vmap` makes of a loop: `while any(p): state = where(p, next, state)`."""
    condition, body = loop.attrs["condition"], loop.attrs["body"]
    test = condition.root
    if test.opcode != "reduce" or plain_opcode(test.attrs["to_apply"]) != "or":
        return False
    going, same = members_of(test.operands[0], True)[0], _representatives(condition, body)
    if splat_value(test.operands[1]) != 0 or going.array.shape.dims != test.operands[0].shape.dims:
        return False
    for old, new in zip(body.parameters, body.root.operands, strict=False):
        if new.opcode != "select" or old not in new.operands[1:]:
            return False
        moving = members_of(new.operands[0], new.operands[2] is old)[0]
        if same[moving.array] is not same[going.array] or moving.values != going.values:
            return False
    return True


def _representatives(*computations: Computation) -> dict[Instruction, Instruction]:
    """One instruction for all that give the same value, if the parameters are the same."""
    known: dict[Hashable, Instruction] = {}
    same: dict[Instruction, Instruction] = {}
    for computation in computations:
        for inst in computation.instructions:
            twin = replace(inst, operands=[same[operand] for operand in inst.operands])
            same[inst] = known.setdefault(value_key(twin), twin)
    return same
