"""Checks an execution graph against the accesses that the replay saw."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

from insitu.checker.contents import Access, PlanError


def check_order(
    names: Sequence[str], accesses: Sequence[Sequence[Access]], graph: Sequence[Sequence[int]]
) -> None:
    """A path must lead to each thunk from every earlier one that it conflicts with.

    It is enough to try the last to write each byte, and those that have read it since.
    """
    ancestors: list[int] = []  # Sets of thunks are bits.
    starts, users = [0], [(0, 0)]  # for each run of bytes, its writer and its readers

    def split(at: int) -> int:
        if starts[(n := bisect_right(starts, at)) - 1] == at:
            return n - 1
        starts.insert(n, at)
        users.insert(n, users[n - 1])
        return n

    for thunk, (mine, edges) in enumerate(zip(accesses, graph, strict=True)):
        reached = own = 1 << thunk
        for earlier in edges:
            reached |= ancestors[earlier]
        ancestors.append(reached)
        rows = {(span, x.writes): x.buffer for x in mine for span in x.place.spans}
        for ((start, stop), writes), buffer in rows.items():
            first, last = split(start), split(stop)
            for n, (writer, readers) in enumerate(users[first:last], first):
                if missed := (writer | readers * writes) & ~reached:
                    raise PlanError(
                        f"nothing makes {names[thunk]} wait for {names[missed.bit_length() - 1]},"
                        f" though they conflict over buffer {buffer.name}"
                    )
                users[n] = writer, readers | own
            if writes and first < last:
                starts[first:last], users[first:last] = [start], [(own, 0)]
