"""Runs a reduction along rows, and the tasks that go on with those rows, as one kernel.

A softmax or a normalisation is such a *chain*. Each block takes the same share of every task, so a
barrier takes the place of a launch and the rows are still in its cache. That is right if every
buffer that one task writes and another touches is touched only in the block's own share of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from insitu.analysis.access import keeps_position, row_length
from insitu.codegen.kernel import iteration_dims
from insitu.cuda.blocks import fits_in_block
from insitu.cuda.commands import Launch
from insitu.cuda.kernels import Kernels, KernelWriter, grid_for
from insitu.cuda.layout import Layout
from insitu.cuda.tasks import Task
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.memory.buffers import Buffer
from insitu.runtime.thunks import KernelThunk, Thunk

MAX_ELEMENTS_PER_THREAD = 16  # More are done sooner by a kernel of their own, with more threads.
MAX_CHAIN = 16


def join_chains(kernels: Kernels, steps: Sequence[Thunk]) -> Iterator[Thunk]:
    """Leaves alone a chain that one block could do."""
    start = 0
    while start < len(steps):
        chain = _chain(kernels.layout, steps[start : start + MAX_CHAIN])
        if len(chain) > 1 and not all(map(fits_in_block, chain)):
            yield from _chain_kernel(kernels, chain)
            start += len(chain)
        else:
            yield steps[start]
            start += 1


def _chain_kernel(kernels: Kernels, chain: list[Task]) -> list[Launch]:
    writer = KernelWriter(kernels, chain, *grid_for(chain[0]))
    f = writer.f
    team = replace(writer.team(f.rank, f.blocks * f.block), in_shares=True)
    for task in chain:
        with f.section():
            task.emit(team)
        if task is not chain[-1]:
            f.barrier()
    return writer.finish(f"rows of {len(chain)} tasks")


def _chain(layout: Layout, steps: Sequence[Thunk]) -> list[Task]:
    """The longest at the start of these steps. Its first task shapes the grid."""
    first, chain = steps[0], list[Task]()
    if not isinstance(first, Task) or not first.row_threads:
        return []
    blocks, block = grid_for(first)
    threads, shared = blocks * block, dict[Task, set[Buffer]]()
    for task in steps:
        if not isinstance(task, Task) or not isinstance(thunk := task.origin, KernelThunk):
            break
        count = math.prod(iteration_dims(thunk.instruction.called[0].root))
        if task.row_threads:
            fits = (task.row_threads, count * task.row_threads) == (first.row_threads, threads)
        else:
            fits = count % blocks == 0 and count <= MAX_ELEMENTS_PER_THREAD * threads
        shared[task] = _touched_in_shares(thunk, blocks) if fits else set()
        if not shared[task] or (chain and not _can_follow(layout, task, chain, shared)):
            break
        chain.append(task)
    return chain


def _can_follow(
    layout: Layout, task: Task, chain: list[Task], shared: dict[Task, set[Buffer]]
) -> bool:
    """Whether it has to wait for the chain, and then only for its own block."""
    verdicts = [
        a in shared[earlier]
        and b in shared[task]
        and (layout.place(a), a.size) == (layout.place(b), b.size)
        for earlier in chain
        for a, writes_a in earlier.uses
        for b, writes_b in task.uses
        if (writes_a or writes_b) and layout.overlap(a, b)
    ]
    return bool(verdicts) and all(verdicts)


def _touched_in_shares(thunk: KernelThunk, blocks: int) -> set[Buffer]:
    """The buffers of which each block touches only its share, or none if the results are not."""
    body, buffers = thunk.instruction.called[0], [*thunk.operands, *thunk.results]
    folds = (inst for inst in body.instructions if kind_of(inst) is Kind.REDUCTION)
    if thunk.instruction.attrs["kind"] != "kLoop" or any(buffer.pool for buffer in buffers):
        return set()
    if not all(map(row_length, folds)):
        return set()
    pairs = zip(body.parameters, thunk.operands, strict=True)
    return {*buffers} - {buffer for x, buffer in pairs if not _is_read_in_shares(body, x, blocks)}


def _is_read_in_shares(body: Computation, parameter: Instruction, blocks: int) -> bool:
    derived = {parameter}
    for inst in body.instructions:
        if inst.opcode != "tuple" and not derived.isdisjoint(inst.operands):
            if not (keeps_position(inst) or row_length(inst) or _repeats_along_rows(inst)):
                return False
            derived.add(inst)
    return all(inst.shape.size % blocks == 0 for inst in derived)


def _repeats_along_rows(inst: Instruction) -> bool:
    if inst.opcode != "broadcast":
        return False
    axes = inst.attrs["dimensions"]
    leading = math.prod(inst.shape.dims[: max(axes, default=-1) + 1])
    return list(axes) == sorted(axes) and leading == inst.operands[0].shape.size
