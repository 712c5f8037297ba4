"""Regions: small work in registers, with its loops and branches, as one task.

One thread runs a region of scalars. A region with arrays or costly functions gets a warp.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from insitu.analysis.cost import likely_runs
from insitu.analysis.registers import is_small
from insitu.codegen.elemental import Elements, Source
from insitu.codegen.index import Affine, Index
from insitu.codegen.places import written_place
from insitu.codegen.region import Layout, Region, emit_region
from insitu.codegen.small_arrays import InRegisters
from insitu.codegen.values import Value
from insitu.cuda.lanes import InLanes, WarpRegisters, runs_of
from insitu.cuda.tasks import Task, serial_task
from insitu.cuda.threads import WARP, Team
from insitu.hlo import OPS, Instruction, Kind, Shape, kind_of
from insitu.hlo.ops import FUNCTION_CYCLES, WITH_BODIES
from insitu.hlo.shape import PRED, S32, Array
from insitu.runtime.thunks import RegionThunk

MANY_INSTRUCTIONS = 200
MIN_SPREAD_ELEMENTS = 8
LOCKSTEP_CYCLES = 16


def region_task(thunk: RegionThunk) -> Task:
    inside = list(_all_instructions(thunk.instructions))
    name, uses = f"region of {len(inside)} instructions", thunk.own_uses()

    def emit_for_warp(team: Team) -> None:
        with team.f.in_lockstep(team.rank):
            _WarpRegion(team.addresses, thunk, None, WarpRegisters(team.f, team.rank)).emit()

    gain = sum(runs * _gain_from_lanes(inst) for inst, runs in inside)
    if gain + sum(x.shape.size for x, _ in thunk.outputs if _is_worth_spreading(x.shape)) > 0:
        task = Task(f"{name} on a warp", uses, emit_for_warp, WARP)
    else:
        task = serial_task(name, uses, lambda team: emit_region(team.addresses, thunk))
    task.has_loop = any(inst.opcode == "loop" for inst, _ in inside)
    task.is_register_hungry = len(inside) > MANY_INSTRUCTIONS
    return task


def _all_instructions(
    instructions: Sequence[Instruction], runs: int = 1
) -> Iterator[tuple[Instruction, int]]:
    """Each with an estimate of how often it runs."""
    for inst in instructions:
        yield inst, runs
        for callee in inst.called if inst.opcode in WITH_BODIES else ():
            yield from _all_instructions(callee.instructions, runs * likely_runs(inst))


def _is_worth_spreading(shape: Shape) -> bool:
    return not shape.is_tuple and is_small(shape) and shape.size >= MIN_SPREAD_ELEMENTS


def _gain_from_lanes(inst: Instruction) -> int:
    """In cycles. A warp loses where it must keep its stores and loads in step."""
    kind, shapes = kind_of(inst), [inst.shape]
    if kind is Kind.ELEMENTWISE and OPS[inst.opcode].cycles > 1:
        return FUNCTION_CYCLES * max(inst.shape.size - 1, 0)
    if kind in (Kind.REDUCTION, Kind.UPDATE):
        shapes += [operand.shape for operand in inst.operands]
    elif kind in (Kind.STRUCTURE, Kind.MOVEMENT) or inst.opcode in WITH_BODIES:
        return 0
    gain = max((shape.size for shape in shapes if _is_worth_spreading(shape)), default=0)
    return gain or -LOCKSTEP_CYCLES * (kind is Kind.UPDATE and not is_small(inst.shape))


class _WarpRegion(Region):
    """Keeps arrays spread through loops, branches, slices, updates and dots."""

    registers: WarpRegisters

    def layout(self, like: Sequence[Instruction]) -> Layout:
        pairs = zip(like, super().layout(like), strict=True)
        return [runs_of(x.shape.size) if _is_worth_spreading(x.shape) else one for x, one in pairs]

    def source(self, inst: Instruction) -> Source:
        source = super().source(inst)
        if isinstance(source, InRegisters) and not source.copy:
            return InLanes(self.registers, source.array)
        return source

    def look_up(self, inst: Instruction) -> Array:
        body = inst.called[0] if inst.opcode == "fusion" else None
        branches = any(x.opcode == "concatenate" for x in (body.instructions if body else [inst]))
        if branches or not _is_worth_spreading(inst.shape):
            return super().look_up(inst)
        names, dims = body.parameters if body else inst.operands, inst.shape.dims
        e = Elements(self.f, dict(zip(names, map(self.source, inst.operands), strict=True)))
        runs = runs_of(inst.shape.size)
        indices = (Index(dims, self.registers.place_in(run)) for run in runs)
        values = [e.at(body.root if body else inst, index) for index in indices]
        return self.registers.array(dims, runs, values)

    def update(self, inst: Instruction) -> list[Array]:
        target, new, *starts = inst.operands
        is_static = is_small(inst.shape) and all(x.opcode == "constant" for x in starts)
        if inst.opcode == "scatter" or is_static or not new.shape.size:
            return super().update(inst)
        e, elements = Elements(self.f, {x: self.source(x) for x in starts}), self.array(new)

        def place(at: Affine) -> Affine:
            return written_place(e, inst, Index(new.shape.dims, at)).linear

        if not is_small(inst.shape) and self.registers.has_spread(elements):
            self.registers.store_spread(self.memory(target), elements, place)
            return [self.array(target)]
        if not is_small(inst.shape) or new.shape.size > MIN_SPREAD_ELEMENTS:
            return super().update(inst)
        runs = runs_of(inst.shape.size)
        values = self.registers.packed(self.array(target), runs)
        lanes = [self.registers.place_in(run).value(self.f, S32) for run in runs]
        for number, element in enumerate(map(self.registers.scalar, elements.ravel().tolist())):
            changed = place(Affine(number)).value(self.f, S32)
            pairs = zip(lanes, values, strict=True)
            values = [lane.equals(changed).select(element, old) for lane, old in pairs]
        return [self.registers.array(inst.shape.dims, runs, values)]

    def dot(self, inst: Instruction) -> list[Array]:
        """With many results, a lane for each. With few, a lane for each term."""
        if inst.shape.dtype is PRED:
            return super().dot(inst)
        (xs, ys), apply = self.factors(inst), self.registers.map
        if _is_worth_spreading(inst.shape):
            total = apply(_product, [xs[0], ys[0]], 1, 1)
            for x, y in zip(xs[1:], ys[1:], strict=True):
                total = apply(lambda v: v[0] + _product(v[1:]), [total, x, y], 1, 1)
            return [total.reshape(inst.shape.dims)]
        terms = apply(_product, [xs, ys], 1, 1)
        while half := len(terms) // 2:
            sums = apply(lambda v: v[0] + v[1], [terms[:half], terms[half : 2 * half]], 1, 1)
            terms = np.concatenate([sums, terms[2 * half :]])
        return [terms.reshape(inst.shape.dims)]


def _product(factors: list[Value]) -> Value:
    return factors[0] * factors[1]
