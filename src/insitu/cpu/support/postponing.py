"""Holds back a signal's exception until the caller of a program has stored its results.

Python runs a pending signal handler as soon as a call returns. If that raised, the results would be
dropped, and with them all that is left of the donated arguments. So the handlers run when the
program ends, and what they raise is raised later: when a loop around the call comes round, or else
after a moment in which wrappers can finish. To the caller it is as if the signal had come then.

A Python handler of our own looks for that point. It marks its signal as pending again each time,
so Python runs it wherever it would run any other.
"""

from __future__ import annotations

import _thread
import ctypes
import dis
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER
from insitu.cpu.support import python
from insitu.cpu.support.interrupts import SIGNAL_ACTION_BYTES, TICK, on_main_thread
from insitu.cpu.support.system import flush_subnormals
from insitu.hlo.shape import S32

POSTPONE_SIGNALS = "insitu_postpone_signals"  # after a program
GRACE_SECONDS = 0.2
OVERTIME_SECONDS = 1.0  # while the user's code is still in the call, or in it again

_Point = tuple[FrameType, int]  # an instruction of a running function


def define(unit: Unit) -> None:
    f = Function(unit)

    def postpone() -> None:
        result = python.apply(python.python_object(f, _postpone), python.take_exception(f))
        f.when(result.equals(0), lambda: f.call("PyErr_WriteUnraisable", f.constant(POINTER, 0)))
        f.call("Py_DecRef", result)

    def run_handlers() -> None:
        restore = flush_subnormals(f, False)
        lock = f.call_for(S32, "PyGILState_Ensure")
        f.when(f.call_for(S32, "PyErr_CheckSignals").differs(0), postpone, rare=True)
        f.call("PyGILState_Release", lock)
        restore()

    f.when(on_main_thread(f), run_handlers)
    unit.define(f, POSTPONE_SIGNALS)


class _Pending:
    """After a call, Python would run our handler inside itself. After a subscript it does not."""

    __getitem__ = staticmethod(_thread.interrupt_main)


class _Reminder:
    """The handler. Its timer ends a sleep or a wait, in which Python would not run it."""

    def __init__(self, exception: BaseException, caller: FrameType, seconds: float) -> None:
        self._call, self._loop_ends = _site(caller), set(_loop_ends(caller))
        self._exception, self._deadline = exception, time.monotonic() + seconds
        self._previous = _swap_handler(self)
        signal.siginterrupt(TICK, True)
        self._timer = threading.Timer(
            GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), TICK)
        )
        self._timer.daemon = True
        with suppress(RuntimeError):  # The process may have no more threads.
            self._timer.start()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_in_call = any((x.f_code, x.f_lasti) == self._call for x in _stack(frame))
        deadline = self._deadline + OVERTIME_SECONDS * is_in_call
        if time.monotonic() >= deadline or (frame and (frame, frame.f_lasti) in self._loop_ends):
            self.cancel()
            raise self._exception
        _Pending()[TICK]

    def cancel(self) -> None:
        self._timer.cancel()
        _swap_handler(signal.SIG_DFL if self._previous is None else self._previous)


def _postpone(exception: BaseException) -> None:
    if isinstance(earlier := signal.getsignal(TICK), _Reminder):
        earlier.cancel()
    origin = exception.__traceback__
    has_waited = origin and origin.tb_frame.f_code is _Reminder.__call__.__code__
    _Reminder(exception, sys._getframe(1), 0 if has_waited else GRACE_SECONDS)
    _Pending()[TICK]


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _site(caller: FrameType) -> tuple[CodeType, int] | None:
    """Where the user's code is. JAX's own Python may still have to hand results back to it."""
    own = (x for x in _stack(caller) if not str(x.f_globals.get("__name__")).startswith("jax."))
    return next(((x.f_code, x.f_lasti) for x in own), None)


def _loop_ends(caller: FrameType) -> Iterator[_Point]:
    """The jumps back to the start of each loop that is running."""
    for frame in _stack(caller):
        for each in dis.get_instructions(frame.f_code):
            if each.opcode in dis.hasjrel and each.argval <= frame.f_lasti < each.offset:
                yield frame, each.offset


def _swap_handler(handler: Any) -> Any:
    """Only in Python's own table: the system goes on calling the native one."""
    libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(SIGNAL_ACTION_BYTES)
    libc.sigaction(TICK, None, action)
    try:
        return signal.signal(TICK, handler)
    finally:
        libc.sigaction(TICK, action, None)
