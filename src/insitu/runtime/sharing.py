"""Lets threads take the tiles of a loop, each with its own copy of what a tile works in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from insitu.analysis.clobbers import first_definition
from insitu.analysis.loops import integer_value, step_of
from insitu.analysis.registers import is_small
from insitu.hlo import Instruction
from insitu.hlo.ops import has_effect
from insitu.memory.buffers import Buffer, Space
from insitu.runtime import thunks as t

MIN_BUSY = 0.75  # With threads idle for longer, they do better to share what is in a tile.
MAX_BYTES = 512 * 1024**2  # for all their copies


def share_tiles(
    thunks: list[t.Thunk], threads: int, scratch_size: Callable[[Instruction, int], int]
) -> None:
    """Give the outermost loop that can keep the threads busy its `sharing`."""
    pending = list(thunks) if threads > 1 else []
    for loop in pending:
        if isinstance(loop, t.WhileThunk) and (own := _own_buffers(loop, thunks, threads)):
            for inner in t.walk(loop.body):
                if isinstance(inner, t.OperationThunk):
                    size, old = scratch_size(inner.instruction, 1), inner.scratch
                    inner.scratch = (
                        Buffer(size, f"{inner.instruction.name}.scratch") if size else None
                    )
                    own = [x for x in (*own, inner.scratch) if x and x is not old]
            loop.sharing = t.Sharing(min(threads, loop.trip_count or 1), own)
        else:
            pending += loop.inner()


def _own_buffers(loop: t.WhileThunk, everything: list[t.Thunk], threads: int) -> list[Buffer]:
    """Those that only a tile uses. There are none if the loop cannot be shared."""
    trips = loop.trip_count or 0
    if not trips or trips < MIN_BUSY * threads * -(-trips // threads) or not _is_apart(loop):
        return []
    inside, anywhere = (
        Counter(use.buffer for thunk in t.walk(some) for use in thunk.own_uses())
        for some in (loop.body, everything)
    )
    own = [x for x, uses in inside.items() if uses == anywhere[x] and x.space is Space.ARENA]
    written = {use.buffer for thunk in loop.body for use in thunk.buffer_uses() if use.writes}
    results = {use.buffer for use in t.buffer_uses(writes=loop.state) if use.writes}
    is_safe = written <= results.union(own) and not any(x.pool for x in own)
    return own if is_safe and sum(x.size for x in own) * threads <= MAX_BYTES else []


def _is_apart(loop: t.WhileThunk) -> bool:
    """Whether it still has the form that tiling gave it: a count, and results written in place."""
    inst, body = loop.instruction, loop.instruction.attrs["body"]
    if not inst.attrs.get("independent_steps") or has_effect(inst):
        return False
    for thunk in t.walk(loop.body):
        if isinstance(thunk, t.RotateThunk) or getattr(thunk, "rotations", None):
            return False
    results = list(zip(body.parameters, body.root.operands, strict=False))[1:]
    in_place = all(not is_small(x.shape) and first_definition(new) is x for x, new in results)
    return in_place and (integer_value(inst.operands[0]), step_of(inst, 0)) == (0, 1)
