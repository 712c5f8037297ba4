"""Turns a program's thunks into commands, and the PTX of their kernels. This needs no GPU.

Thunks first become *steps*: tasks, calls of other people's code, and the same loops and branches
around them. Runs of modest steps then share one kernel, and the rest each get a node.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby

from insitu.analysis.loops import progressions
from insitu.codegen.values import Value
from insitu.cuda import commands as c
from insitu.cuda.blocks import block_kernel, fits_in_block
from insitu.cuda.kernels import Kernels, has_loop
from insitu.cuda.layout import Layout
from insitu.cuda.operations import operation_for
from insitu.cuda.placement import Counters, Unplaced, memcpy, place
from insitu.cuda.ptx import ptx_of
from insitu.cuda.regions import region_task
from insitu.cuda.rows import join_chains
from insitu.cuda.tasks import Task, handle_task, task_for
from insitu.cuda.timing import Clocks
from insitu.cuda.windows import Window, copied_windows
from insitu.hlo.shape import PRED, U32
from insitu.memory.buffers import Buffer
from insitu.runtime import thunks as t
from insitu.runtime.program import Program
from insitu.runtime.summaries import Named, summarise

MAX_UNROLLED_STEPS = 1024
MAX_STEPS_PER_KERNEL = 64  # The driver's compile time grows faster than a kernel does.
MIN_DRIVER_COPY_BYTES = 1 << 20  # Below this, a kernel starts sooner than a memcpy or memset node.


@dataclass(frozen=True)
class _Scope:
    """What surrounds a sequence of steps."""

    is_repeated: bool = False
    counters: Counters = field(default_factory=dict)


_IN_A_LOOP = _Scope(is_repeated=True)


@dataclass(frozen=True)
class Recording:
    layout: Layout
    commands: list[t.Thunk]
    ptx: str
    clocks: Clocks | None  # if it is timed


def record(program: Program, timed: bool, unnestable: Collection[str] = ()) -> Recording:
    """`unnestable` names the library calls that the body of a conditional node cannot hold."""
    kernels = Kernels(Layout(program))
    commands = _Recorder(kernels, unnestable).record(_steps(program.thunks))
    clocks = Clocks(kernels, commands) if timed else None
    return Recording(kernels.layout, commands, ptx_of(kernels.unit), clocks)


class _Recorder:
    def __init__(self, kernels: Kernels, unnestable: Collection[str]) -> None:
        self.layout, self._kernels, self._unnestable = kernels.layout, kernels, unnestable
        self._handles = count()
        self._users: dict[Buffer, set[t.Thunk]] = defaultdict(set)

    def record(self, steps: Sequence[t.Thunk]) -> list[t.Thunk]:
        self._note_users(steps)
        return self._commands(steps, _Scope())

    def _note_users(self, steps: Sequence[t.Thunk]) -> None:
        for step in t.walk(steps):
            for buffer, _ in step.own_uses():
                self._users[buffer].add(step)

    def _commands(self, steps: Sequence[t.Thunk], scope: _Scope) -> list[t.Thunk]:
        flat = [each for step in steps for each in self._in_graph(step, scope)]
        commands: list[t.Thunk] = []
        for fits, group in groupby(join_chains(self._kernels, flat), fits_in_block):
            run = list(group)
            length = MAX_STEPS_PER_KERNEL if fits else 1
            for start in range(0, len(run), length):
                commands += self._run_as_commands(run[start : start + length], scope)
        return commands

    def _run_as_commands(self, run: list[t.Thunk], scope: _Scope) -> Sequence[t.Thunk]:
        first = run[0]
        if isinstance(first, c.Command):
            return [first]
        if len(run) == 1 and isinstance(first, Task) and not has_loop(first):
            node = self._driver_node(first, scope)
            return (
                [replace(node, source=first.source)] if node else self._kernels.across_grid(first)
            )
        return block_kernel(self._kernels, run, self._users, scope.is_repeated)

    def _driver_node(self, task: Task, scope: _Scope) -> c.Command | None:
        ends = None
        match task.origin:
            case t.FillThunk(target=target) as fill if target.size >= MIN_DRIVER_COPY_BYTES:
                return None if target.pool else self._memset(task, fill)
            case t.CopyThunk(target=target, source=source):
                ends = Window.whole(target), Window.whole(source)
            case t.KernelThunk() as kernel:
                ends = copied_windows(kernel)
        if not ends or ends[0].size < MIN_DRIVER_COPY_BYTES:
            return None
        return memcpy(task.name, *ends, self.layout, scope.counters)

    def _memset(self, task: Task, fill: t.FillThunk) -> c.Memset | None:
        data, size, target = fill.element.tobytes() * 4, fill.target.size, fill.target
        for width in (4, 2, 1):
            if size % width == 0 and data == data[:width] * (len(data) // width):
                pattern = int.from_bytes(data[:width], "little"), width, size // width
                return c.Memset(task.name, self.layout.place(target), *pattern, uses=task.uses)
        return None

    def _in_graph(self, step: t.Thunk, scope: _Scope) -> Iterator[t.Thunk]:
        """A loop or a branch that is too much for one block becomes commands around a body."""
        if isinstance(step, Unplaced):
            placed = place(step, self.layout, scope.counters, self._handle)
            self._note_users(placed)
            yield from placed
        elif not step.sequences or fits_in_block(step):
            yield step
        elif isinstance(step, t.WhileThunk):
            yield from self._loop(step, scope)
        else:
            assert isinstance(step, t.ConditionalThunk)
            yield from self._branch(step, scope)

    def _is_driven_by_host(self, step: t.Thunk) -> bool:
        calls = (each.call for each in t.walk([step]) if isinstance(each, Unplaced))
        return c.needs_host(step) or any(call and call.name in self._unnestable for call in calls)

    def _loop(self, step: t.WhileThunk, scope: _Scope) -> Iterator[t.Thunk]:
        name, uses, on_host = step.instruction.name, step.own_uses(), self._is_driven_by_host(step)
        source = step.instruction.source
        if trips := _unrolling(step)[0]:
            # The host launches one and the same graph for every trip.
            counters = {} if on_host else progressions(step.instruction, trips)
            body = self._commands(step.body, _Scope(True, counters))
            yield c.Repeat(name, [body], trips, uses=uses, source=source)
        elif on_host:
            bodies = [self._commands(steps, _IN_A_LOOP) for steps in step.sequences]
            yield c.HostWhile(
                name, bodies, self.layout.place(step.predicate), uses=uses, source=source
            )
        else:
            self._share_inputs_of_condition(step)
            handle = self._handle()
            test = [*step.condition, handle_task(handle, step.predicate, _predicate)]
            for each in test:
                yield from self._in_graph(each, scope)
            body = self._commands([*step.body, *test], _IN_A_LOOP)
            yield c.While(name, [body], handle, uses=uses, resources={handle.name}, source=source)

    def _share_inputs_of_condition(self, loop: t.WhileThunk) -> None:
        """The condition is recorded twice, so what it takes in is no one kernel's own."""
        inside = set(t.walk(loop.condition))
        for buffer, _ in (use for step in loop.condition for use in step.buffer_uses()):
            if not self._users[buffer] <= inside:
                self._users[buffer].add(loop)

    def _branch(self, step: t.ConditionalThunk, scope: _Scope) -> Iterator[t.Thunk]:
        name, source, uses = step.instruction.name, step.instruction.source, step.own_uses()
        bodies = [self._commands(branch, _Scope(scope.is_repeated)) for branch in step.branches]
        is_predicate = step.instruction.operands[0].shape.dtype is PRED

        def number(pointer: Value) -> Value:
            if is_predicate:
                return _predicate(pointer) ^ 1
            return pointer.f.load(pointer, U32).minimum(len(bodies) - 1)

        if self._is_driven_by_host(step):
            selector = self.layout.place(step.selector)
            yield c.HostSwitch(name, bodies, selector, is_predicate, uses=uses, source=source)
        else:
            handle = self._handle()
            yield handle_task(handle, step.selector, number)
            yield c.Switch(name, bodies, handle, uses=uses, resources={handle.name}, source=source)

    def _handle(self) -> c.Handle:
        return c.Handle(f"handle {next(self._handles)}")


