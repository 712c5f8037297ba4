"""Edits one computation where it stands, knowing who uses each instruction.

Whether an array can be changed in place depends on all its other uses, which the rules of
`passes.rewrite` cannot see. An instruction that an `Editor` builds joins the computation only
when a replacement refers to it, so a rule is free to build something and then give up.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Unpack

from insitu.analysis.access import keeps_position
from insitu.analysis.loops import passed_operands, state_size
from insitu.analysis.summaries import Summaries
from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.algebra import Bounds
from insitu.hlo.attributes import Attributes
from insitu.hlo.builder import with_own_bodies
from insitu.hlo.ir import Origin, in_order
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import Dims, Shape, tuple_shape
from insitu.passes.rewrite import value_key


def compact(x: Instruction) -> tuple[Instruction, Dims]:
    """What an array is a broadcast of, and the axes along which it varies."""
    if x.opcode == "broadcast" and list(x.attrs["dimensions"]) == sorted(x.attrs["dimensions"]):
        return x.operands[0], x.attrs["dimensions"]
    return x, tuple(range(x.shape.rank))


class Editor(Builder):
    """`owned` are the parameters that the computation may overwrite."""

    def __init__(
        self,
        computation: Computation,
        owned: Collection[Instruction] = (),
        origin: Origin | None = None,
        ranges: Mapping[Instruction, Bounds] | None = None,
        caller: Instruction | None = None,
    ) -> None:
        super().__init__(origin)
        self.computation, self.owned, self.caller = computation, owned, caller
        self.has_edited = self._is_unordered = False
        self.users = computation.users()
        self.summaries = Summaries(ranges or {})
        self._known: dict[Hashable, Instruction] = {}

    def add(self, inst: Instruction) -> Instruction:
        if inst.opcode == "convert" and inst.shape == inst.operands[0].shape:
            return inst.operands[0]
        key = value_key(inst)
        if key not in self._known or self._known[key].operands != inst.operands:
            self._known[key] = inst
        return self._known[key]

    def broadcast(
        self, x: Instruction, dims: Iterable[int], axes: Iterable[int] = ()
    ) -> Instruction:
        (source, inner), outer = compact(x), tuple(axes)
        return super().broadcast(source, dims, (outer[axis] for axis in inner))

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        if x.opcode == "broadcast" and not x.attrs["dimensions"]:
            return self.broadcast(x.operands[0], dims)
        return super().reshape(x.operands[0] if x.opcode == "reshape" else x, dims)

    def transpose(self, x: Instruction, axes: Iterable[int]) -> Instruction:
        axes = tuple(axes)
        if x.opcode == "transpose":
            x, axes = x.operands[0], tuple(x.attrs["dimensions"][axis] for axis in axes)
        return x if list(axes) == sorted(axes) else super().transpose(x, axes)

    def concatenate(self, parts: Sequence[Instruction], axis: int) -> Instruction:
        return parts[0] if len(parts) == 1 else super().concatenate(parts, axis)

    def slice_axis(self, x: Instruction, axis: int, start: int, limit: int) -> Instruction:
        is_all = limit - start == x.shape.dims[axis]
        return x if is_all else super().slice_axis(x, axis, start, limit)

    def narrow(self, x: Instruction, axes: Sequence[int]) -> Instruction:
        """The array with only these axes, which must include all along which it varies."""
        source, varying = compact(x)
        return self.broadcast(source, (x.shape.dims[a] for a in axes), map(axes.index, varying))

    def map(
        self,
        opcode: str,
        *operands: Instruction,
        shape: Shape | None = None,
        **attrs: Unpack[Attributes],
    ) -> Instruction:
        """An elementwise operation that computes each distinct element once."""
        axes = sorted({axis for x in operands for axis in compact(x)[1]})
        result = self.op(opcode, *(self.narrow(x, axes) for x in operands), shape=shape, **attrs)
        return self.broadcast(result, operands[0].shape.dims, axes)

    def live(self, opcodes: Collection[str] = (), backwards: bool = False) -> Iterable[Instruction]:
        """The instructions that were there when the computation was last put in order."""
        instructions = self.computation.instructions
        for inst in reversed(instructions) if backwards else instructions:
            if (not opcodes or inst.opcode in opcodes) and inst in self.users:
                self.origin = inst.origin
                yield inst

    def replace(self, old: Instruction, new: Instruction) -> None:
        assert old.shape == new.shape, f"{old} became {new}"
        users, self.users[old] = self.users[old], []
        for user in users:
            user.operands = [new if operand is old else operand for operand in user.operands]
        if old is self.computation.root:
            self.computation.root = new
        self._attach(new)
        self.users[new] += users
        self._release(old)

    def set_operands(self, inst: Instruction, operands: Sequence[Instruction]) -> None:
        old, inst.operands = inst.operands, list(operands)
        for operand in operands:
            self._attach(operand)
            self.users[operand].append(inst)
        for operand in old:
            self.users[operand].remove(inst)
        for operand in old:
            self._release(operand)

    def set_operand(self, inst: Instruction, number: int, operand: Instruction) -> None:
        self.set_operands(inst, [*inst.operands[:number], operand, *inst.operands[number + 1 :]])

    def attach(self, *values: Instruction) -> None:
        """Make new instructions part of the computation, before anything uses them."""
        for value in values:
            self._attach(value)

    def _attach(self, top: Instruction) -> None:
        self.has_edited = self._is_unordered = True
        pending = [] if top in self.users else [top]
        self.users.setdefault(top, [])
        while pending:
            inst = pending.pop()
            for operand in inst.operands:
                if operand not in self.users:
                    pending.append(operand)
                self.users.setdefault(operand, []).append(inst)

    def _release(self, top: Instruction) -> None:
        pending = [top]
        while pending:
            inst = pending.pop()
            stays = inst.opcode == "parameter" or inst is self.computation.root
            if self.users.get(inst) == [] and not stays and not has_effect(inst):
                del self.users[inst]
                for operand in inst.operands:
                    self.users[operand].remove(inst)
                pending += inst.operands

    @cached_property
    def _effect_before(self) -> dict[Instruction, Instruction]:
        effects = filter(has_effect, self.computation.instructions)
        return {later: earlier for earlier, later in pairwise(effects)}

    def _needs(self, inst: Instruction) -> list[Instruction]:
        earlier = self._effect_before.get(inst)
        return [*inst.operands, earlier] if earlier else inst.operands

    @cached_property
    def position(self) -> dict[Instruction, int]:
        """Where each instruction was when the computation was last put in order."""
        return {inst: n for n, inst in enumerate(self.computation.instructions)}

    def depends(self, inst: Instruction, on: Instruction) -> bool:
        """Whether one instruction has to wait for another."""
        seen, pending = {inst}, [inst]
        while pending and on not in seen:
            found = [x for x in self._needs(pending.pop()) if x not in seen]
            seen.update(found)
            if not self._is_unordered:
                first = self.position.get(on, -1)
                found = [x for x in found if self.position.get(x, math.inf) > first]
            pending += found
        return on in seen

    def finish_edits(self) -> None:
        """Put the computation in order again."""
        if not self._is_unordered:
            return
        computation = self.computation
        order = in_order([*computation.parameters, *self.live(), computation.root], self._needs)
        order.remove(computation.root)
        computation.instructions, self._is_unordered = [*order, computation.root], False
        self.__dict__.pop("position", None)
        self.summaries = Summaries(self.summaries.ranges)

    def choose(
        self,
        test: Instruction,
        sides: tuple[Sequence[Instruction], Sequence[Instruction]],
        moved: Collection[Instruction] = (),
        fallback: bool = False,
    ) -> list[Instruction]:
        """The first side's values if the test is true, else the second's.

        What is new, and what is `moved`, is computed only when its side is chosen. A second side
        that is a `fallback` is there for rare inputs, and is left as it is from now on.
        """
        cones = [self._cone(values, moved) for values in sides]
        wanted = (
            x
            for cone, values in zip(cones, sides, strict=True)
            for x in (*(operand for inst in cone for operand in inst.operands), *values)
            if x not in cone
        )
        taken = list(dict.fromkeys(wanted))
        branches: list[Computation] = []
        for cone, values in zip(cones, sides, strict=True):
            b = Builder(self.origin)
            local = {x: b.parameter(x.shape, x.name) for x in taken}
            for inst in cone:
                is_second_use = bool(branches) and inst in cones[0]
                like = with_own_bodies(inst) if is_second_use else inst
                local[inst] = b.clone(like, [local[operand] for operand in inst.operands])
            branches.append(b.finish(b.op("tuple", *(local[x] for x in values)), "branch"))
        case = self.op("case", test, *taken, branch_computations=tuple(branches))
        case.attrs["made_for"] = "fallback" if fallback else "choice"
        return self.elements(case)

    def _cone(
        self, values: Sequence[Instruction], moved: Collection[Instruction]
    ) -> dict[Instruction, None]:
        def is_wanted(x: Instruction) -> bool:
            return x not in cone and (x in moved or x not in self.users or x.opcode == "constant")

        cone: dict[Instruction, None] = {}
        stack = list(filter(is_wanted, values))
        while stack:
            if missing := list(filter(is_wanted, stack[-1].operands)):
                stack += missing
            else:
                cone[stack.pop()] = None
        return cone

    def pass_in(self, control: Instruction, value: Instruction) -> int:
        """Give a loop or a case one more operand. Returns the number of its parameters."""
        self.set_operands(control, [*control.operands, value])
        number = len(control.called[0].parameters)
        for callee in control.called:
            _insert_parameter(callee, number, value)
        return number

    def add_state(self, loop: Instruction, first: Instruction) -> int:
        """Give a loop one more element of state, which its body leaves alone."""
        number, body = state_size(loop), loop.attrs["body"]
        self.set_operands(loop, [*loop.operands[:number], first, *loop.operands[number:]])
        for callee in loop.called:
            _insert_parameter(callee, number, first)
        body.root.operands.append(body.parameters[number])
        loop.shape = body.root.shape = tuple_shape([*loop.shape.elements, first.shape])
        return number

    def log(
        self, loop: Instruction, trips: int, values: Iterable[Instruction]
    ) -> dict[Instruction, Instruction]:
        """Make a loop stack some values of its body, with a row for each step."""
        body, counter = loop.attrs["body"], self.add_state(loop, self.index(0))
        blank = {x: self.full(x.shape.with_dims((trips, *x.shape.dims)), 0) for x in values}
        numbers = {x: self.add_state(loop, stack) for x, stack in blank.items()}
        inner, row = Editor(body, origin=self.origin), body.parameters[counter]
        inner.set_operand(body.root, counter, inner.op("add", row, inner.index(1)))
        for x, number in numbers.items():
            inner.set_operand(body.root, number, inner.with_row(body.parameters[number], row, x))
        inner.finish_edits()
        return {x: self.element(loop, number) for x, number in numbers.items()}

    def hand_out(
        self, case: Instruction, branch: Computation, values: Iterable[Instruction]
    ) -> dict[Instruction, Instruction]:
        """Make a case give some values of one branch. They are zero if another is taken."""
        numbers = {x: n for n, x in enumerate(dict.fromkeys(values), len(case.shape.elements))}
        case.shape = tuple_shape([*case.shape.elements, *(x.shape for x in numbers)])
        for each in case.called:
            inner = Editor(each, origin=self.origin)
            given = (x if each is branch else inner.full(x.shape, 0) for x in numbers)
            inner.set_operands(each.root, [*each.root.operands, *given])
            each.root.shape = case.shape
            inner.finish_edits()
        return {x: self.element(case, number) for x, number in numbers.items()}

    def element(self, control: Instruction, index: int) -> Instruction:
        return self.op("get-tuple-element", control, index=index)

    def with_row(self, stack: Instruction, at: Instruction, x: Instruction) -> Instruction:
        starts = [at, *[self.index(0)] * x.shape.rank]
        return self.op("dynamic-update-slice", stack, self.reshape(x, (1, *x.shape.dims)), *starts)


def _insert_parameter(computation: Computation, number: int, like: Instruction) -> None:
    parameter = Instruction("parameter", like.shape, [], {}, like.name, like.origin)
    computation.parameters.insert(number, parameter)
    computation.instructions.insert(0, parameter)
    for n, each in enumerate(computation.parameters):
        each.attrs["number"] = n


def parameters_for(control: Instruction, value: Instruction) -> list[int]:
    """The numbers of the parameters through which a loop or a case gets a value."""
    return [n for n, x in enumerate(passed_operands(control)) if x is value]


def is_elementwise(inst: Instruction) -> bool:
    """Whether the operands have the result's dimensions, and are read only at its index."""
    dims = inst.shape.dims
    is_array = not inst.shape.is_tuple and inst.opcode != "reshape"
    return is_array and keeps_position(inst) and all(x.shape.dims == dims for x in inst.operands)
