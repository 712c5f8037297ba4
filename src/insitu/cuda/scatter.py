"""Scatters. Updates that may collide are applied in order by one thread, or atomically."""

from __future__ import annotations

import math
from functools import partial

from insitu.analysis.combiners import overwrites
from insitu.codegen.elemental import Elements
from insitu.codegen.elementwise import apply_scalar_code
from insitu.codegen.function import Values
from insitu.codegen.index import Affine, Index
from insitu.codegen.kernel import emit_at, independent_axes, iteration_dims, scatter_place
from insitu.codegen.memory import Memory
from insitu.codegen.values import Value, integer_like, is_native_float, llvm_type
from insitu.cuda.fusions import bind, cost_of, loop_task
from insitu.cuda.tasks import LOAD_LATENCY, Task
from insitu.cuda.threads import Team
from insitu.hlo import Computation, Instruction
from insitu.hlo.indexing import windows_of
from insitu.hlo.shape import F32, PRED, Dims
from insitu.runtime.thunks import OperationThunk

MAX_ORDERED_UPDATES = 8
MAX_ORDERED_OVERWRITES = 1024  # These wait for no load, and only their order can be seen.
# `atom.add.f32` flushes subnormals. A term of this size absorbs one, and cannot cancel to one.
_LEAST_UNFLUSHED = 2.0**-101
_ORDERING = 'syncscope("device") monotonic'


def scatter_task(thunk: OperationThunk) -> Task:
    body = thunk.instruction.called[0]
    root, cost = body.root, cost_of(body)
    dims, free, w = iteration_dims(root), independent_axes(root), windows_of(root)
    windows = math.prod(dims[axis] for axis in w.batch_axes if axis not in free)
    if windows == 1 or root.attrs.get("unique_indices") is True:
        return loop_task(thunk, cost)
    ordered = tuple(axis for axis in w.batch_axes + w.window_axes if axis not in free)
    steps, name = math.prod(dims[axis] for axis in ordered), f"scatter {thunk.instruction.name}"
    limit = MAX_ORDERED_OVERWRITES if overwrites(root.attrs["to_apply"]) else MAX_ORDERED_UPDATES
    if steps > limit and not root.shape.is_tuple and not root.attrs.get("in_order"):
        return Task(name, thunk.own_uses(), partial(_atomically, thunk), math.prod(dims), 2 * cost)
    emit, threads = partial(_in_order, thunk, free, ordered), math.prod(dims) // steps
    return Task(name, thunk.own_uses(), emit, threads, steps * (cost + LOAD_LATENCY / 4))


def _in_order(thunk: OperationThunk, free: Dims, ordered: Dims, team: Team) -> None:
    f, root = team.f, thunk.instruction.called[0].root
    dims, (sources, results) = iteration_dims(root), bind(team, thunk)
    outer, inner = (tuple(dims[axis] for axis in axes) for axes in (free, ordered))

    def apply(number: Affine) -> None:
        with f.loop(0, math.prod(inner)) as loop:
            step = Index(inner, Affine.of(loop.index, math.prod(inner) - 1))
            at = dict(zip(free + ordered, Index(outer, number).axes(f) + step.axes(f), strict=True))
            index = Index.at(dims, (at[axis] for axis in range(len(dims))))
            emit_at(Elements(f, sources), root, index, results)

    team.each(math.prod(outer), apply)


def _atomically(thunk: OperationThunk, team: Team) -> None:
    root, (sources, (target,)) = thunk.instruction.called[0].root, bind(team, thunk)
    dims, e = iteration_dims(root), Elements(team.f, sources)

    def apply(number: Affine) -> None:
        index = Index(dims, number)
        (inside, place), update = scatter_place(e, root, index), e.at(root.operands[2], index)
        team.f.when(inside, lambda: _combine(root, target, place, update))

    team.each(math.prod(dims), apply)


def _atomic_operation(combine: Computation) -> str | None:
    root, dtype = combine.root, combine.root.shape.dtype
    if dtype.bytes < 4 or len(root.operands) != 2 or set(root.operands) != set(combine.parameters):
        return None
    if is_native_float(dtype):
        return "fadd" if root.opcode == "add" else None
    if root.opcode in ("maximum", "minimum"):
        return "u" * (dtype.kind == "unsigned") + root.opcode[:3]
    return root.opcode if root.opcode in ("add", "and", "or", "xor") else None


def _combine(scatter: Instruction, target: Memory, place: Affine, update: Value) -> None:
    f, combine, address = update.f, scatter.attrs["to_apply"], target.address(place)
    operation = _atomic_operation(combine)

    def at_once() -> None:
        f.emit(f"atomicrmw {operation} {address}, {update} {_ORDERING}", update.dtype)

    by_swaps = partial(_compare_and_swap, combine, address, update)
    if overwrites(combine):
        f.do(f"store atomic {_bits(update)}, {address} {_ORDERING}, align {update.dtype.bytes}")
    elif operation and update.dtype is F32:
        is_tiny = (update < _LEAST_UNFLUSHED) & (update > -_LEAST_UNFLUSHED)
        f.switch(is_tiny, [by_swaps, at_once], rare=True)
    elif operation:
        at_once()
    else:
        by_swaps()


def _bits(x: Value) -> Value:
    """As memory holds it."""
    return (x.resize if x.dtype is PRED else x.bitcast)(integer_like(x.dtype))


def _compare_and_swap(combine: Computation, address: Value, update: Value) -> None:
    """An update that changes nothing, such as a zero in a sum, only loads."""
    f, dtype, bits = update.f, update.dtype, integer_like(update.dtype)

    def updated(old: Value) -> Value:
        given = old.differs(0) if dtype is PRED else old.bitcast(dtype)
        return _bits(apply_scalar_code(combine, [given, update])[0])

    def attempt(state: Values) -> Values:
        old, new = state
        pair = f.emit(f"cmpxchg {address}, {old}, {new} {_ORDERING} monotonic", bits)
        found = f.emit(f"extractvalue {{{old.type}, i1}} {pair.ref}, 0", bits)
        return [found, found.equals(old).select(found, updated(found))]

    first = f.emit(
        f"load atomic {llvm_type(bits)}, {address} {_ORDERING}, align {bits.bytes}", bits
    )
    f.while_loop([first, updated(first)], lambda state: state[0].differs(state[1]), attempt)
