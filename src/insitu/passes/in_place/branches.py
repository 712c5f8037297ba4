"""A select of whole arrays by one predicate becomes a branch, which costs nothing to keep one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import islice

from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.ops import has_effect
from insitu.passes.editor import Editor, compact
from insitu.passes.in_place.chains import (
    kept_arrays,
    reads_little,
    since_common_version,
    uses,
    versions,
)

MIN_ELEMENTS = 512  # Fewer are selected in less time than a mispredicted branch takes.
MAX_CHAIN = 64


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
        if any(x.shape.size >= MIN_ELEMENTS and _may_keep(b, x) for x in selects):
            _branch(b, selects, kept)


def _is_carried(b: Editor, x: Instruction) -> bool:
    """A version that is very far from a parameter is taken to be."""
    chain = list(islice(versions(x), MAX_CHAIN))
    return len(chain) == MAX_CHAIN or chain[-1] in b.owned


def _may_keep(b: Editor, select: Instruction) -> bool:
    """Whether it chooses between a carried array and another that takes no computing."""
    sides = select.operands[1:]
    carried = [x for x in sides if _is_carried(b, x)]
    others = [x for x in sides if x not in carried]
    is_at_hand = all(x.opcode in ("broadcast", "parameter", "constant") for x in others)
    return is_large(select.shape) and bool(carried) and is_at_hand


def _branch(b: Editor, selects: Sequence[Instruction], kept: Collection[Instruction]) -> None:
    large = [x for x in selects if x in kept and x.shape.size >= MIN_ELEMENTS and _may_keep(b, x)]
    bodies = {body: None for x in large for body in _bodies_between(x)}
    # The other results of those loops and branches have to be chosen along with the arrays.
    small = [x for x in selects if x not in large and any(b.depends(x, body) for body in bodies)]
    group: list[Instruction] = []
    for select in large + small:
        if not any(b.depends(select, x) or b.depends(x, select) for x in group):
            group.append(select)
    moved = _only_for(b, group, 1) | _only_for(b, group, 2)
    if not group or not moved.issuperset(bodies):
        return
    b.origin = group[0].origin
    sides = [[_chosen(b, x, side, group, moved) for x in group] for side in (1, 2)]
    if all(x in group for values in sides for x in values):
        return
    masks = {x.operands[0] for x in group if x.shape.rank}
    results = b.choose(
        compact(group[0].operands[0])[0], (sides[0], sides[1]), {*moved, *masks, *group}
    )
    for select, result in zip(group, results, strict=True):
        b.replace(select, result)


def _bodies_between(select: Instruction) -> list[Instruction]:
    """The loops and cases that make one side of a select from the other."""
    _, first, second = select.operands
    found = since_common_version(first, second, MAX_CHAIN, through_control=True)
    steps = found[1] + found[2] if found else []
    return [step.operands[0] for step in steps if step.opcode == "get-tuple-element"]


def _only_for(b: Editor, group: Collection[Instruction], side: int) -> set[Instruction]:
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
    b: Editor,
    select: Instruction,
    side: int,
    group: Collection[Instruction],
    moved: Collection[Instruction],
) -> Instruction:
    """What a branch returns. An array that it cannot take over is still selected into place."""
    x = select.operands[side]
    if x.opcode == "broadcast":
        return b.clone(x, x.operands)
    if x in moved or not is_large(x.shape):
        return x
    rivals = [user for user, view in uses(b, x) if not reads_little(user, view)]
    is_free = _is_carried(b, x) and all(user in group or user in moved for user in rivals)
    is_twice = sum(other.operands[side] is x for other in group) > 1
    return x if is_free and not is_twice else select
