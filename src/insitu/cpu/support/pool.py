"""The thread pool.

A job is a number of tasks. Each thread starts on its own share of them, so that it meets the same
data from one job to the next, and then helps with the others'. The caller takes part, and never
waits for a worker that has not arrived. A second caller runs its job alone.
"""

from __future__ import annotations

from collections.abc import Callable

from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu.resources import MAX_THREADS
from insitu.cpu.support.interrupts import hold_interrupts
from insitu.cpu.support.system import (
    LINE,
    Shared,
    flush_subnormals,
    now,
    pause,
    start_thread,
)
from insitu.hlo.shape import PRED, S32, S64

RUN_TASKS = (
    "insitu_run_tasks"  # (task(context, number, thread), context, count, whether to run alone)
)
SPIN_NANOSECONDS = 400_000

# What workers poll is in one cache line, apart from the rest.
_EPOCH, _OPEN, _INSIDE, _TASK, _CONTEXT, _COUNT, _ASLEEP = range(0, 56, 8)
_BUSY, _STARTED = 2 * LINE, 2 * LINE + 8
_MUTEX, _WAKE, _NEXT = 4 * LINE, 6 * LINE, 8 * LINE
STATE = Shared("pool", _NEXT + 2 * LINE * MAX_THREADS)


def define(unit: Unit) -> None:
    STATE.define(unit)
    _work(unit)
    _worker(unit)
    _run_tasks(unit)


def _repeat_while(f: Function, test: Callable[[], Value], body: Callable[[], object]) -> None:
    def step(state: Values) -> Values:
        body()
        return state

    f.while_loop([], lambda _: test(), step)


def _spin_while(f: Function, test: Callable[[], Value], patient: Callable[[], Value]) -> None:
    """Poll. Now and then, let another thread have the core, and ask whether to go on."""

    def go_on(state: Values) -> Value:
        return test() & state[1]

    def poll(state: Values) -> list[Value]:
        pause(f)

        def look_up() -> list[Value]:
            f.call_for(S32, "sched_yield")
            return [patient()]

        polls = state[0] + 1
        return [polls, *f.switch((polls & 1023).equals(0), [look_up, lambda: [state[1]]])]

    f.while_loop([f.index(0), f.constant(PRED, True)], go_on, poll)


def _takers(count: Value) -> Value:
    """How many threads a job is shared among."""
    return count.minimum(count.f.target.threads)


def _work(unit: Unit) -> None:
    f = Function(unit, [S64])
    (thread,) = f.parameters
    task, context = (f.load(STATE.field(f, offset), POINTER) for offset in (_TASK, _CONTEXT))
    count = f.load(STATE.field(f, _COUNT), S64)
    threads = _takers(count)
    with f.loop(0, threads) as visit:
        owner = (thread + visit.index) % threads
        counter, end = owner * (2 * LINE) + _NEXT, (owner + 1) * count / threads

        def run(state: Values) -> Values:
            f.call(task, context, state[0], thread)
            return [STATE.update(f, "add", counter, 1)]

        def take() -> None:
            f.while_loop([STATE.update(f, "add", counter, 1)], lambda s: s[0] < end, run)

        f.when(STATE.read(f, counter) < end, take)  # Looking does not take the line from others.
    unit.define(f, "work", "internal")


def _worker(unit: Unit) -> None:
    f = Function(unit, [S64])
    mutex, wake = STATE.field(f, _MUTEX), STATE.field(f, _WAKE)
    flush_subnormals(f, True)

    def take_part() -> None:
        STATE.update(f, "add", _INSIDE, 1)
        f.when(STATE.read(f, _OPEN).differs(0), lambda: f.call("work", *f.parameters))
        STATE.update(f, "sub", _INSIDE, 1)

    def serve(seen: Value) -> list[Value]:
        def is_idle() -> Value:
            return STATE.read(f, _EPOCH).equals(seen)

        def still_idle_once_marked() -> Value:
            STATE.update(f, "xchg", _ASLEEP, 1)
            return is_idle()

        def sleep() -> None:
            f.call("pthread_mutex_lock", mutex)
            _repeat_while(
                f, still_idle_once_marked, lambda: f.call("pthread_cond_wait", wake, mutex)
            )
            f.call("pthread_mutex_unlock", mutex)

        deadline = now(f) + SPIN_NANOSECONDS
        _spin_while(f, is_idle, lambda: now(f) < deadline)
        f.when(is_idle(), sleep)
        epoch = STATE.read(f, _EPOCH)
        f.when(f.parameters[0] < STATE.read(f, _COUNT), take_part)  # a guess, which is safe
        return [epoch]

    f.while_loop([f.index(0)], lambda _: f.constant(PRED, True), lambda state: serve(state[0]))
    unit.define(f, "worker", "internal")


def _run_tasks(unit: Unit) -> None:
    f, threads = Function(unit, [POINTER, POINTER, S64, S64]), unit.target.threads
    task, context, count, is_alone = f.parameters
    mutex, wake, null = STATE.field(f, _MUTEX), STATE.field(f, _WAKE), f.constant(POINTER, 0)

    def start_workers() -> None:
        f.call("pthread_mutex_init", mutex, null)
        f.call("pthread_cond_init", wake, null)
        with f.loop(1, max(threads, 2)) as worker:  # One that fails to start is never waited for.
            start_thread(f, "worker", worker.index)
        f.store(STATE.field(f, _STARTED), f.index(1))

    def wake_workers() -> None:
        f.call("pthread_mutex_lock", mutex)
        STATE.update(f, "xchg", _ASLEEP, 0)
        f.call("pthread_cond_broadcast", wake)
        f.call("pthread_mutex_unlock", mutex)

    def together() -> None:
        resume = hold_interrupts(f)  # Workers use this thread's stack.
        f.when(f.load(STATE.field(f, _STARTED), S64).equals(0), start_workers, rare=True)
        takers = _takers(count)
        with f.loop(0, takers) as owner:
            f.store(STATE.field(f, owner.index * (2 * LINE) + _NEXT), owner.index * count / takers)
        for offset, value in ((_TASK, task), (_CONTEXT, context), (_COUNT, count)):
            f.store(STATE.field(f, offset), value)
        STATE.update(f, "xchg", _OPEN, 1)
        STATE.update(f, "add", _EPOCH, 1)
        f.when(STATE.read(f, _ASLEEP).differs(0), wake_workers)
        f.call("work", f.index(0))
        STATE.update(f, "xchg", _OPEN, 0)
        _spin_while(f, lambda: STATE.read(f, _INSIDE).differs(0), lambda: f.constant(PRED, True))
        STATE.update(f, "xchg", _BUSY, 0)
        resume()

    def alone() -> None:
        with f.loop(0, count) as each:
            f.call(task, context, each.index, f.index(0))

    def together_if_free() -> None:
        f.switch(STATE.update(f, "xchg", _BUSY, 1).equals(0), [together, alone])

    if threads == 1:
        alone()
    else:
        f.switch(is_alone.equals(0), [together_if_free, alone])
    unit.define(f, RUN_TASKS)
