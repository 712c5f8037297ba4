"""Copies, fills and exchanges of whole buffers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from insitu.codegen.addresses import Addresses
from insitu.codegen.function import Function, Values
from insitu.codegen.values import POINTER, Value
from insitu.cpu.launch import Share, launch
from insitu.cpu.support import LINE
from insitu.hlo.shape import DTYPE_OF_NUMPY, PRED, S64, U8, Array
from insitu.memory.buffers import Buffer, Pool, Space

BLOCK_BYTES = 4096


def _in_blocks(f: Function, pointers: list[Value], size: int, work: Callable[..., None]) -> None:
    """`work` takes each pointer, moved on to its share, and the share's length in bytes."""

    def kernel(share: Share) -> None:
        # Large buffers of all sizes share one function. LLVM spells out the work on a small one.
        *starts, total = share.arguments
        first = share.begin * BLOCK_BYTES
        length = (share.end * BLOCK_BYTES).minimum(total if share.units > 1 else size) - first
        work(*(start.offset(first) for start in starts), length)
        share.f.cycles = size / f.target.bytes_per_cycle

    if size:
        launch(f, [*pointers, f.index(size)], -(-size // BLOCK_BYTES), kernel)


def copy_bytes(target: Value, source: Value, length: Value) -> None:
    target.f.call("llvm.memcpy.p0.p0.i64", target, source, length, target.f.constant(PRED, False))


def stream_bytes(target: Value, source: Value, length: Value) -> None:
    """A copy whose whole cache lines are not kept. `finish_streaming` must follow."""
    f = target.f
    head = (-target.cast("ptrtoint", S64) & LINE - 1).minimum(length)

    def stream_line(state: Values) -> Values:
        line = f.load(source.offset(state[0]), U8, LINE)
        f.do(f"store {line}, {target.offset(state[0])}, align {LINE}, !nontemporal !{{i32 1}}")
        return [state[0] + LINE]

    (done,) = f.while_loop([head], lambda state: state[0] + LINE <= length, stream_line)

    def copy_ends() -> None:
        copy_bytes(target, source, head)
        copy_bytes(target.offset(done), source.offset(done), length - done)

    f.when((done - head).differs(length), copy_ends)


def finish_streaming(f: Function) -> None:
    """Streamed lines reach other threads out of order."""
    if f.target.is_x86:
        f.call("llvm.x86.sse.sfence")


def emit_copy(f: Function, target: Value, source: Value, size: int) -> None:
    _in_blocks(f, [target, source], size, copy_bytes)


def emit_fill(f: Function, target: Value, element: Array, size: int) -> None:
    dtype, pattern = DTYPE_OF_NUMPY[element.dtype], set(element.tobytes())

    def fill(start: Value, length: Value) -> None:
        g, lanes = start.f, start.f.target.lanes(dtype)
        if len(pattern) == 1:
            g.call(
                "llvm.memset.p0.i64", start, g.constant(U8, *pattern), length, g.constant(PRED, 0)
            )
            return
        value, count = g.constant(dtype, element), length / dtype.bytes
        whole = count / lanes * lanes

        def store(first: Value, stop: Value, step: int) -> None:
            def one(state: Values) -> Values:
                g.store(start.offset(state[0], dtype), value.spread(step))
                return [state[0] + step]

            g.while_loop([first], lambda state: state[0] < stop, one)

        store(g.index(0), whole, lanes)
        store(whole, count, 1)

    _in_blocks(f, [target], size, fill)


def _exchange(a: Value, b: Value, length: Value) -> None:
    f = a.f
    spare = f.allocate(BLOCK_BYTES)
    with f.loop(0, (length + (BLOCK_BYTES - 1)) / BLOCK_BYTES) as block:
        at = block.index * BLOCK_BYTES
        part = (length - at).minimum(BLOCK_BYTES)
        copy_bytes(spare, a.offset(at), part)
        copy_bytes(a.offset(at), b.offset(at), part)
        copy_bytes(b.offset(at), spare, part)


def emit_settle(addresses: Addresses, pool: Pool) -> None:
    """Each result that is away from home trades places with whichever buffer is in its home.

    What the last one finds there is no result, so it need not be kept.
    """
    f, results = addresses.f, [x for x in pool.buffers if x.space is Space.RESULT]

    def trade(result: Buffer, home: Value, current: Value) -> None:
        move = copy_bytes if result is results[-1] else _exchange
        _in_blocks(f, [home, current], result.size, move)
        for other in map(addresses.cell, pool.buffers):
            held = f.load(other, POINTER)
            f.store(other, held.equals(home).select(current, held))
        f.store(addresses.cell(result), home)

    for result in results:
        home, current = addresses.home(result), addresses.of(result)
        f.when(home.differs(current), partial(trade, result, home, current))
