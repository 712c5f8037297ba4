"""The one path from a module to a planned program."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from insitu.hlo import Module, verify
from insitu.memory.assignment import assign_buffers
from insitu.memory.ordering import Causes, order_for_fusion, order_for_running
from insitu.passes.barriers import drop_barriers, drop_idle_barriers
from insitu.passes.bounds import mark_starts_in_bounds
from insitu.passes.collectives import normalise_collectives, reduce_locally, window_products
from insitu.passes.contraction import contract
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.expand import expand
from insitu.passes.expand.complex_numbers import split_complex
from insitu.passes.flatten import flatten
from insitu.passes.fuse import fuse
from insitu.passes.in_place import keep_updates_in_place, skip_needless_fills
from insitu.passes.merge_kernels import merge_kernels
from insitu.passes.simplify import settle_rounding, simplify
from insitu.passes.tables import keep_tables_in_memory
from insitu.runtime.arena import lay_out_arena
from insitu.runtime.lowering import lower
from insitu.runtime.overlap import overlap_collectives
from insitu.runtime.program import Backend, Program
from insitu.runtime.sharing import share_tiles

Observer = Callable[[str, Module], None]


def plan(module: Module, backend: Backend, observe: Observer | None = None) -> Program:
    """Optimise a module in place and plan its memory. `observe` sees it after each pass."""
    causes: Causes = {}
    passes: list[Callable[[Module], None]] = [
        verify,
        normalise_collectives,
        flatten,
        remove_dead_code,  # Work that is never used need not be supported.
        partial(window_products, network=backend.network),
        partial(reduce_locally, network=backend.network),  # After that, which looks for sums.
        expand,
        split_complex,
        keep_tables_in_memory,  # While updates of small arrays are not yet selects.
        settle_rounding,
        drop_idle_barriers,
        keep_updates_in_place,
        simplify,  # The first run exposes counters and invariants that this one uses.
        skip_needless_fills,
        backend.prepare,
        contract,
        mark_starts_in_bounds,
        partial(order_for_fusion, causes=causes),  # Before fusion can hide a conflict or make one.
        partial(fuse, limits=backend.fusion_limits),
        partial(merge_kernels, limits=backend.fusion_limits),
        drop_barriers,
        partial(order_for_running, causes=causes),
    ]
    for run in passes:
        run(module)
        if observe:
            observe(getattr(run, "func", run).__name__, module)
    assignment = assign_buffers(module, backend.can_share_buffer)
    thunks = lower(module, assignment, lambda inst: backend.scratch_size(inst, backend.threads))
    if not backend.timed:  # Threads would race to note the times of one thunk.
        share_tiles(thunks, backend.threads, backend.scratch_size)
    if backend.network.waits:
        overlap_collectives(thunks)
    return Program(
        module, assignment, causes, thunks, lay_out_arena(thunks, assignment, backend.spare_bytes)
    )
