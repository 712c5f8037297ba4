"""Notes which start indices need no clamping."""

from __future__ import annotations

from insitu.analysis.access import window_of
from insitu.analysis.loops import has_bodies, state_size
from insitu.analysis.ranges import Ranges
from insitu.hlo import Computation, Instruction, Module


def mark_starts_in_bounds(module: Module) -> None:
    """Give each dynamic slice and update an `in_bounds_dims` attribute."""
    _visit(module.entry, Ranges())


def _visit(computation: Computation, ranges: Ranges) -> None:
    for inst in computation.instructions:
        ranges.learn(inst)
        if has_bodies(inst):
            _enter(inst, ranges)
        elif inst.opcode != "slice" and (window := window_of(inst)):
            spans = zip(*window, inst.operands[0].shape.dims, strict=True)
            inst.attrs["in_bounds_dims"] = tuple(
                axis
                for axis, (start, size, limit) in enumerate(spans)
                if isinstance(start, Instruction)
                and ranges.of(start)[0] >= 0
                and ranges.of(start)[1] <= limit - size
            )


def _enter(inst: Instruction, ranges: Ranges) -> None:
    fixed = inst.operands[state_size(inst) if inst.opcode == "loop" else 1 :]
    if inst.opcode == "loop":
        parameters = inst.attrs["body"].parameters
        ranges.known.update((parameters[n], span) for n, span in ranges.in_body(inst).items())
    for callee in inst.called:
        for parameter, operand in zip(callee.parameters[::-1], fixed[::-1], strict=False):
            if operand in ranges.known:
                ranges.known[parameter] = ranges.known[operand]
        _visit(callee, ranges)
