"""Rewrites work on whole arrays into work on the windows that change. See docs/memory.md."""

from __future__ import annotations

from collections.abc import Hashable

from insitu.analysis.registers import is_large
from insitu.hlo import Module
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.in_place import (
    branches,
    folds,
    hidden,
    patches,
    predication,
    rings,
    sinking,
    terms,
    undoing,
    views,
)
from insitu.passes.residuals import stack_less
from insitu.passes.simplify import simplify
from insitu.passes.stages import Stage, run_stages

MAX_ROUNDS = 32

STAGES: list[Stage] = [
    undoing.undo_instead_of_stacking,
    stack_less,
    views.write_over_inputs,
    terms.count_inside,  # Before the bodies' sums become updates, which hides that they add.
    predication.predicate_loops,  # While the selects that it looks for are still there.
    terms.add_terms,
    views.back_up_if_dropped,
    views.work_on_whole_arrays,
    views.write_outputs_transposed,
    rings.rotate_indices,
    hidden.expose_updates,
    patches.patch_in_place,
    branches.branch_on_scalars,
    folds.shrink_reductions,
    sinking.read_before_branching,
    undoing.read_old_from_new,
    sinking.read_without_making,  # The others leave versions that are only read.
    undoing.undo_trial_updates,  # Of those, the ones that have to be made after all.
]


def keep_updates_in_place(module: Module) -> None:
    """A rewrite in a body can make one possible outside it, so this goes round until none is."""
    inner = (x for callee in module.computations[:-1] for x in callee.instructions)
    if any(x.opcode == "select" and is_large(x.shape) for x in inner):
        if run_stages(module, [stack_less]):
            simplify(module)  # Masks that were stacked apart now turn out to be one.
    run_stages(module, [sinking.sink_masks])
    settled: set[Hashable] = set()
    for _ in range(MAX_ROUNDS):
        if not run_stages(module, STAGES, settled):
            break
        remove_dead_code(module)
