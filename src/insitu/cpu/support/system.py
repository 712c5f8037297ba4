"""Small pieces of code that ask the processor or the system for something."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import Operand, Value
from insitu.cpu.platforms import platform_of
from insitu.hlo.shape import S32, S64, U32

LINE = 64
THREAD_STACK_BYTES = 8 << 20

_MXCSR_DEFAULT, _MXCSR_FLUSH = 0x1F80, 0x8040  # FTZ and DAZ
_FPCR_FLUSH = 1 << 24  # FZ, which covers operands and results. The default is 0.
_YIELD = 1
_THREAD_ATTRIBUTES_BYTES = 128


@dataclass(frozen=True)
class Shared:
    """A global that starts as zeros, and whose 64-bit fields several threads use."""

    name: str
    size: int

    def define(self, unit: Unit) -> None:
        contents = f"[{self.size} x i8] zeroinitializer"
        unit.add(self.name, f"@{self.name} = dso_local global {contents}, align {2 * LINE}")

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
    """Sets the default floating-point mode, and returns the undoing.

    Programs treat subnormals as zero, as XLA does: they are very slow.
    """
    if f.target.is_aarch64:
        mode = f.call_for(S64, "llvm.aarch64.get.fpcr")
        f.call("llvm.aarch64.set.fpcr", f.index(_FPCR_FLUSH * on))
        return lambda: f.call("llvm.aarch64.set.fpcr", mode)
    if not f.target.is_x86:
        return lambda: None
    saved, wanted = f.allocate(4), f.allocate(4)
    f.call("llvm.x86.sse.stmxcsr", saved)
    f.store(wanted, f.constant(U32, _MXCSR_DEFAULT | _MXCSR_FLUSH * on))
    f.call("llvm.x86.sse.ldmxcsr", wanted)
    return lambda: f.call("llvm.x86.sse.ldmxcsr", saved)


def pause(f: Function) -> None:
    """Tells the processor that this is a loop that polls."""
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause")
    elif f.target.is_aarch64:
        f.call("llvm.aarch64.hint", f.constant(S32, _YIELD))


def now(f: Function) -> Value:
    """In nanoseconds."""
    time, clock = f.allocate(16), platform_of(f.target).monotonic_clock
    f.call_for(S32, "clock_gettime", f.constant(S32, clock), time)
    return f.load(time, S64) * 10**9 + f.load(time.offset(8), S64)


def start_thread(f: Function, name: str, argument: Value) -> None:
    """No one joins it, or learns if it failed to start."""
    thread, attributes = f.allocate(8), f.allocate(_THREAD_ATTRIBUTES_BYTES)
    f.call("pthread_attr_init", attributes)
    f.call("pthread_attr_setstacksize", attributes, f.index(THREAD_STACK_BYTES))
    status = f.call_for(S32, "pthread_create", thread, attributes, f.symbol(name), argument)
    f.when(status.equals(0), lambda: f.call("pthread_detach", f.load(thread, S64)))
    f.call("pthread_attr_destroy", attributes)
