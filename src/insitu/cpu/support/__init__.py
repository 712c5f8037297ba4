"""The native code that all programs share. It is generated and loaded once."""

from __future__ import annotations

import ctypes
import os

from insitu.cache import once
from insitu.codegen.target import Target
from insitu.codegen.unit import Unit
from insitu.cpu import native
from insitu.cpu.support import arenas, autotune, calls, interrupts, pool, postponing, python
from insitu.cpu.support.pool import RUN_TASKS
from insitu.cpu.support.system import LINE

__all__ = ["LINE", "RUN_TASKS", "load_support"]


def support_for(target: Target) -> Unit:
    unit = Unit(target)
    for part in (python, interrupts, postponing, arenas, calls, pool, autotune):
        part.define(unit)
    return unit


@once
def load_support() -> native.Library:
    library = native.load_cached(support_for(native.host_target()))
    python.start(library)
    interrupts.start(library)
    pool_state = library.address(pool.STATE.name)

    def forget_threads() -> None:
        ctypes.memset(pool_state, 0, pool.STATE.size)
        interrupts.start(library)

    os.register_at_fork(after_in_child=forget_threads)
    return library


for _name in (
    RUN_TASKS,
    autotune.END_STEP,
    calls.RUN_PROGRAM,
    calls.CALL_OUT,
    python.LEAVE_PROGRAM,
    interrupts.ALLOW_INTERRUPTS,
    postponing.POSTPONE_SIGNALS,
):
    native.provide(_name, lambda name: load_support().address(name))