def _predicate(pointer: Value) -> Value:
    return pointer.f.load(pointer, PRED).resize(U32)


def _steps(thunks: Sequence[t.Thunk]) -> list[t.Thunk]:
    steps: list[t.Thunk] = []
    for thunk in thunks:
        for step in _steps_of(thunk):
            if isinstance(step, Named):
                step.source = summarise(thunk)[1]
            steps.append(step)
    return [step for step in steps if not isinstance(step, Task) or step.threads]


def _steps_of(thunk: t.Thunk) -> Sequence[t.Thunk]:
    match thunk:
        case t.RegionThunk():
            return [region_task(thunk)]
        case t.OperationThunk():
            return operation_for(thunk.instruction).steps(thunk)
        case t.WhileThunk(condition=condition, body=body):
            return [replace(thunk, condition=_steps(condition), body=_steps(body))]
        case t.ConditionalThunk(branches=branches):
            return [replace(thunk, branches=[*map(_steps, branches)])]
    return [task_for(thunk)]


def _unrolling(step: t.Thunk) -> tuple[int, int]:
    """For how many trips it is unrolled, if at all, and how many steps it then is.

    Inner loops have the first claim, as they take the most trips.
    """
    if fits_in_block(step):
        return 0, 1
    if isinstance(step, t.WhileThunk):
        body, trips = sum(_unrolling(each)[1] for each in step.body), step.trip_count
        if trips and trips * max(body, 1) <= MAX_UNROLLED_STEPS:
            return trips, trips * body
        return 0, body + len(step.condition)
    return 0, 1 + sum(_unrolling(each)[1] for each in step.inner())
