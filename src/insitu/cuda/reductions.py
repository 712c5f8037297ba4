"""Fused kernels around a fold: a reduction, a window, a small dot or a small convolution.

A *group* of threads shares the terms of each result, and combines them by shuffles and through
shared memory. If even a block is too few, several blocks each leave a partial result in scratch
memory and a second task finishes. The order of the additions follows from the shapes alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from insitu.codegen.combiner import Combiner
from insitu.codegen.elemental import Elements, Source
from insitu.codegen.folds import Term, fold
from insitu.codegen.function import Values
from insitu.codegen.index import Affine, Index
from insitu.codegen.kernel import emit_at, iteration_dims
from insitu.codegen.memory import Memory
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cuda.fusions import bind, in_step_with, loop_task
from insitu.cuda.ptx import TARGET
from insitu.cuda.tasks import BLOCK, Task
from insitu.cuda.threads import (
    EXCHANGE_SLOTS,
    WARP,
    WORD_BYTES,
    KernelFunction,
    Team,
    power_of_two_above,
    power_of_two_below,
    round_up,
)
from insitu.hlo import DType, Instruction, Kind, kind_of
from insitu.hlo.shape import PRED, S64, Dims, array_shape
from insitu.runtime.thunks import OperationThunk

ENOUGH_THREADS = 1 << 17  # to fill a large GPU
MIN_TERMS_PER_THREAD = 8
MIN_COLUMNS = 16  # side by side in a block, so that their loads coalesce
MIN_PARTS, MAX_PARTS = 8, 1024

# Given the combiner, the extents and the term of a fold, it gives the total.
Folder = Callable[[Combiner, Dims, Term], Values]


class _SharingElements(Elements):
    """Hands the kernel's first fold to a `Folder`, unless that is under a loop or a branch."""

    def __init__(self, f: KernelFunction, sources: Mapping[Instruction, Source], folder: Folder):
        super().__init__(f, sources)
        self.folder: Folder | None = folder
        self.scope = f.scopes[-1]

    def fold(
        self,
        combiner: Combiner,
        extents: Dims,
        term: Term,
        lanes: int,
        wide: bool,
        initial: Values | None = None,
    ) -> Values:
        folder, self.folder = self.folder, None
        is_ordered = not wide and not combiner.identity  # as select-and-scatter's windows are
        if folder is None or is_ordered or self.f.scopes[-1] is not self.scope:
            return super().fold(combiner, extents, term, lanes, wide, initial)
        total = folder(combiner, extents, term)
        if not initial or combiner.is_identity(*(x.constant for x in initial)):
            return total
        return combiner.combine(initial, total)


