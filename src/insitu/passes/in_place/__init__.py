"""Rewrites work on whole arrays into work on the slices that change."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from insitu.analysis.loops import passed_operands, state_size, usual_bodies
from insitu.analysis.ranges import Ranges
from insitu.analysis.registers import is_large
from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.algebra import Bounds
from insitu.hlo.ir import callees_first
from insitu.hlo.ops import WITH_BODIES
from insitu.passes import residuals, routines, stencils
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.editor import Editor
from insitu.passes.in_place import (
    bodies,
    branches,
    histories,
    patches,
    predication,
    replays,
    rings,
    scans,
    sinking,
    terms,
)
from insitu.passes.in_place.chains import can_overwrite
from insitu.passes.simplify import simplify

MAX_ROUNDS = 12

Stage = Callable[[Editor], None]
STAGES: list[Stage] = [
    histories.undo_instead_of_stacking,
    residuals.stack_less,
    scans.write_over_inputs,
    bodies.add_inside,  # Before the bodies' sums become updates, which hides that they add.
    predication.leave_idle_members_alone,  # While the selects that it looks for are still there.
    terms.add_terms,
    bodies.back_up_if_dropped,
    bodies.work_on_whole_arrays,
    bodies.write_outputs_transposed,
    rings.rotate_indices,
    patches.patch_in_place,
    sinking.slice_before_transposing,
    branches.branch_on_scalars,
    bodies.replay_hidden_updates,
    patches.shrink_reductions,
    replays.undo_trial_updates,
    sinking.read_old_from_new,
    sinking.read_before_branching,
    sinking.read_without_making,  # Last, as the others leave versions that are only read.
]


def keep_updates_in_place(module: Module) -> None:
    """A rewrite in a body can make one possible outside it, so this goes round until none is."""
    if _has_large_selects_inside(module) and _edit(module, [residuals.stack_less]):
        simplify(module)  # Masks that were stacked apart now turn out to be one.
    _edit(module, [sinking.sink_masks])
    settled: set[Hashable] = set()
    for _ in range(MAX_ROUNDS):
        if not _edit(module, STAGES, settled):
            break
        remove_dead_code(module)


def skip_needless_fills(module: Module) -> None:
    """Do not fill or copy an array whose elements are all, or nearly all, about to be replaced."""
    _edit(module, [scans.leave_outputs_unfilled, stencils.make_interiors_anew])


def run_routines_on_slices(module: Module) -> None:
    """For a back end that runs kCustom fusions."""
    _edit(module, [routines.call_on_slices])


def _has_large_selects_inside(module: Module) -> bool:
    inner = (x for callee in module.computations[:-1] for x in callee.instructions)
    return any(inst.opcode == "select" and is_large(inst.shape) for inst in inner)


def _edit(module: Module, stages: Sequence[Stage], settled: set[Hashable] | None = None) -> bool:
    """Run the stages on each computation, outer ones first. Returns whether any changed."""
    donated = [module.entry.parameters[number] for number, _ in module.aliases.values()]
    pending, changed = [Editor(module.entry, donated)], False
    while pending:
        b = pending.pop()
        inside = (x for each in callees_first(b.computation) for x in each.instructions)
        state = *b.owned, None, *((x, *x.operands) for x in inside)
        for stage in stages if settled is None or state not in settled else ():
            stage(b)
            b.finish_edits()
        if settled is not None and not b.has_edited:
            settled.add(state)
        changed |= b.has_edited
        for inst in b.live(WITH_BODIES):
            for callee in usual_bodies(inst):
                if any(is_large(x.shape) for x in callee.instructions):
                    ranges = _ranges_in(b, inst, callee)
                    pending.append(Editor(callee, _owned(b, inst, callee), None, ranges, inst))
    return changed


def _owned(b: Editor, control: Instruction, callee: Computation) -> list[Instruction]:
    if control.opcode == "loop":
        return callee.parameters[: state_size(control) * (callee is control.attrs["body"])]
    given = zip(callee.parameters, control.operands[1:], strict=True)
    return [parameter for parameter, operand in given if can_overwrite(b, operand)]


def _ranges_in(b: Editor, control: Instruction, callee: Computation) -> dict[Instruction, Bounds]:
    """Of the integers that a body is given."""
    ranges, count = Ranges(), state_size(control) if control.opcode == "loop" else 0
    given = passed_operands(control)
    for x in given:
        if x.shape.dtype.is_integer and not x.shape.rank:
            value = b.summaries.of(x).base
            ranges.known[x] = value.low, value.high
    found = {n: ranges.known[x] for n, x in enumerate(given) if n >= count and x in ranges.known}
    found |= ranges.in_body(control) if callee is control.attrs.get("body") else {}
    return {callee.parameters[n]: bounds for n, bounds in found.items()}
