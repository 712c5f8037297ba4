"""Makes kernels of tasks, and gathers them in one module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from insitu.codegen.addresses import Addresses
from insitu.codegen.index import Affine
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cuda.commands import Argument, Handle, Launch
from insitu.cuda.layout import Layout, Place
from insitu.cuda.ptx import TARGET
from insitu.cuda.tasks import BLOCK, Task
from insitu.cuda.threads import WARP, KernelFunction, Team, round_up
from insitu.hlo.shape import U64, DType
from insitu.memory.buffers import POINTER_BYTES, Buffer, Space
from insitu.runtime.summaries import commonest, summarise
from insitu.runtime.thunks import Thunk, WhileThunk, walk

MANY_THREADS = 1 << 15  # Fewer go in smaller blocks, to reach more multiprocessors.
MAX_PARAMETERS = 32_764 // POINTER_BYTES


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

    def across_grid(self, task: Task) -> list[Launch]:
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


def has_loop(step: Thunk) -> bool:
    return any(
        isinstance(each, WhileThunk) or (isinstance(each, Task) and each.has_loop)
        for each in walk([step])
    )


class KernelWriter:
    """One kernel. It gains a parameter for each address or handle that its code asks for.

    A lone task takes each buffer's address, so that tasks on different buffers can share code.
    Others take each allocation's, which are fewer. What does not fit among the parameters is in a
    table, which other kernels fill first.
    """

    def __init__(self, kernels: Kernels, steps: Sequence[Thunk], blocks: int, block: int) -> None:
        self.kernels, self.layout = kernels, kernels.layout
        self.f = KernelFunction(kernels.unit, blocks, block)
        self.uses = list(dict.fromkeys(use for step in steps for use in step.buffer_uses()))
        self.resources = {resource for step in steps for resource in step.resource_uses()}
        self.is_lone = len(steps) == 1 and isinstance(steps[0], Task)
        self.arguments: dict[Place | Handle, Value] = {}
        self._source = commonest(summarise(x)[1] for x in [*filter(has_loop, steps)] or steps)
        self._table: Value | None = None
        self._in_table: dict[Place | Handle, int] = {}

    def argument(self, key: Place | Handle, dtype: DType, is_read_only: bool = False) -> Value:
        if key not in self.arguments and len(self.arguments) < MAX_PARAMETERS - 1:
            self.arguments[key] = self.f.parameter(dtype, is_read_only)
        if key in self.arguments:
            return self.arguments[key]
        self._table = self._table or self.f.parameter(POINTER, is_read_only=True)
        number = self._in_table.setdefault(key, len(self._in_table))
        return self.f.load(self._table.offset(number, POINTER), dtype, fixed=True)

    def home(self, buffer: Buffer) -> Value:
        place = self.layout.place(buffer)
        key = place if self.is_lone else place._replace(offset=0)
        start = self.arguments.get(key) or self.argument(key, POINTER, self._is_read_only(buffer))
        return start.offset(place.offset - key.offset)

    def _is_read_only(self, buffer: Buffer) -> bool:
        if buffer.space in (Space.ARGUMENT, Space.CONSTANT):
            return True
        written = (other for other, writes in self.uses if writes)
        return self.is_lone and not any(self.layout.overlap(buffer, other) for other in written)

    def handle(self, handle: Handle) -> Value:
        return self.argument(handle, U64)

    def team(self, rank: Affine, size: int, moved: Mapping[Buffer, Value] = {}) -> Team:
        """`moved` has the buffers that are somewhere other than their homes."""
        addresses = Addresses(self.f, lambda buffer: moved.get(buffer) or self.home(buffer))
        return Team(self.f, addresses, self.handle, rank, size)

    def finish(self, name: str) -> list[Launch]:
        f, arguments, fills = self.f, list[Argument](self.arguments), []
        if rest := list(self._in_table):
            arguments.append(table := self.layout.reserve(POINTER_BYTES * len(rest)))
            self.resources.add(resource := f"table at {table.offset}")
            for n in range(0, len(rest), MAX_PARAMETERS - 1):
                start = table._replace(offset=table.offset + POINTER_BYTES * n)
                fills.append(self._fill(start, rest[n : n + MAX_PARAMETERS - 1], resource))
        shape = (f.blocks, 1, 1), (f.block, 1, 1), f.shared_bytes
        function = self.kernels.define(f)
        own = Launch(name, function, *shape, arguments, uses=self.uses, resources=self.resources)
        own.source = self._source
        return [*fills, own]

    def _fill(self, table: Place, entries: list[Place | Handle], resource: str) -> Launch:
        f = KernelFunction(self.kernels.unit, 1, 1)
        start = f.parameter(POINTER)
        for number in range(len(entries)):
            f.store(start.offset(number, U64), f.parameter(U64))
        name, one = f"table of {len(entries)} addresses", (1, 1, 1)
        function = self.kernels.define(f)
        return Launch(name, function, one, one, 0, [table, *entries], resources={resource})
