"""Costly work that only a select reads is done for the members that take it, if they are few."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from insitu.analysis.cost import cycles_of
from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.builder import Values, build
from insitu.hlo.ops import has_effect
from insitu.passes.active.chunks import MIN_MEMBERS, chunk_size, exceeds, in_chunks
from insitu.passes.active.narrowing import Entangled, Members, mask_of
from insitu.passes.editor import Editor

FEW = 4  # one member in so many
MIN_CYCLES_PER_MEMBER, MIN_CYCLES_PER_MOVED_ELEMENT = 128, 4


@dataclass(frozen=True)
class _Side:
    """One operand of all the selects that a vector decides."""

    mask: Instruction
    number: int


def run_sides_for_their_takers(computation: Computation) -> bool:
    """Whether it changed anything."""
    editor = Editor(computation)
    for side, selects, work in list(_sides(computation)):
        if cycles_of(*work) >= MIN_CYCLES_PER_MEMBER * side.mask.shape.size:
            with editor:
                _run_apart(editor, side, selects, work)
    return editor.has_edited


def _sides(computation: Computation) -> Iterator[tuple[_Side, Values, Values]]:
    """Each with its selects, and the instructions that nothing else needs."""
    owners: dict[Instruction, _Side | None] = {}
    selects: dict[_Side, list[Instruction]] = defaultdict(list)
    work: dict[_Side, list[Instruction]] = defaultdict(list)
    for inst in reversed(computation.instructions):
        is_fixed = inst.opcode in ("parameter", "constant", "iota") or has_effect(inst)
        owner = None if is_fixed or inst is computation.root else owners.get(inst)
        mask = None if owner else mask_of(inst)
        if owner:
            work[owner].append(inst)
        for number, operand in enumerate(inst.operands):
            mine = owner
            if mask and number and mask[0].shape.size >= MIN_MEMBERS:
                selects[mine := _Side(mask[0], number)].append(inst)
            owners[operand] = mine if owners.get(operand, mine) == mine else None
    return ((side, selects[side], steps[::-1]) for side, steps in work.items())


def _run_apart(editor: Editor, side: _Side, selects: Values, work: Values) -> None:
    count, inside = side.mask.shape.size, set(work)
    selects = [x for x in selects if x.operands[side.number] in inside]
    outputs = [x.operands[side.number] for x in selects]
    inside |= {y for x in work for y in x.operands if y.opcode == "broadcast"}
    steps = [x for x in editor.computation.instructions if x in inside]
    inputs = list(dict.fromkeys(y for x in steps for y in x.operands if y not in inside))
    if any(x.shape.is_tuple for x in inputs):
        return

    def everyone(b: Builder, xs: Values) -> Instruction:
        new = dict(zip(inputs, xs, strict=True))
        b.clone_all(steps, new)
        return b.op("tuple", *(new[x] for x in outputs))

    whole, members = build((x.shape for x in inputs), everyone, "everyone"), Members()
    along = [mask[1] for mask in map(mask_of, selects) if mask]
    try:
        members.follow(whole.root.operands, along)
    except Entangled:
        return
    axes = [members.axes.get(x) for x in whole.parameters]
    moved = [*outputs, *(x for x, axis in zip(inputs, axes, strict=True) if axis is not None)]
    if cycles_of(*steps) < MIN_CYCLES_PER_MOVED_ELEMENT * sum(x.shape.size for x in moved):
        return
    if any(editor.depends(x, select) for x in (*inputs, side.mask) for select in selects):
        return

    def takers(b: Builder, xs: Values) -> Instruction:
        few = members.narrowed(whole, chunk_size(count))
        arrays = [*(b.full(x.shape, 0) for x in outputs), *xs[1:]]

        def update(b: Builder, parts: Values) -> Values:
            return b.inline(few, parts[len(outputs) :]).operands

        return b.op("tuple", *in_chunks(b, xs[0], arrays, [*along, *axes], len(outputs), update))

    b = Builder(selects[0].origin)
    mask = side.mask if side.number == 1 else b.op("not", side.mask)
    shapes = [x.shape for x in (mask, *inputs)]
    ways = (lambda b, xs: b.inline(whole, xs[1:])), takers
    branches = tuple(build(shapes, way, "members", b.origin) for way in ways)
    case = b.op("case", exceeds(b, mask, count // FEW), mask, *inputs, branch_computations=branches)
    for select, result in zip(selects, b.elements(case), strict=True):
        editor.set_operand(select, side.number, result)
