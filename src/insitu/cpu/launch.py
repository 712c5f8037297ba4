"""Calls a kernel, on the calling thread or across the pool, by a cost model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from insitu.codegen.function import Function, Values
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu.support import RUN_TASKS, thread_count
from insitu.hlo import Instruction
from insitu.hlo.shape import S64
from insitu.memory.buffers import POINTER_BYTES

MIN_TASK_COST = 12_000  # vector instructions, a few microseconds: less is not worth a hand-over
TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Site:
    """The place in a program where an operation runs, and the pointers that it works on."""

    f: Function
    instruction: Instruction
    operands: list[Value]
    results: list[Value]  # one that shares an operand's memory is the same object
    scratch: Value | None


@dataclass(frozen=True)
class Routine:
    """How the CPU runs one kind of operation."""

    emit: Callable[[Site], None]
    scratch_size: Callable[[Instruction, Target], int] = lambda *_: 0  # for all threads together
    can_share: Callable[[Instruction, int, int], bool] = lambda *_: False  # operand, result


@dataclass(frozen=True)
class Share:
    """One call of a kernel, which does the units of work from `begin` up to `end`."""

    f: Function
    arguments: list[Value]
    begin: Value
    end: Value
    thread: Value  # below `thread_count()`, and different for calls that run at once
    units: int  # in all the calls together

    def slot(self, count: int) -> Value:
        """Which of min(count, units) work spaces is this call's.

        `count` is the number of threads, or else the number of tasks that the cost asks for.
        """
        if count >= self.units or count == 1:
            return self.begin
        if count == thread_count():
            return self.thread
        return (self.begin * count + (self.units - 1)) / self.units


Kernel = Callable[[Share], None]


def draft(unit: Unit, arguments: Values, units: int, kernel: Kernel) -> Function:
    """The kernel as a function that does all the work. It is not yet part of the unit."""
    f = Function(unit, [argument.dtype for argument in arguments])
    kernel(Share(f, f.parameters, f.index(0), f.index(units), f.index(0), units))
    return f


def launch(
    f: Function, arguments: Values, units: int, kernel: Kernel, whole: Function | None = None
) -> None:
    """Run a kernel. Its result must not depend on how the units are shared out.

    The arguments are pointers or 64-bit integers. `whole` is its draft, if one has been made.
    """
    whole = whole or draft(f.unit, arguments, units, kernel)
    threads = thread_count()
    tasks = min(units, int(whole.cost // MIN_TASK_COST), threads * TASKS_PER_THREAD)
    if tasks < 2 or threads == 1:
        f.call(f.unit.define(whole), *arguments)
        return
    tasks -= tasks % threads if tasks > threads else 0
    task = Function(f.unit, [POINTER, S64, S64])
    context, number, thread = task.parameters
    given = [task.load(context.offset(POINTER_BYTES * n), x.dtype) for n, x in enumerate(arguments)]
    begin, end = number * units / tasks, (number + 1) * units / tasks
    kernel(Share(task, given, begin, end, thread, units))
    name = f.unit.define(task)
    f.unit.worker_stack_bytes = max(f.unit.worker_stack_bytes, f.unit.stack_depths[name])
    f.call(RUN_TASKS, f.symbol(name), _on_stack(f, arguments), f.index(tasks))


def _on_stack(f: Function, values: Sequence[Value]) -> Value:
    block = f.allocate(POINTER_BYTES * len(values))
    for n, value in enumerate(values):
        f.store(block.offset(POINTER_BYTES * n), value)
    return block
