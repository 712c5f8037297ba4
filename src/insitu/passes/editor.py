"""Edits one computation where it stands, knowing who uses each instruction.

An instruction that an `Editor` builds joins the computation only when an edit refers to it, so a
pass is free to build something and then give up. One that loses its last user leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Self

from insitu.analysis.summaries import Summaries
from insitu.hlo import Computation, Instruction
from insitu.hlo.algebra import Bounds
from insitu.hlo.ir import Origin, in_order
from insitu.hlo.ops import FILLS, has_effect
from insitu.hlo.shape import tuple_shape
from insitu.passes.patterns import without_reshapes
from insitu.passes.tidy import TidyBuilder

Code = Collection[Instruction]
Use = tuple[Instruction, Instruction]  # a user, and the array or the reshape of it that it uses


class Editor(TidyBuilder):
    """`owned` are the parameters that the computation may overwrite.

    Edits leave the instructions out of order until `finish_edits`, or the end of a `with`.
    """

    def __init__(
        self,
        computation: Computation,
        origin: Origin | None = None,
        owned: Collection[Instruction] = (),
        ranges: Mapping[Instruction, Bounds] | None = None,
        caller: Instruction | None = None,
    ) -> None:
        super().__init__(origin)
        self.computation, self.owned, self.caller = computation, owned, caller
        self.has_edited = self._is_unordered = False
        self.summaries = Summaries(ranges or {})
        self._in_place_of: dict[Instruction, list[Instruction]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error:
            self.finish_edits()

    def inside(self, body: Computation) -> Editor:
        return Editor(body, self.origin)

    # Questions

    @cached_property
    def users(self) -> dict[Instruction, list[Instruction]]:
        """Once for every use. It has only the instructions that are in the computation."""
        return self.computation.users()

    @cached_property
    def position(self) -> dict[Instruction, int]:
        """Where each instruction was when the computation was last put in order."""
        return {inst: n for n, inst in enumerate(self.computation.instructions)}

    def live(self, opcodes: Collection[str] = (), backwards: bool = False) -> Iterable[Instruction]:
        """Those that have a `position`. What is built meanwhile gets the origin of each."""
        instructions = self.computation.instructions
        for inst in reversed(instructions) if backwards else instructions:
            if (not opcodes or inst.opcode in opcodes) and inst in self.users:
                self.origin = inst.origin
                yield inst

    def uses(self, x: Instruction) -> list[Use]:
        """Of an array, and of its reshapes."""
        found, views = [], [x]
        while views:
            view = views.pop()
            for user in dict.fromkeys(self.users[view]):
                if user.opcode == "reshape":
                    views.append(user)
                else:
                    found.append((user, view))
        return found

    def element(self, control: Instruction, index: int) -> Instruction:
        """There is one for each result, so that its users are all of that result's."""
        known = (x for x in self.users.get(control, ()) if x.attrs.get("index") == index)
        return next(known, None) or super().element(control, index)

    def can_overwrite(self, x: Instruction) -> bool:
        """Whether the array's memory is the computation's own. Other uses may still need it."""
        x = without_reshapes(x)
        return x in self.owned if x.opcode == "parameter" else x.opcode not in FILLS

    def depends(self, inst: Instruction, on: Instruction) -> bool:
        """Whether one instruction has to wait for another."""
        seen, pending = {inst}, [inst]
        while pending and on not in seen:
            found = [x for x in self._needs(pending.pop()) if x not in seen]
            seen.update(found)
            if not self._is_unordered:
                first = self.position.get(on, -1)
                found = [x for x in found if self.position.get(x, first + 1) > first]
            pending += found
        return on in seen

    @cached_property
    def _effect_before(self) -> dict[Instruction, Instruction]:
        effects = filter(has_effect, dict.fromkeys(self._in_turn()))
        return {later: earlier for earlier, later in pairwise(effects)}

    def _needs(self, inst: Instruction) -> list[Instruction]:
        earlier = self._effect_before.get(inst)
        return [*inst.operands, earlier] if earlier else inst.operands

    def _in_turn(self) -> list[Instruction]:
        old = self.computation.instructions
        return [y for x in old for y in self._in_place_of.get(x, [x]) if y in self.users]

    # Edits

    def replace(self, old: Instruction, new: Instruction) -> None:
        assert old.shape == new.shape, f"{old} became {new}"
        self._redirect(old, new)
        self._release(old)

    def replace_each(self, edit: Callable[[Editor, Instruction], Instruction | None]) -> None:
        """`edit` sees each instruction with its new operands, and may build what replaces it.

        That may have another shape. The effects that it builds run in place of the old one's.
        """
        for inst in self.live():
            inst.control_predecessors, self.instructions = (), []
            if new := edit(self, inst):
                self.attach(*self.instructions)
                self._in_place_of[inst] = [*self.instructions, new]
                self._redirect(inst, new)
                self.remove(inst)
        self.finish_edits()

    def remove(self, inst: Instruction) -> None:
        """Even if it has an effect. Nothing may use it."""
        assert not self.users[inst]
        self._release(inst, is_forced=True)
        self.has_edited = self._is_unordered = True
        self.__dict__.pop("_effect_before", None)

    def become(self, inst: Instruction, like: Instruction) -> None:
        """Turn an instruction into another operation. It keeps its users, name and place."""
        assert inst.shape == like.shape, f"{inst} became {like}"
        inst.opcode, inst.attrs = like.opcode, like.attrs
        self.set_operands(inst, like.operands)

    def set_operands(self, inst: Instruction, operands: Sequence[Instruction]) -> None:
        self.attach(*operands)
        old, inst.operands = inst.operands, list(operands)
        if inst.opcode == "tuple":
            inst.shape = tuple_shape(x.shape for x in operands)
        for operand in operands:
            self.users[operand].append(inst)
        for operand in old:
            self.users[operand].remove(inst)
        for operand in old:
            self._release(operand)

    def set_operand(self, inst: Instruction, number: int, operand: Instruction) -> None:
        self.set_operands(inst, [*inst.operands[:number], operand, *inst.operands[number + 1 :]])

    def substitute(
        self, users: Iterable[Instruction], new: Mapping[Instruction, Instruction]
    ) -> None:
        """Replace some values for some users only."""
        for user in dict.fromkeys(users):
            if user in self.users and not new.keys().isdisjoint(user.operands):
                self.set_operands(user, [new.get(x, x) for x in user.operands])

    def hand_on(self, old: Instruction, new: Instruction, kept: Code = ()) -> None:
        """Replace an array and its reshapes, except in what is `kept` and what `new` needs."""
        for user, view in self.uses(old) if old in self.users else ():
            if user not in kept and not self.depends(new, user):
                self.substitute([user], {view: self.reshape(new, view.shape.dims)})

    def attach(self, *values: Instruction) -> None:
        """Make new instructions part of the computation, before anything uses them."""
        self.has_edited = self._is_unordered = True
        pending = [x for x in dict.fromkeys(values) if x not in self.users]
        self.users.update((x, []) for x in pending)
        while pending:
            inst = pending.pop()
            for operand in inst.operands:
                if operand not in self.users:
                    pending.append(operand)
                self.users.setdefault(operand, []).append(inst)

    def _redirect(self, old: Instruction, new: Instruction) -> None:
        users, self.users[old] = self.users[old], []
        for user in users:
            user.operands = [new if operand is old else operand for operand in user.operands]
        if old is self.computation.root:
            self.computation.root = new
        self.attach(new)
        self.users[new] += users

    def _release(self, top: Instruction, is_forced: bool = False) -> None:
        pending = [top]
        while pending:
            inst = pending.pop()
            stays = inst.opcode == "parameter" or inst is self.computation.root
            is_forced &= inst is top
            if self.users.get(inst) == [] and (is_forced or not (stays or has_effect(inst))):
                del self.users[inst]
                for operand in inst.operands:
                    self.users[operand].remove(inst)
                pending += inst.operands

    def finish_edits(self, wanted: Iterable[Instruction] | None = None) -> None:
        """Put the computation in its old order, or another. What is new runs when first needed."""
        if not self._is_unordered:
            return
        computation, root = self.computation, self.computation.root
        kept = self._in_turn() if wanted is None else (x for x in wanted if x in self.users)
        order = in_order([*computation.parameters, *kept, root], self._needs)
        if root.opcode == "tuple" and not self.users[root]:
            order.append(order.pop(order.index(root)))
        computation.instructions, self._is_unordered, self._in_place_of = order, False, {}
        self.__dict__.pop("position", None)
        self.summaries = Summaries(self.summaries.ranges)
