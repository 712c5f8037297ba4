"""Lays out the arena: when each of its buffers is alive, and where it goes.

A result's memory is idle until its first write, so the buffers that make the arena largest are
moved there if they are dead by then.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from insitu.memory import pack
from insitu.memory.assignment import Assignment
from insitu.memory.buffers import Buffer, Space
from insitu.runtime.graph import execution_graph
from insitu.runtime.thunks import Thunk, WhileThunk, walk

ALIGNMENT = 64
PACKING_EFFORT = 3000  # The search is part of compile time, so it gets about ten milliseconds.
ENOUGH_SAVED = 4096  # An arena of this many bytes is not worth making smaller.
MAX_IN_RESULTS = 256

Lifetimes = dict[Buffer, range]  # in thunks, counted in the order of the text


@dataclass(frozen=True)
class Arena:
    size: int
    lifetimes: Lifetimes


def lay_out_arena(thunks: list[Thunk], assignment: Assignment, spare_bytes: int = 0) -> Arena:
    """Sets the offset of every buffer in the arena, and moves some to the results' space.

    It may grow by `spare_bytes`, so that fewer thunks wait for each other only to reuse memory.
    """
    every, ends = _lifetimes(thunks)
    if spare_bytes:
        _outlast_concurrent_thunks(thunks, every, ends, spare_bytes)
    shared = [x.sharing for x in walk(thunks) if isinstance(x, WhileThunk) and x.sharing]
    in_blocks: Lifetimes = {}
    for sharing in shared:
        in_blocks |= (own := {buffer: every.pop(buffer) for buffer in sharing.own})
        sharing.block.size = sharing.copies * (ALIGNMENT + _pack(own))
    lifetimes = {buffer: alive for buffer, alive in every.items() if buffer.space is Space.ARENA}
    fresh = set(assignment.results) - set(assignment.arguments)
    unwritten = [
        _UnwrittenResult(buffer, alive.start) for buffer, alive in every.items() if buffer in fresh
    ]
    _place_in_results(lifetimes, sorted(unwritten, key=lambda each: each.result.size))
    size = _pack(lifetimes)
    for sharing in shared:
        for buffer in sharing.own:
            buffer.space, buffer.number = sharing.block.space, sharing.block.number
            buffer.offset += sharing.block.offset + ALIGNMENT
    return Arena(size, lifetimes | {x: t for x, t in in_blocks.items() if x.space is Space.ARENA})


def _pack(lifetimes: Lifetimes) -> int:
    """Sets their offsets, and returns the bytes that they take."""
    sizes = [_padded(buffer.size) for buffer in lifetimes]
    spans = zip(lifetimes.values(), sizes, strict=True)
    offsets = pack(
        ((alive.start, alive.stop, size) for alive, size in spans), effort=PACKING_EFFORT
    )
    for buffer, offset in zip(lifetimes, offsets, strict=True):
        buffer.offset = offset
    return max(map(sum, zip(offsets, sizes, strict=True)), default=0)


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _lifetimes(thunks: list[Thunk]) -> tuple[Lifetimes, dict[Thunk, int]]:
    """Also gives the time by which each thunk has ended."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    ends: dict[Thunk, int] = {}
    now = -1

    def visit(thunk: Thunk) -> set[Buffer]:
        nonlocal now
        start = now = now + 1
        used = {use.buffer: None for use in thunk.own_uses()}
        for buffer in used:
            first.setdefault(buffer, start)
            last[buffer] = start
        inside = set(used).union(*map(visit, thunk.inner()))
        if isinstance(thunk, WhileThunk):  # What comes from outside must last for every iteration.
            end = now = now + 1
            last.update((buffer, end) for buffer in inside if first[buffer] <= start)
        ends[thunk] = now + 1
        return inside

    for thunk in thunks:
        visit(thunk)
    return {buffer: range(start, last[buffer] + 1) for buffer, start in first.items()}, ends


def _outlast_concurrent_thunks(
    thunks: list[Thunk], lifetimes: Lifetimes, ends: dict[Thunk, int], spare_bytes: int
) -> None:
    """Keep the smallest buffers until every thunk that could run beside their users has ended."""
    temporaries = sorted((b for b in lifetimes if b.space is Space.ARENA), key=lambda b: b.size)
    totals = [0, *accumulate(buffer.size for buffer in temporaries)]
    for buffer, offset in zip(temporaries, totals, strict=False):
        buffer.offset = offset  # All apart for now, so that the graph has only the true edges.
    chosen = set(temporaries[: bisect(totals, spare_bytes) - 1])
    for sequence in [thunks, *(inner for thunk in walk(thunks) for inner in thunk.sequences)]:
        for thunk, last in _last_beside_each(sequence):
            for buffer in chosen.intersection(use.buffer for use in thunk.buffer_uses()):
                alive = lifetimes[buffer]
                lifetimes[buffer] = range(alive.start, max(alive.stop, ends[last]))


def _last_beside_each(thunks: list[Thunk]) -> Iterator[tuple[Thunk, Thunk]]:
    """Each thunk that a later one need not wait for, with the last such one."""
    graph, followers = execution_graph(thunks), [0] * len(thunks)  # as bit sets
    for n in reversed(range(len(thunks))):
        for earlier in graph[n]:
            followers[earlier] |= followers[n] | 1 << n
        last_beside = (~followers[n] & (1 << len(thunks)) - 1).bit_length() - 1
        if last_beside > n:
            yield thunks[n], thunks[last_beside]


@dataclass
class _UnwrittenResult:
    result: Buffer
    idle_until: int
    temporaries: Lifetimes = field(default_factory=dict)

    def place(self, buffer: Buffer, alive: range) -> bool:
        if alive.stop > self.idle_until or buffer.size > self.result.size:
            return False
        together = (
            b for b, t in self.temporaries.items() if t.start < alive.stop and alive.start < t.stop
        )
        offset = 0
        for other in sorted(together, key=lambda b: b.offset):
            if offset + buffer.size <= other.offset:
                break
            offset = max(offset, _padded(other.offset + other.size))
        if offset + buffer.size > self.result.size:
            return False
        buffer.space, buffer.number, buffer.offset = Space.RESULT, self.result.number, offset
        self.temporaries[buffer] = alive
        return True


def _place_in_results(lifetimes: Lifetimes, unwritten: Sequence[_UnwrittenResult]) -> None:
    """Take buffers out of the arena, each time the largest that is alive when it is fullest."""
    load = np.zeros(max((alive.stop for alive in lifetimes.values()), default=1), np.int64)
    for buffer, alive in lifetimes.items():
        load[alive.start : alive.stop] += buffer.size
    waiting = sorted((b for b in lifetimes if b.size and not b.pool), key=lambda b: -b.size)
    for _ in range(MAX_IN_RESULTS):
        peak = int(load.argmax())
        if load[peak] <= ENOUGH_SAVED:
            return
        for buffer in [b for b in waiting if peak in lifetimes[b]]:
            waiting.remove(buffer)
            if any(each.place(buffer, lifetimes[buffer]) for each in unwritten):
                alive = lifetimes.pop(buffer)
                load[alive.start : alive.stop] -= buffer.size
                break
        else:
            return
