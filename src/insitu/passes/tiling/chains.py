"""Finds the instructions around a large array that can all be done a part at a time."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from itertools import islice

from insitu.analysis.axes import Split, splits_of
from insitu.analysis.clobbers import clobbered_operands
from insitu.analysis.combiners import identity_of
from insitu.analysis.registers import is_small, is_view
from insitu.analysis.remaking import is_expansion
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo.indexing import windows_of
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import PRED
from insitu.passes.patterns import real_axes, without_reshapes

Part = tuple[Instruction, int | None]  # an array and the axis that is cut, or None for all of it
MAX_REACH = 250  # instructions from the seed, so that a deep network is not walked for each layer
MAX_REMADE = 24  # operations for each element of a mask or the like, which every tile makes anew
REPEATABLE = (Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.LOOKUP, Kind.GENERATOR)


def bytes_of(inst: Instruction) -> int:
    return sum(leaf.bytes for _, leaf in inst.shape.leaves())


def operand_parts(inst: Instruction, split: Split | None) -> list[Part]:
    axes = split.operands if split else [None] * len(inst.operands)
    return list(zip(inst.operands, axes, strict=True))


class Graph:
    """A computation, and which of its values would be `stored` without tiling."""

    def __init__(self, computation: Computation, stored: set[Instruction]) -> None:
        self.computation, self.users = computation, computation.users()
        self.position = {inst: n for n, inst in enumerate(computation.instructions)}
        self.unfused = stored
        self.stored = {x for x in stored if not is_view(x) and x.opcode != "get-tuple-element"}
        self.splits, self._alike = cache(self._splits), dict[Hashable, list[Split]]()
        self.reading, self.bytes_of = cache(self._reading), cache(bytes_of)
        self.is_expansion = cache(lambda inst: is_expansion(inst, MAX_REMADE))

    def _splits(self, inst: Instruction) -> list[Split]:
        if not inst.operands and inst.opcode != "iota":
            return []
        named = [item for item in inst.attrs.items() if item[1] not in inst.called]
        key = inst.opcode, inst.shape, *(x.shape for x in inst.operands), *named
        if inst.opcode == "get-tuple-element" or key not in self._alike:
            self._alike[key] = splits_of(inst)
        return [split for split in self._alike[key] if _can_make(inst, split)]

    def _reading(self, user: Instruction, inst: Instruction, axis: int) -> list[Split]:
        return [split for split in self.splits(user) if (inst, axis) in operand_parts(user, split)]

    def is_remade(self, inst: Instruction) -> bool:
        """Whether each reader can compute it anew, at no more cost than it has now."""
        is_unkept = inst not in self.stored or self.is_expansion(inst)
        return kind_of(inst) in REPEATABLE and not is_small(inst.shape) and is_unkept


def _can_make(inst: Instruction, split: Split) -> bool:
    """A fold's terms can be cut if totals can be put together, and a scatter's if order is kept."""
    if split.axis is not None or inst.shape.is_tuple:
        return split.axis is not None and inst.opcode != "opt-barrier"
    if inst.opcode == "scatter":
        real = real_axes(inst.operands[2].shape.dims)
        return split.operands[2] == next(a for a in windows_of(inst).batch_axes if a in real)
    if inst.opcode == "reduce":
        return identity_of(inst.called[0]) is not None
    return inst.opcode == "dot" and inst.shape.dtype is not PRED


class Chain:
    """What is cut along with one axis of the `seed`, into so many `parts`.

    It takes in whole kernels, and what makes or reads a stored array of at least `least` bytes.
    No member needs all of another, even through instructions outside, so one loop can do them.
    """

    def __init__(
        self, graph: Graph, seed: Instruction, split: Split, parts: int, least: int
    ) -> None:
        self.graph, self.seed, self.parts, self.least = graph, seed, parts, least
        self.coarser: set[int] = set()  # other numbers of parts, with which it would go further
        self.later: set[Instruction] = set()  # within its span, and must wait for the loop
        wanted = self._spread(split)
        places = [graph.position[inst] for inst in wanted]
        self.span = range(min(places), max(places) + 1)
        self.tiled = self._settle(wanted)
        self.outputs = self._outputs()
        self.remade: dict[Part, Split | None] = {}  # in the loop, each after its operands
        self.inputs: dict[Part, None] = {}
        for inst, own in self.tiled.items():
            for part in operand_parts(inst, own)[self.is_scattered(inst) :]:
                self._supply(*part)

    @property
    def inner(self) -> list[Instruction]:
        """The arrays that it spares, of which only a tile is stored."""
        stored = (x for x in self.tiled if x in self.graph.stored)
        return [x for x in stored if x not in self.later and x not in self.outputs]

    def is_scattered(self, inst: Instruction) -> bool:
        """Whether each tile goes on scattering into one array."""
        return inst.opcode == "scatter" and self.tiled[inst].axis is None

    def _making(self, inst: Instruction, axis: int | None) -> Split | None:
        for split in self.graph.splits(inst):
            if split.axis == axis and split.parts % self.parts == 0:
                return split
        return None

    def _reading(self, user: Instruction, inst: Instruction, axis: int) -> Split | None:
        found = None
        for split in self.graph.reading(user, inst, axis):
            if self.parts % split.parts == 0:
                self.coarser.add(split.parts)
            if found is None and split.parts % self.parts == 0:
                found = split
        return found

    def _is_passing(self, inst: Instruction) -> bool:
        is_fused = inst not in self.graph.unfused
        return is_fused or inst.shape.is_tuple or self.graph.bytes_of(inst) >= self.least

    def _spread(self, first: Split) -> dict[Instruction, Split]:
        wanted, seen = {self.seed: first}, set[Part]()
        pending = [(self.seed, first)]
        for inst, split in islice(pending, MAX_REACH):
            for x, axis in operand_parts(inst, split):
                if axis is None or x in wanted or (x, axis) in seen:
                    continue
                seen.add((x, axis))
                is_remade = self.graph.is_remade(x)
                if (is_remade or self._is_passing(x)) and (own := self._making(x, axis)):
                    pending.append((x, own))
                    wanted |= {} if is_remade else {x: own}
            if inst not in wanted or split.axis is None:
                continue
            for user in self.graph.users[inst] if self._is_passing(inst) else ():
                if user not in wanted and (own := self._reading(user, inst, split.axis)):
                    wanted[user] = own
                    pending.append((user, own))
        return wanted

    def _settle(self, wanted: dict[Instruction, Split]) -> dict[Instruction, Split]:
        """Those of the wanted that can be had, and what lies between them, in order."""
        able: dict[Instruction, Split] = {}
        for inst in self.graph.computation.instructions[self.span.start : self.span.stop]:
            given, split = [x for x in inst.operands if x in able], wanted.get(inst)
            axes = [able[x].axis for x in given]
            if has_effect(inst) or None in axes or not self.later.isdisjoint(inst.operands):
                self.later.add(inst)
                continue
            if given and axes[0] is not None:
                split = self._reading(inst, given[0], axes[0])
            if split and self._agrees(inst, split, able):
                able[inst] = split
            elif given:
                self.later.add(inst)
        needed = set(wanted)
        for inst in reversed(able):
            needed.update(inst.operands if inst in needed else ())
        self.later.update(inst for inst in able if inst not in needed)
        return {inst: split for inst, split in able.items() if inst in needed}

    def _agrees(self, inst: Instruction, split: Split, able: dict[Instruction, Split]) -> bool:
        if kind_of(inst) is Kind.UPDATE and split.axis is not None:
            # Cut into tiles, an update in place would write all of its target anew.
            targets = (inst.operands[n] for n in clobbered_operands(inst))
            if not all(x in able or self.graph.is_expansion(x) for x in targets):
                return False
        if inst.opcode == "get-tuple-element" and inst.operands[0] not in able:
            return False
        return all(able[x].axis == axis for x, axis in operand_parts(inst, split) if x in able)

    def _outputs(self) -> list[Instruction]:
        """The members that must be stored, for readers outside and for what those remake."""
        outputs, outside = [], set[Instruction]()
        for inst, split in reversed(self.tiled.items()):
            users = self.graph.users[inst]
            if split.axis is None or any(x not in self.tiled or x in outside for x in users):
                given = (x for x in inst.operands if x in self.tiled)
                is_least = any(bytes_of(x) > bytes_of(inst) for x in given)
                if self.graph.is_remade(inst) and not is_least:
                    outside.add(inst)
                else:
                    outputs.append(inst)
        self.later |= outside
        return outputs[::-1]

    def _supply(self, inst: Instruction, axis: int | None) -> None:
        if inst in self.tiled or (inst, axis) in self.remade:
            return
        split = None if axis is None else self._making(inst, axis)
        is_whole_expansion = axis is None and self.graph.is_expansion(inst)
        if not self.graph.is_remade(inst) or not (split or is_whole_expansion):
            self.inputs[inst, axis] = None
            return
        for part in operand_parts(inst, split):
            self._supply(*part)
        self.remade[inst, axis] = split

    def delays_a_read(self) -> bool:
        """Whether the loop would read an array that has been overwritten by then."""
        arrays = {without_reshapes(x) for x, _ in self.inputs if not is_small(x.shape)}
        for inst in self.graph.computation.instructions[self.span.start : self.span.stop]:
            if inst not in self.later and (inst not in self.tiled or self.is_scattered(inst)):
                if any(
                    without_reshapes(inst.operands[n]) in arrays for n in clobbered_operands(inst)
                ):
                    return True
        return False
