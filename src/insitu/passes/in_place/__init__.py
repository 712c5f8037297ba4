"""Rewrites work on whole arrays into work on the slices that change."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from insitu.analysis.loops import state_size
from insitu.analysis.registers import is_large
from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.ops import WITH_BODIES
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.in_place import (
    branches,
    idle,
    patches,
    peeks,
    put_back,
    residuals,
    routines,
    scans,
    stencils,
    sums,
    undo,
    views,
)
from insitu.passes.in_place.chains import can_overwrite
from insitu.passes.in_place.editor import FALLBACK, Editor
from insitu.passes.simplify import simplify

MAX_ROUNDS = 6

Stage = Callable[[Editor], None]
STAGES: list[Stage] = [
    residuals.stack_less,
    scans.write_over_inputs,
    sums.accumulate_inside,  # Before the bodies' sums become updates, which hides that they add.
    idle.leave_idle_members_alone,  # While the selects that it looks for are still there.
    patches.patch_in_place,
    put_back.restack_in_place,
    put_back.back_up_if_dropped,
    put_back.update_through_slices,
    views.update_through_transposes,
    views.slice_before_transposing,
    branches.branch_on_scalars,
    undo.undo_where_unwanted,
    peeks.reduce_little,
    peeks.read_old_from_new,
    peeks.read_before_branching,
    peeks.read_without_making,  # Last, as the others leave versions that are only read.
]


def keep_updates_in_place(module: Module) -> None:
    """A rewrite in a body can make one possible outside it, so this goes round until none is."""
    if _has_large_selects_inside(module) and _edit(
        module.entry, _donated(module), [residuals.stack_less]
    ):
        simplify(module)  # Masks that were stacked apart now turn out to be one.
    for _ in range(MAX_ROUNDS):
        if not _edit(module.entry, _donated(module), STAGES):
            break
        remove_dead_code(module)


def skip_needless_fills(module: Module) -> None:
    """Do not fill or copy an array whose elements are all, or nearly all, about to be replaced."""
    _edit(
        module.entry, _donated(module), [scans.leave_outputs_unfilled, stencils.make_interiors_anew]
    )


def run_routines_on_slices(module: Module) -> None:
    """For a back end that runs kCustom fusions."""
    _edit(module.entry, (), [routines.call_on_slices])


def _has_large_selects_inside(module: Module) -> bool:
    inner = (x for callee in module.computations[:-1] for x in callee.instructions)
    return any(inst.opcode == "select" and is_large(inst.shape) for inst in inner)


def _donated(module: Module) -> list[Instruction]:
    return [module.entry.parameters[number] for number, _ in module.aliases.values()]


def _edit(
    computation: Computation, owned: Collection[Instruction], stages: Sequence[Stage]
) -> bool:
    if computation.name == FALLBACK or not any(
        is_large(inst.shape) for inst in computation.instructions
    ):
        return False
    b = Editor(computation, owned)
    for stage in stages:
        stage(b)
        b.finish_edits()
    changed = b.has_edited
    for inst in b.live(WITH_BODIES):
        for callee in inst.called:
            if inst.opcode == "case":
                given = zip(callee.parameters, inst.operands[1:], strict=True)
                mine = [parameter for parameter, operand in given if can_overwrite(b, operand)]
            else:
                mine = callee.parameters[: state_size(inst) * (callee is inst.attrs["body"])]
            changed |= _edit(callee, mine, stages)
    return changed
