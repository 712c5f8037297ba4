"""Runs many modest tasks, with the loops and branches around them, as one block of threads.

A barrier takes the place of a launch. Tasks that need not wait for each other go to different
warps, and as many buffers as fit live in shared memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from insitu.codegen.function import Values
from insitu.codegen.index import Affine
from insitu.codegen.values import Value
from insitu.cuda.commands import Launch
from insitu.cuda.kernels import Kernels, KernelWriter, has_loop, team_size
from insitu.cuda.tasks import BLOCK, Task, Words
from insitu.cuda.threads import (
    EXCHANGE_SLOTS,
    MAX_SHARED_BYTES,
    WARP,
    WORD_BYTES,
    power_of_two_above,
    round_up,
)
from insitu.hlo import DType
from insitu.hlo.shape import PRED
from insitu.memory.buffers import Buffer, Space
from insitu.runtime.graph import execution_graph
from insitu.runtime.thunks import BufferUse, ConditionalThunk, Thunk, WhileThunk, walk

MAX_BLOCK = 512  # Each thread can still have 128 registers.
NODE_WORK = 120_000  # what one block does in the time that a graph takes to start a node
LOOP_NODES = 4  # the nodes that one trip of a WHILE node is worth
CACHED_SPEEDUP = 2  # In a loop, the data is in shared memory or the first cache.
REDUCTION_BYTES = 8 * MAX_BLOCK * EXCHANGE_SLOTS  # of shared memory, left for the tasks themselves
REPEATED_STAGING_BYTES = 4096

Users = Mapping[Buffer, set[Thunk]]


def fits_in_block(step: Thunk) -> bool:
    """Whether one block would finish it sooner than nodes of the graph would."""
    leaves = [each for each in walk([step]) if not each.sequences]
    tasks = [each for each in leaves if isinstance(each, Task)]
    if len(tasks) < len(leaves):
        return False
    nodes = len(tasks)
    if isinstance(step, WhileThunk):
        nodes = (nodes + LOOP_NODES) * CACHED_SPEEDUP
    # A loop inside runs many times, so what surrounds it does not make up for it.
    loops_fit = all(fits_in_block(inner) for inner in step.inner() if inner.sequences)
    return loops_fit and sum(t.work for t in tasks if t.threads > WARP) <= NODE_WORK * nodes


def block_kernel(
    kernels: Kernels, steps: list[Thunk], users: Users, is_repeated: bool
) -> list[Launch]:
    """`users` has the steps, in the whole program, that use each buffer."""
    staging = _choose_staging(kernels, steps, users, is_repeated)
    tasks = [each for each in walk(steps) if isinstance(each, Task)]
    wanted = [*map(team_size, tasks), *(Words.of(b).count // 4 for b in staging.loaded)]
    wanted += [WARP * len(tasks) // 2] if max(wanted) > 1 else []
    limit = BLOCK if any(task.is_register_hungry for task in tasks) else MAX_BLOCK
    writer = KernelWriter(kernels, steps, 1, min(power_of_two_above(max(wanted)), limit))
    _Block(writer, staging).run(steps)
    kind = "loop" if any(map(has_loop, steps)) else "sequence"
    return writer.finish(f"{kind} of {len(tasks)} tasks" if len(tasks) > 1 else tasks[0].name)


@dataclass(frozen=True)
class _Staging:
    shared: list[Buffer]
    loaded: list[Buffer]  # those that are also used outside the kernel
    stored: list[Buffer]


def _choose_staging(
    kernels: Kernels, steps: list[Thunk], users: Users, is_repeated: bool
) -> _Staging:
    """The smallest first. Only a loop makes it worth copying a buffer in and out."""
    inside = set(walk(steps))
    uses = [use for step in steps for use in step.buffer_uses() if use.buffer.size]
    buffers, written = list(dict.fromkeys(b for b, _ in uses)), {b for b, w in uses if w}
    looped = {b for step in steps if has_loop(step) for b, _ in step.buffer_uses()}

    def is_private(buffer: Buffer) -> bool:
        return kernels.layout.is_temporary(buffer) and users[buffer] <= inside

    def can_be_copied(buffer: Buffer) -> bool:
        """Two that have the same bytes at different times are not both alive at the ends."""
        if buffer not in looped or (is_repeated and buffer.size > REPEATED_STAGING_BYTES):
            return False
        others = (other for other in buffers if other is not buffer and other not in shared)
        return not any(kernels.layout.overlap(buffer, other) for other in others)

    shared: dict[Buffer, None] = {}
    room = MAX_SHARED_BYTES - REDUCTION_BYTES
    for buffer in sorted(buffers, key=lambda b: (not is_private(b), b not in written, b.size)):
        size = round_up(buffer.size, WORD_BYTES)
        if size <= room and (buffer.pool is None or is_private(buffer.pool.cells)):
            if is_private(buffer) or can_be_copied(buffer):
                shared[buffer], room = None, room - size
    loaded = [buffer for buffer in shared if not is_private(buffer)]
    return _Staging(list(shared), loaded, [buffer for buffer in loaded if buffer in written])


@dataclass(eq=False)
class _Relocated(Thunk):
    """A step whose buffers in shared memory no longer lie over any others."""

    step: Thunk
    apart: Mapping[Buffer, Buffer]

    def own_uses(self) -> list[BufferUse]:
        return [BufferUse(self.apart.get(b, b), writes) for b, writes in self.step.buffer_uses()]

    def resource_uses(self) -> set[str]:
        return self.step.resource_uses()


class _Block:
    def __init__(self, writer: KernelWriter, staging: _Staging) -> None:
        self.writer, self.f, self.staging = writer, writer.f, staging
        self.shared = {buffer: self.f.shared(buffer.size) for buffer in staging.shared}
        self.apart = {  # Each is in a result of its own, that the program does not have.
            b: Buffer(b.size, b.name, Space.RESULT, -2 - n) for n, b in enumerate(staging.shared)
        }
        self.warp_start = self.f.warp() * WARP
        self.everyone = writer.team(self.f.thread, self.f.block, self.shared)

    def run(self, steps: Sequence[Thunk]) -> None:
        for buffer in self.staging.loaded:
            Words.of(buffer).move(self.everyone, [self.shared[buffer]], [self.writer.home(buffer)])
        self.f.barrier()
        self.sequence(steps)
        for buffer in self.staging.stored:
            Words.of(buffer).move(self.everyone, [self.writer.home(buffer)], [self.shared[buffer]])

    def sequence(self, steps: Sequence[Thunk]) -> None:
        """Each step runs as early as it can. A barrier ends each such level."""
        depths: list[int] = []
        levels: dict[int, list[Thunk]] = {}
        graph = execution_graph([_Relocated(step, self.apart) for step in steps])
        for step, earlier in zip(steps, graph, strict=True):
            depths.append(max((depths[n] + 1 for n in earlier), default=0))
            levels.setdefault(depths[-1], []).append(step)
        for level in levels.values():
            self.side_by_side([step for step in level if isinstance(step, Task)])
            for step in level:
                if isinstance(step, WhileThunk):
                    self.loop(step)
                elif isinstance(step, ConditionalThunk):
                    self.branch(step)
            if isinstance(level[-1], Task) or len(level) > 1:
                self.f.barrier()

    def side_by_side(self, tasks: list[Task]) -> None:
        f, first = self.f, 0
        for task in sorted(tasks, key=lambda task: -task.threads):
            size = f.block if task.needs_barriers else min(team_size(task), f.block)
            first = first if first + size <= f.block else 0
            with f.section():
                rank = f.thread + -first
                if size < f.block:
                    is_mine = (self.warp_start if size > 1 else f.thread) + -first
                    f.leave_unless(is_mine.within(f, size))
                    rank = Affine.of(rank.value(f), size - 1)
                task.emit(self.writer.team(rank, size, self.shared))
            first += round_up(size, WARP)

    def read(self, buffer: Buffer, dtype: DType) -> Value:
        """Every thread has the value before any can overwrite it."""
        value = self.f.load(self.everyone.addresses.of(buffer), dtype)
        self.f.barrier()
        return value

    def loop(self, step: WhileThunk) -> None:
        def test(_: Values) -> Value:
            self.sequence(step.condition)
            return self.read(step.predicate, PRED)

        def body(state: Values) -> Values:
            self.sequence(step.body)
            return state

        if step.trip_count and step.trip_count < 2**63:
            with self.f.loop(0, step.trip_count):
                body(())
        else:
            self.f.while_loop((), test, body)

    def branch(self, step: ConditionalThunk) -> None:
        selector = self.read(step.selector, step.instruction.operands[0].shape.dtype)
        self.f.switch(selector, [partial(self.sequence, branch) for branch in step.branches])
