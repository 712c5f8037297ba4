"""Calls a kernel, on the calling thread or across the pool, by a cost model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from insitu.codegen.function import Function, Values
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu.support import RUN_TASKS
from insitu.cpu.support.autotune import runs_alone
from insitu.hlo import Instruction
from insitu.hlo.shape import S64
from insitu.memory.buffers import POINTER_BYTES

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
    thread: Value  # below the target's `threads`, and different for calls that run at once
    units: int  # in all the calls together

    def slot(self, count: int) -> Value:
        """Which of min(count, units) work spaces is this call's.

        `count` is the number of threads, or else the number of tasks that the cost asks for.
        """
        if count >= self.units or count == 1:
            return self.begin
        if count == self.f.target.threads:
            return self.thread
        return (self.begin * count + (self.units - 1)) / self.units


Kernel = Callable[[Share], None]


@dataclass(frozen=True)
class Draft:
    """A kernel's function, which is not yet part of the unit.

    If it has several `units`, it takes a share's begin, end and thread after its arguments.
    """

    f: Function
    units: int

    def launch(self, caller: Function, arguments: Values, most_tasks: int) -> None:
        name, threads = caller.unit.define(self.f), caller.target.threads
        worthwhile = int(self.f.cycles // caller.target.task_cycles)
        tasks = min(self.units, most_tasks, worthwhile, threads * TASKS_PER_THREAD)
        if tasks < 2:
            everything = (0, self.units, 0) if self.units > 1 else ()
            caller.call(name, *arguments, *map(caller.index, everything))
            caller.unshared_cycles += self.f.cycles
            return
        caller.unshared_cycles = math.inf
        tasks -= tasks % threads if tasks > threads else 0
        unit, count = caller.unit, caller.index(tasks)
        unit.worker_stack_bytes = max(unit.worker_stack_bytes, unit.stack_depths[name])
        context = [caller.symbol(name), caller.index(self.units), count, *arguments]
        task = caller.symbol(_define_task(unit, len(arguments)))
        caller.call(RUN_TASKS, task, on_stack(caller, context), count, runs_alone(caller))


def draft(
    unit: Unit, arguments: Values, units: int, kernel: Kernel, is_shared: bool = True
) -> Draft:
    if is_shared and units > 1 and unit.target.threads > 1:
        f = Function(unit, [*(argument.dtype for argument in arguments), S64, S64, S64])
        *given, begin, end, thread = f.parameters
        kernel(Share(f, given, begin, end, thread, units))
        return Draft(f, units)
    f = Function(unit, [argument.dtype for argument in arguments])
    kernel(Share(f, f.parameters, f.index(0), f.index(units), f.index(0), units))
    return Draft(f, 1)


def launch(
    f: Function, arguments: Values, units: int, kernel: Kernel, is_shared: bool = True
) -> None:
    """Run a kernel. Its result must not depend on how the units are shared out.

    The arguments are pointers or 64-bit integers. Unless `is_shared`, it stays on one thread.
    """
    draft(f.unit, arguments, units, kernel, is_shared).launch(f, arguments, units)


@contextmanager
def on_one_thread(unit: Unit) -> Iterator[None]:
    """The functions that are begun in here share no work, since a task is going to call them."""
    kept = unit.target, unit.drafts
    unit.target, unit.drafts = replace(unit.target, threads=1), {}
    yield
    unit.target, unit.drafts = kept


def _define_task(unit: Unit, arity: int) -> str:
    """What the pool calls. One serves every kernel that takes so many 64-bit words."""
    f = Function(unit, [POINTER, S64, S64])
    context, number, thread = f.parameters
    words = (context.offset(POINTER_BYTES * n) for n in range(3 + arity))
    kernel, units, tasks, *arguments = map(f.load, words, [POINTER, S64, S64] + [POINTER] * arity)
    f.call(kernel, *arguments, number * units / tasks, (number + 1) * units / tasks, thread)
    return unit.define(f)


def on_stack(f: Function, values: Sequence[Value]) -> Value:
    block = f.allocate(POINTER_BYTES * len(values))
    for n, value in enumerate(values):
        f.store(block.offset(POINTER_BYTES * n), value)
    return block
