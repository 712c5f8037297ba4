"""Runs edits on each computation that has large arrays, knowing what it may overwrite."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from insitu.analysis.loops import passed_operands, state_size, usual_bodies
from insitu.analysis.ranges import Ranges
from insitu.analysis.registers import is_large
from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.algebra import Bounds
from insitu.hlo.ir import instructions_under
from insitu.hlo.ops import WITH_BODIES
from insitu.passes.editor import Editor

Stage = Callable[[Editor], None]


def run_stages(
    module: Module, stages: Sequence[Stage], settled: set[Hashable] | None = None
) -> bool:
    """Outer computations come first. Returns whether any changed.

    `settled` remembers the forms in which these stages have left a computation alone.
    """
    donated = [module.entry.parameters[number] for number, _ in module.aliases.values()]
    pending, changed = [Editor(module.entry, owned=donated)], False
    while pending:
        b = pending.pop()
        inside = instructions_under(b.computation)
        state = () if settled is None else (*b.owned, None, *((x, *x.operands) for x in inside))
        for stage in stages if state not in (settled or ()) else ():
            with b:
                stage(b)
        if settled is not None and not b.has_edited:
            settled.add(state)
        changed |= b.has_edited
        for inst in b.live(WITH_BODIES):
            for callee in usual_bodies(inst):
                if any(is_large(x.shape) for x in callee.instructions):
                    owned, ranges = _owned(b, inst, callee), _ranges_in(b, inst, callee)
                    pending.append(Editor(callee, None, owned, ranges, inst))
    return changed


def _owned(b: Editor, control: Instruction, callee: Computation) -> list[Instruction]:
    if control.opcode == "loop":
        return callee.parameters[: state_size(control) * (callee is control.attrs["body"])]
    given = zip(callee.parameters, control.operands[1:], strict=True)
    return [parameter for parameter, x in given if x.opcode == "broadcast" or b.can_overwrite(x)]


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
