"""Merges kernels that walk the same elements into one with several results.

Every instruction gets a *level*: that of its operands, or one more where it needs an operand
whole. So nothing outside a kernel can stand between two parts of it, and merging within a level
never closes a cycle.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from insitu.analysis.access import common_dims, is_uniform, reads_in_step, row_length, visited_dims
from insitu.analysis.aliasing import AliasAnalysis, Value
from insitu.analysis.clobbers import clobbered_operands
from insitu.analysis.registers import is_small, is_view, runs_in_registers
from insitu.hlo import Builder, Computation, Instruction, Kind, Module, kind_of
from insitu.hlo.attributes import Attributes
from insitu.hlo.ir import in_order
from insitu.hlo.ops import has_effect, overwritten_operands
from insitu.hlo.shape import Dims
from insitu.passes.editor import Editor
from insitu.passes.fuse import MAX_KERNEL_INSTRUCTIONS, FusionLimits, scheduled_computations

MIN_ROW = 16  # A shorter one is better reduced with a row in each lane.
# To share one read of an array, kernels make at most so many of its size before any is used.
MAX_EARLY_ARRAYS, NEGLIGIBLE_BYTES = 3, 1024**2
MAX_DEPTH = 160  # of a chain of operands, which the emitter follows by recursion


@dataclass(eq=False)
class _Group:
    kernels: list[Instruction]
    dims: Dims
    row: int | None  # the length of the rows that it reduces, if it does
    size: int  # in instructions
    depth: int
    level: int = 0
    held: int = 0  # the bytes of its temporary results that wait for a product, scatter or routine
    streams: set[Instruction] = field(default_factory=set)  # what it reads in step


def merge_kernels(module: Module, limits: FusionLimits) -> None:
    if limits.several_results:
        aliases = AliasAnalysis(module, only_large=True)
        for computation in scheduled_computations(module):
            needs = _dependencies(computation, aliases)
            groups = _Grouper(limits, computation).run(needs)
            if merged := [group for group in groups if len(group) > 1]:
                _replace(computation, merged, needs)


Needs = dict[Instruction, tuple[list[Instruction], list[Instruction]]]


def _dependencies(computation: Computation, aliases: AliasAnalysis) -> Needs:
    """For each instruction in order: its operands, and what else must have finished."""
    needs: Needs = {}
    readers: dict[Value, list[Instruction]] = {}
    effects: list[Instruction] = []
    for inst in computation.instructions:
        clobbered = (aliases.value_at(inst.operands[n]) for n in clobbered_operands(inst))
        earlier = [reader for value in clobbered for reader in readers.get(value, ())]
        if has_effect(inst):
            earlier += effects[-1:]
            effects.append(inst)
        needs[inst] = inst.operands, earlier
        for operand in inst.operands:
            if not operand.shape.is_tuple and not is_small(operand.shape):
                readers.setdefault(aliases.value_at(operand), []).append(inst)
    return needs


def _is_mergeable(inst: Instruction) -> bool:
    if inst.opcode != "fusion" or inst.shape.is_tuple or runs_in_registers(inst):
        return False
    return inst.attrs["kind"] != "kOutput" and inst.called[0].root.opcode != "scatter"


class _Grouper:
    def __init__(self, limits: FusionLimits, computation: Computation) -> None:
        self.limits, self.users, self.root = limits, computation.users(), computation.root
        self.group_of: dict[Instruction, _Group] = {}
        self.ready: dict[Instruction, int] = {}  # the first level that may use it whole
        self.last_reader: dict[tuple[Instruction, int], Instruction] = {}  # by array and level

    def run(self, needs: Needs) -> list[list[Instruction]]:
        for inst, (operands, earlier) in needs.items():
            group = self.group_for(inst)
            streams = group.streams if group else set()
            whole = [x for x in operands if not (x in streams and self.is_streamed(x))]
            level = max((self.ready[x] for x in (*whole, *earlier)), default=0)
            if group:
                level = self.place(group, level, operands)
            self.ready[inst] = level + (not runs_in_registers(inst))
        position = {inst: n for n, inst in enumerate(needs)}
        groups = dict.fromkeys(self.group_of.values())
        return [sorted(group.kernels, key=position.__getitem__) for group in groups]

    def group_for(self, inst: Instruction) -> _Group | None:
        if not _is_mergeable(inst):
            return None
        body, row = inst.called[0], None
        dims = visited_dims(body.root)
        for fold in (step for step in body.instructions if kind_of(step) is Kind.REDUCTION):
            row, dims = row_length(fold), fold.operands[0].shape.dims
            plain = inst.attrs["kind"] == "kLoop" and self.limits.results_beside_reductions
            if not (plain and row and row >= MIN_ROW):
                return None
        if kind_of(body.root) is Kind.UPDATE and is_small(inst.shape):
            return None
        size, work = math.prod(dims), sum(not is_uniform(x) for x in body.instructions)
        streams = {
            x
            for n, x in enumerate(inst.operands)
            if x.shape.size == size and not is_small(x.shape) and reads_in_step(body, n)
        }
        held = inst.shape.bytes if self.is_held(inst) else 0
        return _Group([inst], dims, row, work, _depth(body), held=held, streams=streams)

    def is_held(self, inst: Instruction) -> bool:
        users = self.users[inst]
        if overwritten_operands(inst) or self.root in users:
            return False
        return any(self.is_held(x) if is_view(x) else not _is_mergeable(x) for x in users)

    def is_streamed(self, inst: Instruction) -> bool:
        """Whether a kernel makes this array one element at a time."""
        group = self.group_of.get(inst)
        if group is None or inst.attrs["kind"] != "kLoop":
            return False
        return inst.shape.size == math.prod(group.dims)

    def place(self, group: _Group, level: int, operands: list[Instruction]) -> int:
        (inst,), streams = group.kernels, [x for x in operands if x in group.streams]
        makers = [self.group_of[x] for x in streams if self.is_streamed(x)]
        level = max([level, *(maker.level for maker in makers)])
        group.level, self.group_of[inst] = level, group
        if not self.join(group, [maker for maker in makers if maker.level == level], True):
            level = group.level = level + 1
        for array in streams:
            if sibling := self.last_reader.get((array, level)):
                own, other = self.group_of[inst], self.group_of[sibling]
                most = max(MAX_EARLY_ARRAYS * max(array.shape.bytes, own.held), NEGLIGIBLE_BYTES)
                if not own.held or own.held + other.held <= most:
                    self.join(own, [other], False)
            self.last_reader[array, level] = inst
        return level

    def join(self, group: _Group, others: Iterable[_Group], is_chained: bool) -> bool:
        """Make one group of these, if one kernel can hold them."""
        parts = list(dict.fromkeys([*others, group]))
        rows, dims = {part.row for part in parts} - {None}, common_dims(p.dims for p in parts)
        size, depth = sum(part.size for part in parts), max(part.depth for part in parts)
        if is_chained:
            depth = group.depth + max((part.depth for part in parts[:-1]), default=0)
        if len(parts) == 1:
            return True
        if len(rows) > 1 or dims is None or size > 2 * MAX_KERNEL_INSTRUCTIONS or depth > MAX_DEPTH:
            return False
        kept, *rest = sorted(parts, key=lambda part: -len(part.kernels))
        kept.dims, kept.row, kept.size, kept.depth = dims, next(iter(rows), None), size, depth
        for part in rest:
            kept.kernels += part.kernels
            kept.held += part.held
            self.group_of.update(dict.fromkeys(part.kernels, kept))
        return True


def _depth(body: Computation) -> int:
    depths: dict[Instruction, int] = {}
    for inst in body.instructions:
        depths[inst] = max((depths[operand] + 1 for operand in inst.operands), default=0)
    return depths[body.root]


def _replace(computation: Computation, groups: list[list[Instruction]], needs: Needs) -> None:
    b, order, made = Editor(computation), _order(groups, needs), {}
    for kernels in groups:
        inside = set(kernels)
        results = [x for x in kernels if not inside.issuperset(b.users[x])]
        b.attach(fusion := _merged(kernels, results))
        for n, result in enumerate(results):
            b.become(result, b.element(fusion, n))
        made[kernels[-1]] = [fusion, *results]
    b.finish_edits(x for unit in order for x in made.get(unit, [unit]))


def _order(groups: list[list[Instruction]], needs: Needs) -> list[Instruction]:
    """The old order, with each group where its first kernel was. Its last one stands for it."""
    last = {kernel: kernels[-1] for kernels in groups for kernel in kernels}
    waits: dict[Instruction, list[Instruction]] = {last.get(x, x): [] for x in needs}
    for inst, (operands, earlier) in needs.items():
        unit = last.get(inst, inst)
        waits[unit] += (y for x in (*operands, *earlier) if (y := last.get(x, x)) is not unit)
    return in_order(waits, waits.__getitem__)


def _merged(kernels: list[Instruction], results: list[Instruction]) -> Instruction:
    """One fusion for these. Its tuple has the kernels that are `results`."""
    b, local = Builder(kernels[-1].origin), {}
    operands = list({x: None for kernel in kernels for x in kernel.operands if x not in kernels})
    for operand in operands:
        local[operand] = b.parameter(operand.shape, operand.name)
    for kernel in kernels:
        local[kernel] = b.inline(kernel.called[0], [local[x] for x in kernel.operands])
    root = b.op("tuple", *(local[result] for result in results))
    attrs: Attributes = {"kind": "kLoop", "calls": b.finish(root, f"fused.{kernels[-1].name}")}
    updates = [(n, x) for n, x in enumerate(results) if overwritten_operands(x)]
    if updates:
        aliasing = tuple(((n,), (operands.index(x.operands[0]), ())) for n, x in updates)
        attrs |= {"kind": "kUpdate", "output_to_operand_aliasing": aliasing}
    return Instruction("fusion", root.shape, operands, attrs, kernels[-1].name, b.origin)
