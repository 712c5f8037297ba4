"""Lets an FFT, a sort or a custom call read and write contiguous slices where they are.

The routine, its slices and its updates become one fusion of kind kCustom. A back end runs the
routine on pointers into the whole arrays.
"""

from __future__ import annotations

from insitu.analysis.clobbers import clobbered_operands
from insitu.analysis.reads import as_slice
from insitu.analysis.registers import is_large
from insitu.analysis.views import view_of
from insitu.hlo import Builder, Instruction, Kind, Module, kind_of
from insitu.hlo.collectives import COLLECTIVES
from insitu.hlo.ops import has_effect, overwritten_operands, writes_slice
from insitu.passes.editor import Editor
from insitu.passes.patterns import without_reshapes
from insitu.passes.stages import run_stages


def run_routines_on_slices(module: Module) -> None:
    run_stages(module, [_call_on_slices])


def _call_on_slices(b: Editor) -> None:
    for inst in b.live():
        is_routine = kind_of(inst) is Kind.WHOLE and inst.opcode not in COLLECTIVES
        if not is_routine or overwritten_operands(inst) or has_effect(inst):
            continue
        reads = [x for x in map(without_reshapes, inst.operands) if _can_read(b, x, inst)]
        results = list(dict.fromkeys(b.users[inst])) if inst.shape.is_tuple else [inst]
        if len({x.attrs.get("index") for x in results}) < len(results):
            continue
        taken = set(map(without_reshapes, [*inst.operands, *(x.operands[0] for x in reads)]))
        writes = {}
        for result in results:
            update = _update_by(b, result, inst)
            if update and (target := without_reshapes(update.operands[0])) not in taken:
                writes[result] = update
                taken.add(target)
        if reads or writes:
            _fuse(b, inst, reads, results, writes)


def _is_contiguous(inst: Instruction) -> bool:
    part = as_slice(inst) if kind_of(inst) is Kind.UPDATE else inst
    return is_large(part.shape) and view_of(part, lambda x: x is part).is_contiguous


def _can_read(b: Editor, x: Instruction, routine: Instruction) -> bool:
    """Whether x is a slice of a stored array that is still intact when the routine runs."""
    if x.opcode not in ("slice", "dynamic-slice") or not _is_contiguous(x):
        return False
    whole = without_reshapes(x.operands[0])
    if kind_of(whole) not in (Kind.STRUCTURE, Kind.UPDATE, Kind.WHOLE):
        return False
    return not any(_may_overwrite(*use) and b.depends(routine, use[0]) for use in b.uses(whole))


def _may_overwrite(user: Instruction, x: Instruction) -> bool:
    return user.opcode == "case" or any(user.operands[n] is x for n in clobbered_operands(user))


def _update_by(b: Editor, result: Instruction, routine: Instruction) -> Instruction | None:
    """The update that is the only use of a result, if it can be made as early as the routine."""
    found = b.uses(result)
    if len(found) != 1 or not writes_slice(found[0][0]):
        return None
    update, view = found[0]
    target, new, *starts = update.operands
    if view is not new or not _is_contiguous(update):
        return None
    readers = (user for user, _ in b.uses(without_reshapes(target)) if user is not update)
    return None if any(b.depends(x, routine) for x in (target, *starts, *readers)) else update


def _fuse(
    b: Editor,
    routine: Instruction,
    reads: list[Instruction],
    results: list[Instruction],
    writes: dict[Instruction, Instruction],
) -> None:
    inside, local = Builder(routine.origin), dict[Instruction, Instruction]()

    def given(x: Instruction) -> Instruction:
        if x not in local:
            local[x] = inside.parameter(x.shape, x.name)
        return local[x]

    def operand(x: Instruction) -> Instruction:
        source = without_reshapes(x)
        part = inside.clone(source, map(given, source.operands)) if source in reads else given(x)
        return inside.reshape(part, x.shape.dims)

    for update in writes.values():
        given(update.operands[0])
    made = inside.elements(inside.clone(routine, [operand(x) for x in routine.operands]))
    numbers = {result: result.attrs["index"] if result is not routine else 0 for result in results}
    for result, update in writes.items():
        target, new, *starts = update.operands
        part = inside.reshape(made[numbers[result]], new.shape.dims)
        made[numbers[result]] = inside.clone(update, [given(target), part, *map(given, starts)])
    body = inside.finish(inside.op("tuple", *made), f"fused.{routine.name}")
    aliasing = tuple(((numbers[result],), (n, ())) for n, result in enumerate(writes))
    fusion = b.op("fusion", *local, kind="kCustom", calls=body, output_to_operand_aliasing=aliasing)
    fusion.name = routine.name
    for result in results:
        b.replace(writes.get(result, result), b.element(fusion, numbers[result]))