@dataclass(frozen=True)
class _Fold:
    """What decides how a kernel's fold is shared out."""

    outputs: int
    terms: int = 1
    dtypes: tuple[DType, ...] = ()
    is_rowwise: bool = True  # whether neighbours in memory are terms of one output
    cost: float = 0  # of one output

    @property
    def wanted_threads(self) -> int:
        """For each output."""
        count = min(self.terms // MIN_TERMS_PER_THREAD, ENOUGH_THREADS // self.outputs)
        coalescing = min(WARP, self.terms // 4) if self.is_rowwise else 1
        return power_of_two_below(max(count, coalescing))

    def widest_group(self, crew: int) -> int:
        columns = 1 if self.is_rowwise else min(power_of_two_above(self.outputs), MIN_COLUMNS)
        return min(self.wanted_threads, crew // columns)

    @property
    def parts(self) -> int:
        count = self.wanted_threads // self.widest_group(BLOCK)
        return min(count, MAX_PARTS) if count >= MIN_PARTS else 1

    def scratch_offsets(self) -> list[int]:
        """Where the partial results of each type start, and where the last end."""
        sizes = (round_up(self.parts * self.outputs * t.bytes, WORD_BYTES) for t in self.dtypes)
        return [0, *accumulate(sizes)]


def _examine(inst: Instruction) -> _Fold:
    """Drafts the kernel, and watches which way its loads run."""
    body, f = inst.called[0], KernelFunction(Unit(TARGET), 1, 1)
    dims, loads = iteration_dims(body.root), []
    found = _Fold(math.prod(dims))

    @dataclass(frozen=True)
    class Watched(Memory):
        def load(self, at: Affine) -> Value:
            loads.append((self.shape.bytes, at))
            return super().load(at)

    def unknown_index(extents: Dims) -> list[Affine]:
        return [Affine.of(f.parameter(S64), extent - 1) for extent in extents]

    def bytes_read_along(axes: list[Affine]) -> int:
        last = {axis.terms[0][0] for axis in [axis for axis in axes if axis.terms][-1:]}
        return sum(size for size, at in loads if any(v in last and c == 1 for v, c in at.terms))

    def folder(combiner: Combiner, extents: Dims, term: Term) -> Values:
        nonlocal found
        before, places = f.cycles, unknown_index(extents)
        loads.clear()
        values = term(places)
        f.cycles += (f.cycles - before) * (math.prod(extents) - 1)
        is_rowwise = bytes_read_along(places) >= bytes_read_along(axes)
        found = _Fold(found.outputs, math.prod(extents), tuple(combiner.dtypes), is_rowwise)
        return values

    axes = unknown_index(dims)
    sources = {x: Watched(f.parameter(POINTER), x.shape) for x in body.parameters}
    results = [Memory(f.parameter(POINTER), shape) for _, shape in body.root.shape.leaves()]
    emit_at(_SharingElements(f, sources, folder), body.root, Index.at(dims, axes), results)
    return replace(found, cost=f.cycles)


def scratch_size(inst: Instruction) -> int:
    shape = _examine(inst)
    return shape.scratch_offsets()[-1] if shape.parts > 1 else 0


def fold_tasks(thunk: OperationThunk) -> list[Task]:
    shape = _examine(thunk.instruction)
    if shape.wanted_threads == 1:
        return [replace(loop_task(thunk, shape.cost), row_threads=int(shape.is_rowwise))]
    if shape.parts == 1:
        task = _task("reduce", thunk, shape, 1, _whole)
        if shape.is_rowwise:
            task.origin, task.row_threads = thunk, shape.widest_group(BLOCK)
        return [task]
    rest = replace(shape, terms=shape.parts, is_rowwise=True, cost=4 * shape.parts)
    return [
        _task("reduce parts of", thunk, shape, shape.parts, partial(_store_part, thunk, shape)),
        _task("finish", thunk, rest, 1, partial(_gather_parts, thunk, shape)),
    ]


@dataclass(frozen=True)
class _Group:
    """A thread's place among the `size` that share one output, or one of its `parts`."""

    team: Team
    size: int
    stride: int  # between its threads
    member: Affine
    output: Affine
    part: Affine
    parts: int
    is_busy: Value  # false if the outputs ran out

    def fold(self, combiner: Combiner, extents: Dims, term: Term) -> Values:
        """Only the group's first thread comes back."""
        f = self.team.f
        share = partial(self._fold_own_terms, combiner, extents, term)
        if self.is_busy.constant:
            total = share()
        else:
            total = f.switch(
                self.is_busy, [share, lambda: [f.constant(t, 0) for t in combiner.dtypes]]
            )
        span = self.size * self.stride
        for bit in range(self.stride.bit_length() - 1, min(span, WARP).bit_length() - 1):
            total = combiner.combine(total, [f.shuffle(x, "bfly", 1 << bit) for x in total])
        shared = self._publish(total) if self.size > 1 and span > WARP else []
        f.leave_unless(self.is_busy & self.member.within(f, 1))
        step = max(self.stride, WARP)
        for other in range(step, span if shared else 0, step):
            total = combiner.combine(total, [x.load(f.thread + other) for x in shared])
        return total

    def _fold_own_terms(self, combiner: Combiner, extents: Dims, term: Term) -> Values:
        f, count, step = self.team.f, math.prod(extents), self.size * self.parts
        first, (rounds, left) = self.part * self.size + self.member, divmod(count, step)

        def term_at(number: Affine) -> Values:
            return term(Index(extents, number).axes(f))

        def with_last() -> Values:
            last = Affine.of(first.value(f), left - 1) + rounds * step
            return combiner.combine(total, term_at(last))

        total = fold(f, combiner, (rounds,), lambda at: term_at(at[0] * step + first), 1, False)
        return f.switch(first.within(f, left), [with_last, lambda: total]) if left else total

    def _publish(self, values: Values) -> list[Memory]:
        f = self.team.f
        shared = [
            Memory(f.exchange(n), array_shape(x.dtype, (f.block,))) for n, x in enumerate(values)
        ]
        f.barrier()  # The last group to use this memory may still be reading.
        for memory, value in zip(shared, values, strict=True):
            memory.store(f.thread, value)
        f.barrier()
        return shared


Phase = Callable[[_Group, Combiner, Dims, Term], Values]


def _whole(group: _Group, combiner: Combiner, extents: Dims, term: Term) -> Values:
    return group.fold(combiner, extents, term)


def _partials(thunk: OperationThunk, shape: _Fold, team: Team) -> list[Memory]:
    assert thunk.scratch
    base, dims = team.addresses.of(thunk.scratch), (shape.outputs, shape.parts)
    places = zip(shape.dtypes, shape.scratch_offsets(), strict=False)
    return [Memory(base.offset(offset), array_shape(dtype, dims)) for dtype, offset in places]


def _store_part(
    thunk: OperationThunk,
    shape: _Fold,
    group: _Group,
    combiner: Combiner,
    extents: Dims,
    term: Term,
) -> Values:
    total = group.fold(combiner, extents, term)
    for memory, value in zip(_partials(thunk, shape, group.team), total, strict=True):
        memory.store(group.output * shape.parts + group.part, value)
    group.team.f.leave_unless(group.team.f.constant(PRED, False))
    return total


def _gather_parts(
    thunk: OperationThunk, shape: _Fold, group: _Group, combiner: Combiner, _: Dims, __: Term
) -> Values:
    partials, first = _partials(thunk, shape, group.team), group.output * shape.parts
    return group.fold(
        combiner, (shape.parts,), lambda at: [x.load(first + at[0]) for x in partials]
    )


def _task(verb: str, thunk: OperationThunk, shape: _Fold, parts: int, phase: Phase) -> Task:
    size = shape.widest_group(BLOCK)
    needs_barriers = size > 1 and (size > WARP or not shape.is_rowwise)
    crew = min(BLOCK, size * power_of_two_above(shape.outputs)) if needs_barriers else WARP
    threads = round_up(shape.outputs * size, max(crew, WARP)) * parts
    cost = shape.cost / (size * parts) + 8 * size.bit_length()
    emit = partial(_emit, thunk, shape, parts, phase)
    name = f"{verb} {thunk.instruction.name}"
    return Task(name, thunk.own_uses(), emit, threads, cost, needs_barriers and crew > WARP)


def _emit(thunk: OperationThunk, shape: _Fold, parts: int, phase: Phase, team: Team) -> None:
    """A *crew*, the threads that can talk to each other, takes a tile of outputs at a time."""
    f, root = team.f, thunk.instruction.called[0].root
    can_exchange = team.has_whole_blocks and len(shape.dtypes) <= EXCHANGE_SLOTS
    crew = f.block if can_exchange and f.block.bit_count() == 1 else WARP
    affordable = max(team.size // (shape.outputs * parts), MIN_COLUMNS if shape.is_rowwise else 1)
    size = min(shape.widest_group(min(crew, BLOCK)), power_of_two_below(affordable))
    width = crew // size
    tiles = -(-shape.outputs // width)
    sources, results = bind(team, thunk)
    in_step = in_step_with(root) if root.opcode != "tuple" else []
    heroes = [inst for inst in in_step if kind_of(inst) is Kind.REDUCTION]

    def emit_tile(number: Affine) -> None:
        job, thread = number.divide(f, crew)[0], f.thread.divide(f, crew)[1]
        part, tile = job.divide(f, tiles)
        column, member = (
            thread.divide(f, size) if shape.is_rowwise else thread.divide(f, width)[::-1]
        )
        output = tile * width + column
        is_busy = output.within(f, shape.outputs)
        if not is_busy.constant:
            output = Affine.of(output.value(f).minimum(shape.outputs - 1), shape.outputs - 1)
        stride = 1 if shape.is_rowwise else width
        group = _Group(team, size, stride, member, output, part, parts, is_busy)
        with f.section():
            e = _SharingElements(f, sources, partial(phase, group))
            for inst in heroes:  # First, so that only the thread that stores reads anything else.
                e.parts_at(inst, Index(inst.shape.leaves()[0][1].dims, output))
            emit_at(e, root, Index(iteration_dims(root), output), results)

    team.each(tiles * parts * crew, emit_tile)
