"""The one path from a module to a planned program."""

from __future__ import annotations

from collections.abc import Callable

from insitu.checker import check_plan
from insitu.errors import Error
from insitu.hlo import Module, verify
from insitu.memory.assignment import assign_buffers
from insitu.memory.ordering import Causes, order_for_fusion, order_for_running
from insitu.options import skipped_passes
from insitu.passes import Pass, optional, required
from insitu.passes.barriers import drop_barriers, drop_needless_barriers
from insitu.passes.bounds import mark_starts_in_bounds
from insitu.passes.collectives import normalise_collectives, reduce_locally, window_products
from insitu.passes.contraction import contract
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.expand import expand
from insitu.passes.expand.complex_numbers import split_complex
from insitu.passes.fills import skip_needless_fills
from insitu.passes.flatten import flatten
from insitu.passes.fuse import fuse
from insitu.passes.in_place import keep_updates_in_place
from insitu.passes.merge_kernels import merge_kernels
from insitu.passes.simplify import settle_rounding, simplify
from insitu.passes.tables import keep_tables_in_memory
from insitu.runtime.arena import lay_out_arena
from insitu.runtime.lowering import lower
from insitu.runtime.overlap import overlap_collectives
from insitu.runtime.program import Backend, Program
from insitu.runtime.sharing import share_tiles

Observer = Callable[[str, Module], None]


def passes_for(backend: Backend, causes: Causes) -> list[Pass]:
    return [
        required(verify),
        required(normalise_collectives),
        required(flatten),
        required(remove_dead_code),  # Work that is never used need not be supported.
        optional(window_products, backend.network),
        optional(reduce_locally, backend.network),  # After that, which looks for sums.
        required(expand),
        required(split_complex),
        optional(keep_tables_in_memory),  # While updates of small arrays are not yet selects.
        required(settle_rounding),
        optional(drop_needless_barriers),
        optional(keep_updates_in_place),
        required(simplify),  # The first run exposes counters and invariants that this one uses.
        optional(skip_needless_fills),
        *backend.passes,
        optional(contract),
        optional(mark_starts_in_bounds),
        required(order_for_fusion, causes),  # Before fusion can hide a conflict or make one.
        required(fuse, backend.fusion_limits),
        optional(merge_kernels, backend.fusion_limits),
        required(drop_barriers),
        required(order_for_running, causes),
    ]


def plan(module: Module, backend: Backend, observe: Observer | None = None) -> Program:
    """Optimise a module in place and plan its memory. `observe` sees it after each pass."""
    causes: Causes = {}
    for each in _without_skipped(passes_for(backend, causes)):
        each.run(module)
        if observe:
            observe(each.name, module)
    assignment = assign_buffers(module, backend.can_share_buffer)
    thunks = lower(module, assignment, lambda inst: backend.scratch_size(inst, backend.threads))
    if not backend.timed:  # Threads would race to note the times of one thunk.
        share_tiles(thunks, backend.threads, backend.scratch_size)
    if backend.network.waits:
        overlap_collectives(thunks)
    arena = lay_out_arena(thunks, assignment, backend.spare_bytes)
    check_plan(program := Program(module, assignment, causes, thunks, arena))
    return program


def _without_skipped(passes: list[Pass]) -> list[Pass]:
    names, skipped = [each.name for each in passes if each.is_optional], skipped_passes()
    if unknown := [name for name in skipped if name not in names]:
        choices = ", ".join(names)
        raise Error(f"INSITU_SKIP names {unknown[0]!r}, but the optional passes are {choices}")
    return [each for each in passes if each.name not in skipped]
