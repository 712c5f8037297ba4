"""Rebuilds a computation on a batch for fewer members, if they do not affect each other."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from insitu.analysis.axes import axis_in_result
from insitu.analysis.combiners import plain_opcode
from insitu.analysis.loops import control_of, has_bodies, passed_operands, result_bodies, state_size
from insitu.hlo import Computation, Instruction, Shape
from insitu.hlo.attributes import Range
from insitu.hlo.ir import with_callees
from insitu.hlo.lapack import LapackCall
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import tuple_shape
from insitu.passes.patterns import splat_value
from insitu.passes.tidy import value_key

Axis = int | None  # along which the members lie, or None in a value that they all share


class Entangled(Exception):
    """One member may depend on another."""


def mask_of(select: Instruction) -> tuple[Instruction, int] | None:
    """The vector that chooses, and the axis that it lies along."""
    if select.opcode != "select":
        return None
    test, axes = select.operands[0], tuple(range(select.shape.rank))
    if test.opcode == "broadcast":
        test, axes = test.operands[0], test.attrs["dimensions"]
    return (test, axes[0]) if len(axes) == 1 and test.opcode != "constant" else None


def state_axes(loop: Instruction) -> list[int] | None:
    """Of what `vmap` makes of a loop: `while any(going): state = where(going, next, state)`."""
    condition, body = loop.attrs["condition"], loop.attrs["body"]
    test = condition.root
    if test.opcode != "reduce" or plain_opcode(test.attrs["to_apply"]) != "or":
        return None
    if splat_value(test.operands[1]) != 0:
        return None
    known: dict[Hashable, Instruction] = {}
    same: dict[Instruction, Instruction] = {}
    for inst in (*condition.instructions, *body.instructions):
        twin = replace(inst, operands=[same[operand] for operand in inst.operands])
        same[inst] = known.setdefault(value_key(twin), twin)
    axes = []
    for old, new in zip(body.parameters, body.root.operands, strict=False):
        mask = mask_of(new)
        if not mask or new.operands[2] is not old or same[mask[0]] is not same[test.operands[0]]:
            return None
        axes.append(mask[1])
    return axes


class Members:
    """Finds the members' axis in each value, from the results back to the parameters."""

    def __init__(self) -> None:
        self.axes: dict[Instruction, Axis] = {}
        self._caller: dict[Instruction, Instruction] = {}  # of each parameter of an inner body
        self._pending: list[Instruction] = []
        self._loops: list[Instruction] = []

    def follow(self, values: Sequence[Instruction], axes: Sequence[Axis]) -> None:
        for value, axis in zip(values, axes, strict=True):
            self._need(value, axis)
        while self._pending or self._loops:
            if self._pending:
                self._visit(self._pending.pop())
            else:
                self._visit_condition(self._loops.pop())
        for control in set(self._caller.values()):  # A dead result would keep its old shape.
            if any(
                x not in self.axes for body in result_bodies(control) for x in body.root.operands
            ):
                raise Entangled

    def _need(self, inst: Instruction, axis: Axis) -> None:
        if inst not in self.axes:
            self._pending.append(inst)
        if self.axes.setdefault(inst, axis) != axis or has_effect(inst):
            raise Entangled

    def _visit(self, inst: Instruction) -> None:
        axis = self.axes[inst]
        if control_of(inst):
            self._need(inst.operands[0], None)
            self._need_result(inst.operands[0], inst.attrs["index"], axis)
        elif has_bodies(inst):
            self._caller |= {x: inst for callee in inst.called for x in callee.parameters}
            if inst.opcode == "loop":
                self._loops.append(inst)
            else:
                self._need(inst.operands[0], None)
        elif inst.opcode == "parameter":
            if control := self._caller.get(inst):
                number = inst.attrs["number"]
                self._need(passed_operands(control)[number], axis)
                if control.opcode == "loop" and number < state_size(control):
                    self._need_result(control, number, axis)
        else:
            for operand, its in zip(inst.operands, _operand_axes(inst, axis), strict=True):
                self._need(operand, its)

    def _need_result(self, control: Instruction, index: int, axis: Axis) -> None:
        self._caller |= {x: control for callee in control.called for x in callee.parameters}
        for body in result_bodies(control):
            self._need(body.root.operands[index], axis)
            if control.opcode == "loop":
                self._need(body.parameters[index], axis)

    def _visit_condition(self, loop: Instruction) -> None:
        """Members that stand still once they are done need not wait for the others."""
        test, axes = loop.attrs["condition"].root, state_axes(loop) or ()
        found = map(self.axes.get, loop.attrs["body"].parameters)
        if any(axis == its for axis, its in zip(axes, found, strict=False)):
            for index, axis in enumerate(axes):
                self._need_result(loop, index, axis)
            self._need(test.operands[0], 0)
        else:
            self._need(test, None)

    def narrowed(self, computation: Computation, count: int) -> Computation:
        """The same for so many members."""
        new: dict[Instruction, Instruction] = {}
        for inst in computation.instructions:
            operands = [new[operand] for operand in inst.operands]
            new[inst] = self._narrowed(replace(inst, operands=operands), inst, count)
        parameters = [new[x] for x in computation.parameters]
        return Computation(computation.name, parameters, [*new.values()], new[computation.root])

    def _narrowed(self, inst: Instruction, old: Instruction, count: int) -> Instruction:
        axis, attrs = self.axes.get(old), inst.attrs.copy()
        inst.attrs = attrs
        if inst.opcode == "parameter" and (control := self._caller.get(old)):
            axis = self.axes.get(passed_operands(control)[attrs["number"]])
        if has_bodies(inst):
            callees = [self.narrowed(callee, count) for callee in old.called]
            inst.attrs = with_callees(
                attrs, dict(zip(old.called, callees, strict=True)).__getitem__
            )
            inst.shape = result_bodies(inst)[0].root.shape
        elif inst.opcode == "tuple":
            inst.shape = tuple_shape(x.shape for x in inst.operands)
        elif axis is not None:
            inst.shape = _resized(inst.shape, axis, count)
            if inst.opcode == "slice":
                attrs["slice"] = (
                    *attrs["slice"][:axis],
                    Range(0, count),
                    *attrs["slice"][axis + 1 :],
                )
            elif inst.opcode == "dynamic-slice":
                attrs["dynamic_slice_sizes"] = inst.shape.dims
            elif inst.opcode == "gather":
                attrs["slice_sizes"] = tuple(
                    map(min, attrs["slice_sizes"], inst.operands[0].shape.dims)
                )
        return inst


def _resized(shape: Shape, axis: int, count: int) -> Shape:
    if shape.is_tuple:
        return tuple_shape(x.resized(axis, count) for x in shape.elements)
    return shape.resized(axis, count)


def _operand_axes(inst: Instruction, axis: Axis) -> list[Axis]:
    if axis is None or inst.opcode == "get-tuple-element":
        return [axis] * len(inst.operands)
    if inst.opcode == "custom-call" and (call := LapackCall.of(inst)) and axis < len(call.batch):
        return [axis] * len(inst.operands)
    found = [
        next((n for n in range(x.shape.rank) if axis_in_result(inst, number, n) == axis), None)
        for number, x in enumerate(inst.operands)
    ]
    has_axis = [n is not None for n, x in zip(found, inst.operands, strict=True) if x.shape.rank]
    match inst.opcode:
        case "broadcast" | "undefined":
            is_apart = True
        case "iota":
            is_apart = inst.attrs["iota_dimension"] != axis
        case "dot" | "gather":
            is_apart = any(has_axis)
        case "scatter":  # Its indices may be shared.
            is_apart = found[-1] is not None
        case _:
            is_apart = bool(has_axis) and all(has_axis)
    if not is_apart:
        raise Entangled
    return found
