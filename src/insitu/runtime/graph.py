"""The execution graph: which thunks of a sequence must wait for which."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence

from insitu.runtime.thunks import BufferUse, Thunk


def execution_graph(thunks: Sequence[Thunk]) -> list[list[int]]:
    """For each thunk, the earlier ones that it conflicts with, less those implied by the others.

    Two thunks conflict if they use one resource, or the same bytes and one of them writes.
    """
    uses = [thunk.buffer_uses() for thunk in thunks]
    edges = sorted({end for mine in uses for b, _ in mine if b.is_writable for end in b.ends})

    def pieces_of(thunk: Thunk, mine: list[BufferUse]) -> dict[Hashable, bool]:
        touched: dict[Hashable, bool] = dict.fromkeys(thunk.resource_uses(), True)
        for buffer, writes in mine:
            first, last = (bisect_left(edges, end) for end in buffer.ends)
            pieces = range(first, last) if buffer.is_writable else ()
            touched.update((piece, writes or touched.get(piece, False)) for piece in pieces)
        return touched

    return conflict_graph(map(pieces_of, thunks, uses))


def conflict_graph(steps: Iterable[dict[Hashable, bool]]) -> list[list[int]]:
    """The same for any steps, given what each touches, and whether it writes that."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    ancestors: list[int] = []  # as bit sets
    graph = []
    for n, touched in enumerate(steps):
        conflicts = {writer[piece] for piece in touched if piece in writer}
        for piece, writes in touched.items():
            if writes:
                conflicts.update(readers.pop(piece, ()))
                writer[piece] = n
            else:
                readers.setdefault(piece, []).append(n)
        edges, reached = [], 0
        for earlier in sorted(conflicts, reverse=True):
            if not reached >> earlier & 1:
                edges.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        graph.append(edges[::-1])
    return graph
