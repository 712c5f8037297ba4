"""Scratch memory. The last arena is kept, because fresh pages cost more than most programs."""

from __future__ import annotations

import mmap

from insitu.codegen.function import Function, Values
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Operand, Value
from insitu.cpu.resources import memory_bytes
from insitu.cpu.support.system import LINE, Shared
from insitu.hlo.shape import S32, S64

ACQUIRE_ARENA = "acquire_arena"  # (bytes) -> a pointer aligned to a cache line, or null
RELEASE_ARENA = "release_arena"
HUGE_PAGE = 2 << 20  # These fault 512 times less often, and spare the TLB.
KEPT_ARENA_BYTES = 1 << 28  # A larger one goes back to the system after each call.

SPARE = Shared("spare_arena", 8)  # a block: its size in one cache line, and then the arena


def define(unit: Unit) -> None:
    SPARE.define(unit)
    _acquire(unit)
    _release(unit)


def advise_huge_pages(start: Value, size: Value) -> None:
    """For the whole ones that lie in a block."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        f, skipped = start.f, -start.cast("ptrtoint", S64) & HUGE_PAGE - 1
        whole = size - skipped & -HUGE_PAGE
        f.call("madvise", start.offset(skipped), whole, f.constant(S32, advice))


def _exchange_spare(f: Function, block: Operand) -> Value:
    return SPARE.update(f, "xchg", 0, block).cast("inttoptr", POINTER)


def _acquire(unit: Unit) -> None:
    f = Function(unit, [S64], POINTER)
    (size,) = f.parameters
    spare = _exchange_spare(f, 0)
    room = f.switch(spare.equals(0), [lambda: [f.index(-1)], lambda: [f.load(spare, S64)]])[0]

    def allocate() -> Values:
        is_huge = size >= HUGE_PAGE // 2
        grain = is_huge.select(f.index(HUGE_PAGE), LINE)
        whole = (size + LINE + grain - 1) & -grain
        block = f.call_for(POINTER, "aligned_alloc", grain, whole)

        def prepare() -> None:
            f.when(is_huge, lambda: advise_huge_pages(block, whole))
            f.store(block, whole - LINE)

        f.when(block.differs(0), prepare)
        return [block]

    def replace() -> Values:
        f.call("free", spare)
        return f.switch(size <= memory_bytes(), [allocate, lambda: [f.constant(POINTER, 0)]])

    block = f.switch(room < size, [replace, lambda: [spare]])[0]
    f.returns(block.equals(0).select(block, block.offset(LINE)))
    unit.define(f, ACQUIRE_ARENA, "internal")


def _release(unit: Unit) -> None:
    f = Function(unit, [POINTER])
    block = f.parameters[0].offset(-LINE)
    unwanted = [lambda: [_exchange_spare(f, block.cast("ptrtoint", S64))], lambda: [block]]
    f.call("free", *f.switch(f.load(block, S64) <= KEPT_ARENA_BYTES, unwanted))
    unit.define(f, RELEASE_ARENA, "internal")
