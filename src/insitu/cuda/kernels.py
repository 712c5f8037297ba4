"""Makes kernels of tasks, and gathers them in one module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from insitu.codegen.addresses import Addresses
from insitu.codegen.index import Affine
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cuda.commands import Handle, Launch
from insitu.cuda.layout import Layout, Place
from insitu.cuda.ptx import TARGET
from insitu.cuda.tasks import BLOCK, Task
from insitu.cuda.threads import WARP, KernelFunction, Team, round_up
from insitu.hlo.shape import U64
from insitu.memory.buffers import Buffer, Space
from insitu.runtime.thunks import Thunk

MANY_THREADS = 1 << 15  # Fewer go in smaller blocks, to reach more multiprocessors.


class Kernels:
    """The kernels of one program. Equal ones are emitted once."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.unit = layout, Unit(TARGET)
        self._names: dict[str, str] = {}

    def define(self, f: KernelFunction) -> str:
        text = f.text()
        if text not in self._names:
            self._names[text] = self.unit.define(f, f"k{len(self._names)}", "ptx_kernel")
        return self._names[text]

    def across_grid(self, task: Task) -> Launch:
        """A kernel with a thread for each that the task can keep busy."""
        blocks, block = grid_for(task)
        writer = KernelWriter(self, [task], blocks, block)
        task.emit(writer.team(writer.f.rank, blocks * block))
        return writer.finish(task.name)


def grid_for(task: Task) -> tuple[int, int]:
    """The number of blocks, and the threads of each."""
    largest = BLOCK if task.needs_barriers or task.threads >= MANY_THREADS else BLOCK // 2
    block = min(largest, team_size(task))
    return -(-task.threads // block), block


def team_size(task: Task) -> int:
    return 1 if task.threads == 1 else round_up(task.threads, WARP)


class KernelWriter:
    """One kernel. It gains a parameter for each address or handle that its code asks for.

    A lone task takes each buffer's address, so that tasks on different buffers can share code.
    Others take each allocation's, because they may use more buffers than parameters are allowed.
    """

    def __init__(self, kernels: Kernels, steps: Sequence[Thunk], blocks: int, block: int) -> None:
        self.kernels, self.layout = kernels, kernels.layout
        self.f = KernelFunction(kernels.unit, blocks, block)
        self.uses = list(dict.fromkeys(use for step in steps for use in step.buffer_uses()))
        self.resources = {resource for step in steps for resource in step.resource_uses()}
        self.is_lone = len(steps) == 1 and isinstance(steps[0], Task)
        self.arguments: dict[Place | Handle, Value] = {}

    def home(self, buffer: Buffer) -> Value:
        place = self.layout.place(buffer)
        key = place if self.is_lone else place._replace(offset=0)
        if key not in self.arguments:
            self.arguments[key] = self.f.parameter(POINTER, self._is_read_only(buffer))
        return self.arguments[key].offset(place.offset - key.offset)

    def _is_read_only(self, buffer: Buffer) -> bool:
        if buffer.space in (Space.ARGUMENT, Space.CONSTANT):
            return True
        written = (other for other, writes in self.uses if writes)
        return self.is_lone and not any(self.layout.overlap(buffer, other) for other in written)

    def handle(self, handle: Handle) -> Value:
        if handle not in self.arguments:
            self.arguments[handle] = self.f.parameter(U64)
        return self.arguments[handle]

    def team(self, rank: Affine, size: int, moved: Mapping[Buffer, Value] = {}) -> Team:
        """`moved` has the buffers that are somewhere other than their homes."""
        addresses = Addresses(self.f, lambda buffer: moved.get(buffer) or self.home(buffer))
        return Team(self.f, addresses, self.handle, rank, size)

    def finish(self, name: str) -> Launch:
        f = self.f
        return Launch(
            name,
            self.kernels.define(f),
            (f.blocks, 1, 1),
            (f.block, 1, 1),
            f.shared_bytes,
            list(self.arguments),
            uses=self.uses,
            resources=self.resources,
        )
