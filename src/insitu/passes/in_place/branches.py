"""A select of whole arrays by one predicate becomes a branch, which costs nothing to keep one."""

from __future__ import annotations

from insitu.analysis.loops import control_of
from insitu.analysis.registers import is_large
from insitu.analysis.updates import first_version, reads_little, since_common_version
from insitu.hlo import Instruction
from insitu.hlo.ops import has_effect
from insitu.passes.control import choose
from insitu.passes.editor import Code, Editor
from insitu.passes.in_place.chains import kept_arrays
from insitu.passes.tidy import compact

MIN_ELEMENTS = 512  # Fewer are selected in less time than a mispredicted branch takes.


def branch_on_scalars(b: Editor) -> None:
    if b.caller and "made_for" in b.caller.attrs:  # Its selects were left there on purpose.
        return
    by_test: dict[Instruction, list[Instruction]] = {}
    for inst in b.live(["select"]):
        test, axes = compact(inst.operands[0])
        if not axes:
            by_test.setdefault(test, []).append(inst)
    kept = kept_arrays(b) if by_test else set()
    for selects in by_test.values():
        selects = [x for x in selects if x in b.users]
        if large := [x for x in selects if x in kept and _may_keep(b, x)]:
            _branch(b, large, [x for x in selects if x not in large])


def _may_keep(b: Editor, select: Instruction) -> bool:
    """Whether it chooses between a carried array and another that takes no computing."""
    if select.shape.size < MIN_ELEMENTS or not is_large(select.shape):
        return False
    others = [x.opcode for x in select.operands[1:] if first_version(x, True) not in b.owned]
    return others in ([], ["broadcast"], ["parameter"], ["constant"])


def _branch(b: Editor, large: list[Instruction], others: list[Instruction]) -> None:
    chains = filter(None, (since_common_version(*x.operands[1:]) for x in large))
    controls = {x.operands[0] for _, xs, ys in chains for x in xs + ys if control_of(x)}
    group: list[Instruction] = []
    # The other results of those loops and branches have to be chosen along with the arrays.
    for select in large + [x for x in others if any(b.depends(x, y) for y in controls)]:
        if not any(b.depends(select, x) or b.depends(x, select) for x in group):
            group.append(select)
    moved, b.origin = _only_for(b, group, 1) | _only_for(b, group, 2), group[0].origin
    first, second = ([_chosen(b, x, side, group, moved) for x in group] for side in (1, 2))
    if moved >= controls and not {*first, *second} <= {*group}:
        masks = (x.operands[0] for x in group if x.shape.rank)
        test = compact(group[0].operands[0])[0]
        results = choose(b, test, (first, second), {*moved, *masks, *group})
        for select, result in zip(group, results, strict=True):
            b.replace(select, result)


def _only_for(b: Editor, group: Code, side: int) -> set[Instruction]:
    """The instructions that nothing needs but this side of the selects."""

    def is_for_side(user: Instruction, x: Instruction) -> bool:
        if user in group:
            return all(operand is not x or n == side for n, operand in enumerate(user.operands))
        return user in found

    found: set[Instruction] = set()
    pending = [select.operands[side] for select in group]
    while pending:
        inst = pending.pop()
        stays = inst in found or inst in group or inst.opcode == "parameter" or has_effect(inst)
        if not stays and all(is_for_side(user, inst) for user in b.users[inst]):
            found.add(inst)
            pending += inst.operands
    return found


def _chosen(
    b: Editor, select: Instruction, side: int, group: list[Instruction], moved: set[Instruction]
) -> Instruction:
    """What a branch returns. An array that it cannot take over is still selected into place."""
    x = select.operands[side]
    if x.opcode == "broadcast":
        return b.clone(x, x.operands)
    if x in moved or not is_large(x.shape):
        return x
    rivals = [user for user, view in b.uses(x) if not reads_little(user, view)]
    is_free = first_version(x) in b.owned and all(user in group or user in moved for user in rivals)
    is_twice = sum(other.operands[side] is x for other in group) > 1
    return x if is_free and not is_twice else select
