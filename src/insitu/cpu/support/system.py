"""What the machine offers, and small pieces of code that ask the system for it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import Operand, Value
from insitu.collectives.world import local_ranks
from insitu.errors import Error
from insitu.hlo.shape import S32, S64, U32

CGROUP = Path("/sys/fs/cgroup")
LINE = 64
MAX_THREADS = 256
THREAD_STACK_BYTES = 8 << 20

_FLUSH_SUBNORMALS = 0x8040
_MONOTONIC_CLOCK = 1
_THREAD_ATTRIBUTES_BYTES = 128
# In the second version of cgroups, and in the first.
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


@cache
def thread_count() -> int:
    """INSITU_THREADS, or else the number of CPUs that this process may use, beside other ranks."""
    text = os.environ.get("INSITU_THREADS")
    if text is None:
        allowed = getattr(os, "sched_getaffinity", None)
        every = min(os.cpu_count() or 1, _cpu_quota())
        mine = len(allowed(0)) if allowed else every
        return max(min(mine, every // local_ranks(), MAX_THREADS), 1)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise Error(f"INSITU_THREADS must be a number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def _cpu_quota() -> int:
    """Threads beyond a container's quota would spend it on spinning."""
    for names in _CPU_QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / x).read_text() for x in names).split())
            if quota > 0:
                return -(-quota // period)
    return sys.maxsize


@cache
def memory_bytes() -> int:
    """The most that a call may ask for. Linux would grant more, and then kill the process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int((CGROUP / name).read_text()))
    return min(limits)


@dataclass(frozen=True)
class Shared:
    """A global that starts as zeros, and whose 64-bit fields several threads use."""

    name: str
    size: int

    def define(self, unit: Unit) -> None:
        contents = f"[{self.size} x i8] zeroinitializer"
        unit.definitions.append(f"@{self.name} = dso_local global {contents}, align {2 * LINE}")

    def field(self, f: Function, offset: Operand) -> Value:
        return f.symbol(self.name).offset(offset)

    def read(self, f: Function, offset: Operand) -> Value:
        return f.emit(f"load atomic i64, {self.field(f, offset)} seq_cst, align 8", S64)

    def write(self, f: Function, offset: Operand, value: Operand) -> None:
        f.do(f"store atomic {f.index(value)}, {self.field(f, offset)} release, align 8")

    def update(self, f: Function, operation: str, offset: Operand, value: Operand) -> Value:
        """Returns the old value."""
        return update_atomically(operation, self.field(f, offset), value)


def update_atomically(operation: str, pointer: Value, value: Operand) -> Value:
    f = pointer.f
    return f.emit(f"atomicrmw {operation} {pointer}, {f.index(value)} seq_cst", S64)


def flush_subnormals(f: Function, on: bool) -> Callable[[], None]:
    """Programs treat subnormals as zero, as XLA does: they are very slow. Returns the undoing."""
    if not f.target.is_x86:
        return lambda: None
    saved, wanted = f.allocate(4), f.allocate(4)
    f.call("llvm.x86.sse.stmxcsr", saved)
    mode = f.load(saved, U32)
    f.store(wanted, mode | _FLUSH_SUBNORMALS if on else mode & ~_FLUSH_SUBNORMALS)
    f.call("llvm.x86.sse.ldmxcsr", wanted)
    return lambda: f.call("llvm.x86.sse.ldmxcsr", saved)


def now(f: Function) -> Value:
    """In nanoseconds."""
    time = f.allocate(16)
    f.call_for(S32, "clock_gettime", f.constant(S32, _MONOTONIC_CLOCK), time)
    return f.load(time, S64) * 10**9 + f.load(time.offset(8), S64)


def start_thread(f: Function, name: str, argument: Value) -> None:
    """No one joins it, or learns if it failed to start."""
    thread, attributes = f.allocate(8), f.allocate(_THREAD_ATTRIBUTES_BYTES)
    f.call("pthread_attr_init", attributes)
    f.call("pthread_attr_setstacksize", attributes, f.index(THREAD_STACK_BYTES))
    status = f.call_for(S32, "pthread_create", thread, attributes, f.symbol(name), argument)
    f.when(status.equals(0), lambda: f.call("pthread_detach", f.load(thread, S64)))
    f.call("pthread_attr_destroy", attributes)
