"""Proves that changing the inactive part of a batch changes no result.

`vmap` runs both sides of a branch on the whole batch, and selects afterwards. So what a side does
where it is not taken may be anything, provided that it stays there and that a select drops it.
"""

from __future__ import annotations

from collections.abc import Mapping

from insitu.analysis.axes import axis_in_result
from insitu.analysis.combiners import plain_opcode
from insitu.analysis.loops import has_bodies, passed_operands, result_bodies, state_size
from insitu.hlo import Computation, Instruction
from insitu.hlo.algebra import Expr, any_index, implies
from insitu.hlo.ir import in_order
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import Dims
from insitu.passes.editor import Editor
from insitu.passes.patterns import splat_value
from insitu.passes.tidy import compact

Operand = tuple[Instruction, int]  # an instruction, and the number of an operand or a result


def batch_axes(test: Instruction) -> Dims:
    return tuple(axis for axis in compact(test)[1] if test.shape.dims[axis] != 1)


def _element(b: Editor, test: Instruction, axes: Dims) -> Expr:
    """With variables for the batch's axes that are the same wherever those lie."""
    dims = test.shape.dims
    own = dict(zip(axes, any_index(tuple(dims[axis] for axis in axes), "batch"), strict=True))
    return b.summaries.exact.element(test, tuple(own.get(*x) for x in enumerate(any_index(dims))))


def takers(b: Editor, select: Instruction, side: int, axes: Dims) -> Expr:
    """Where in a batch a select takes its operand 1 or 2."""
    test = _element(b, select.operands[0], axes)
    return test if side == 1 else ~test


class _EscapeError(Exception):
    """The change may reach an active part of the batch, a result or an effect."""


class Taint:
    """How far it spreads when some operands, `seeds`, change wherever they are not `active`."""

    def __init__(self, b: Editor, active: Expr, seeds: Mapping[Operand, Dims]) -> None:
        self.b, self.active, self.seeds = b, active, seeds
        self.axes: dict[Instruction | Operand, Dims] = {}  # of the batch, in each changed array
        self.steered: set[Instruction] = set()  # the loops whose conditions it changes

    def is_harmless(self) -> bool:
        try:
            count = -1
            while count < len(self.axes):  # A loop hands it from one step to the next.
                count = len(self.axes)
                self._follow(self.b.computation)
        except _EscapeError:
            return False
        return self.axes.keys().isdisjoint(self.b.computation.root.operands)

    def _note(self, changed: Instruction | Operand, axes: Dims | None) -> None:
        if axes is not None and self.axes.setdefault(changed, axes) != axes:
            raise _EscapeError

    def _given(self, inst: Instruction, number: int) -> Dims | None:
        seeded = self.seeds.get((inst, number))
        if seeded not in (None, axes := self.axes.get(inst.operands[number], seeded)):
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
                    if axes := self._given(inst, number):
                        self._pass_on(inst, number, axes)

    def _pass_on(self, inst: Instruction, number: int, axes: Dims) -> None:
        is_side = inst.opcode == "select" and number > 0
        if not (is_side and implies(takers(self.b, inst, number, axes), self.active)):
            moved = (axis_in_result(inst, number, axis) for axis in axes)
            self._note(inst, found := tuple(axis for axis in moved if axis is not None))
            if len(found) < len(axes):
                raise _EscapeError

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
        """Each part of a batch may take another number of steps, if it stands still once done."""
        if loop not in self.steered and (has_effect(loop) or not _is_batched(self.b, loop)):
            raise _EscapeError
        self.steered.add(loop)


def _is_batched(outer: Editor, loop: Instruction) -> bool:
    """Whether it is what `vmap` makes of a loop: `while any(p): state = where(p, next, state)`."""
    condition, body = loop.attrs["condition"], loop.attrs["body"]
    test, state = condition.root, list(zip(body.parameters, body.root.operands, strict=False))
    if test.opcode != "reduce" or plain_opcode(test.attrs["to_apply"]) != "or":
        return False
    if any(new.opcode != "select" or old not in new.operands[1:] for old, new in state):
        return False
    # In their copies, equal work on the same parameters is one instruction.
    b, tests = outer.inside(body), [test.operands[0], *(new.operands[0] for _, new in state)]
    same = dict(zip(condition.parameters + body.parameters, body.parameters * 2, strict=True))
    b.clone_all(in_order(tests, lambda x: x.operands), same)
    going, *moving = (_element(b, same[x], batch_axes(x)) for x in tests)
    pairs = zip(moving, state, strict=True)
    is_alike = all(x == (going if new.operands[2] is old else ~going) for x, (old, new) in pairs)
    return is_alike and splat_value(test.operands[1]) == 0
