"""Lets a loop find out whether it is quicker with its kernels shared or on one thread.

A kernel's cost says what sharing saves, but not what it loses by moving arrays between the cores'
caches. That depends on the kernels around it and on where the threads happen to run, and can triple
the time of a short step. So such a loop now and then tries the other way, and keeps the quicker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Operand, Value
from insitu.cpu.support.system import LINE, Shared, now
from insitu.hlo.shape import S64

END_STEP = "insitu_end_step"  # (a loop's record)

# In nanoseconds.
SETTLING = 200_000  # before a trial is timed, for the workers to wake and the arrays to move
TIMED = 100_000
LONGEST_STEP = 1_000_000  # on all the threads together: longer ones are always shared
PATIENCE, PATIENCE_AFTER_CHANGE = 50, 5  # how many times as long as a trial until the next one

# A loop's record. Callers that run at once share it, which can only spoil their timing.
_ALONE, _LAST, _SKIP, _TOTAL, _STEPS, _RIVAL = range(0, 48, 8)


@contextmanager
def autotuned(f: Function) -> Iterator[Callable[[], None]]:
    """Put a loop in here, and call the result at the end of its body."""
    unit, outer = f.unit, f.unit.tuned_loop
    unit.loop_count += 1
    name = unit.tuned_loop = f"autotune{unit.loop_count}"

    def end_step() -> None:
        if name in unit.declarations:
            f.call(END_STEP, f.symbol(name))

    yield end_step
    if name in unit.declarations:
        f.store(f.symbol(name).offset(_LAST), f.index(0))  # What follows is not part of a step.
    unit.tuned_loop = outer


def runs_alone(f: Function) -> Value:
    """1 if a kernel that could be shared should not be just now, and otherwise 0."""
    if (name := f.unit.tuned_loop) is None:
        return f.index(0)
    if name not in f.unit.declarations:
        f.unit.declarations[name] = ""
        Shared(name, LINE).define(f.unit)
    return f.load(f.symbol(name).offset(_ALONE), S64)


def define(unit: Unit) -> None:
    f = Function(unit, [POINTER])
    (record,) = f.parameters
    alone, last, skip, total, steps, rival = (
        f.load(record.offset(at), S64) for at in (_ALONE, _LAST, _SKIP, _TOTAL, _STEPS, _RIVAL)
    )
    time = now(f)
    total, steps = total + (time - last), steps + 1

    def put(values: dict[int, Operand]) -> None:
        for at, value in values.items():
            f.store(record.offset(at), f.index(value))

    def begin_trial() -> None:
        mean = (total / steps).maximum(1)
        is_short = alone.differs(0) | (mean * unit.target.threads < LONGEST_STEP)
        f.when(is_short, lambda: put({_ALONE: alone ^ 1, _RIVAL: mean, _SKIP: SETTLING}))

    def end_trial() -> None:
        has_won = total / steps < rival - rival / 8
        patience = has_won.select(f.index(PATIENCE_AFTER_CHANGE), f.index(PATIENCE))
        wait = patience * (total + SETTLING)
        put({_ALONE: has_won.select(alone, alone ^ 1), _RIVAL: 0, _SKIP: wait})

    def conclude() -> None:
        put({_TOTAL: 0, _STEPS: 0})
        f.switch(rival.equals(0), [begin_trial, end_trial])

    def measure() -> None:
        put({_TOTAL: total, _STEPS: steps})
        f.when((total >= TIMED) & (steps > 1), conclude)

    def count_step() -> None:
        f.switch(skip > 0, [lambda: put({_SKIP: skip - (time - last)}), measure])

    put({_LAST: time})
    f.when(last.differs(0), count_step)
    unit.define(f, END_STEP)
