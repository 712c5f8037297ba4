"""Finds neighbouring thunks that can run at once, where none is worth splitting among threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from insitu.analysis.access import routine_in
from insitu.analysis.loops import has_bodies
from insitu.callouts import is_callout
from insitu.runtime import thunks as t
from insitu.runtime.graph import execution_graph

MAX_WINDOW = 24  # thunks
MIN_BYTES = 4096

Chain = list[t.Thunk]


def has_work_to_overlap(thunks: Sequence[t.Thunk]) -> bool:
    operations = (x for x in thunks if isinstance(x, t.OperationThunk))
    return sum(any(b.size >= MIN_BYTES for b in (*x.operands, *x.results)) for x in operations) > 1


def can_change_thread(thunk: t.Thunk) -> bool:
    """Not if it calls other code, or may run so long that Ctrl-C has to stop it."""
    if thunk.resource_uses():
        return False
    if isinstance(thunk, t.RegionThunk):
        return not any(has_bodies(inst) or is_callout(inst) for inst in thunk.instructions)
    if isinstance(thunk, t.RoutineThunk):
        inst = routine_in(thunk.instruction)
        return not is_callout(inst) and not inst.attrs.get("stored_transposed")
    return isinstance(thunk, t.KernelThunk | t.DotThunk | t.FillThunk | t.CopyThunk)


def stages(costs: Mapping[t.Thunk, float], least_saved: float) -> Iterator[list[Chain]]:
    """In order. A stage's chains need not wait for each other. An infinite cost runs alone."""
    thunks, start = list(costs), 0
    graph = execution_graph(thunks)

    def total(chain: list[int]) -> float:
        return sum(costs[thunks[n]] for n in chain)

    while start < len(thunks):
        best, most, chains = [[start]], least_saved, list[list[int]]()
        for number in range(start, min(start + MAX_WINDOW, len(thunks))):
            if costs[thunks[number]] == math.inf or not costs[thunks[start]]:
                break
            joined = [chain for chain in chains if not set(chain).isdisjoint(graph[number])]
            chains = [chain for chain in chains if chain not in joined]
            chains.append(sorted([number, *(n for chain in joined for n in chain)]))
            if (saved := sum(map(total, chains)) - max(map(total, chains))) > most:
                best, most = sorted(chains, key=total, reverse=True), saved
        yield [[thunks[n] for n in chain] for chain in best]
        start += sum(map(len, best))
