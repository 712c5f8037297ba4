"""Lets Python handle signals, such as Ctrl-C, while the main thread runs a program.

Loops poll nothing. Instead a watcher thread sends the main thread a signal of its own a few times
a second. Generated code holds no lock and no memory but its arena, so the handler may run Python's
pending handlers on the spot, and leave the program for good if one raises. Code that is not like
that (the pool, libraries, callbacks) holds interrupts, and sees to a missed tick when it is done.

A program that ends within one tick is never stopped part of the way: Python sees to it afterwards.
"""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable

from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.cpu import native
from insitu.cpu.support.python import CALL_PYTHON, python_object
from insitu.cpu.support.system import Shared, start_thread
from insitu.hlo.shape import S32, S64

ALLOW_INTERRUPTS = "insitu_allow_interrupts"  # (whether) -> whether they were allowed before
RESTART_TICKS = "restart_ticks"  # at the start of a program
TICK_MICROSECONDS = 250_000
DUE_TICKS = 2  # The first may come at any time.
IDLE_TICKS = 10  # With this many unserved the watcher ends, and the next call starts another.

_SERVE_TICK = "serve_tick"
TICK = signal.SIGURG  # ignored by default, and hardly ever used
_MAIN_THREAD, _ALLOWED, _UNSERVED, _HAS_HANDLER = range(0, 32, 8)
_STATE = Shared("interrupts", 32)
_SIGNAL_SET_BYTES, SIGNAL_ACTION_BYTES = 128, 256


def hold_interrupts(f: Function) -> Callable[[], None]:
    """Returns what undoes that."""
    before = f.call_for(S64, ALLOW_INTERRUPTS, f.index(0))

    def resume() -> None:
        f.call_for(S64, ALLOW_INTERRUPTS, before)

    return resume


def define(unit: Unit) -> None:
    _STATE.define(unit)
    for part in (_watch, _restart_ticks, _serve_tick, _handle_tick, _allow):
        part(unit)


def start(library: native.Library) -> None:
    """Also after a fork, which ends the watcher and may change the main thread."""
    state = (ctypes.c_uint64 * 4).from_address(library.address(_STATE.name))
    libc, handler = ctypes.CDLL(None), library.address("handle_tick")
    action = (ctypes.c_uint64 * (SIGNAL_ACTION_BYTES // 8))()
    libc.sigaction(TICK, None, action)
    if action[0] in (signal.SIG_DFL, signal.SIG_IGN, handler):  # Else someone needs that signal.
        libc.signal(TICK, ctypes.c_void_p(handler))
        state[_HAS_HANDLER // 8] = 1
    state[_MAIN_THREAD // 8] = threading.main_thread().ident or 0
    state[_UNSERVED // 8] = IDLE_TICKS


def on_main_thread(f: Function) -> Value:
    return f.call_for(S64, "pthread_self").equals(_STATE.read(f, _MAIN_THREAD))


def _watch(unit: Unit) -> None:
    f = Function(unit, [S64])

    def send() -> None:
        f.call("pthread_kill", _STATE.read(f, _MAIN_THREAD), f.constant(S32, TICK))

    def tick(_: Values) -> Values:
        f.call("usleep", f.constant(S32, TICK_MICROSECONDS))
        unserved = _STATE.update(f, "add", _UNSERVED, 1) + 1
        is_wanted = (_STATE.read(f, _ALLOWED) & _STATE.read(f, _HAS_HANDLER)).differs(0)
        f.when(is_wanted & (unserved >= DUE_TICKS), send)
        return [unserved]

    f.while_loop([f.index(0)], lambda state: state[0] < IDLE_TICKS, tick)
    unit.define(f, "watch", "internal")


def _restart_ticks(unit: Unit) -> None:
    f = Function(unit)

    def restart() -> None:
        has_ended = _STATE.update(f, "xchg", _UNSERVED, 0) >= IDLE_TICKS
        f.when(has_ended, lambda: start_thread(f, "watch", f.index(0)))

    f.when(_STATE.read(f, _UNSERVED).differs(0), lambda: f.when(on_main_thread(f), restart))
    unit.define(f, RESTART_TICKS, "internal")


def _serve_tick(unit: Unit) -> None:
    """Only on the main thread, and while interrupts are allowed."""
    f = Function(unit)
    _STATE.write(f, _ALLOWED, 0)
    f.call(RESTART_TICKS)
    f.call(
        CALL_PYTHON,
        python_object(f, ctypes.pythonapi["PyErr_CheckSignals"]),
        f.constant(POINTER, 0),
    )
    _STATE.write(f, _ALLOWED, 1)
    unit.define(f, _SERVE_TICK, "internal")


def _handle_tick(unit: Unit) -> None:
    f = Function(unit, [S32])

    def serve() -> None:
        ticks = f.allocate(_SIGNAL_SET_BYTES)  # We may never return, which would unblock them.
        f.call("sigemptyset", ticks)
        f.call("sigaddset", ticks, f.constant(S32, TICK))
        f.call("pthread_sigmask", f.constant(S32, signal.SIG_UNBLOCK), ticks, ticks.like(0))
        f.call(_SERVE_TICK)

    is_due = _STATE.read(f, _UNSERVED) >= DUE_TICKS  # Else it is not the watcher's signal.
    f.when(on_main_thread(f) & _STATE.read(f, _ALLOWED).differs(0) & is_due, serve)
    unit.define(f, "handle_tick")


def _allow(unit: Unit) -> None:
    f = Function(unit, [S64], S64)
    (wanted,) = f.parameters

    def change() -> Values:
        before = _STATE.read(f, _ALLOWED)
        _STATE.write(f, _ALLOWED, wanted)
        is_due = wanted.differs(0) & (_STATE.read(f, _UNSERVED) >= DUE_TICKS)
        f.when(is_due, lambda: f.call(_SERVE_TICK), rare=True)
        return [before]

    f.returns(*f.switch(on_main_thread(f), [change, lambda: [f.index(0)]]))
    unit.define(f, ALLOW_INTERRUPTS)
