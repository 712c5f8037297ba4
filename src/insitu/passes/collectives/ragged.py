"""Spells out `ragged-all-to-all`: each rank gathers its group's inputs and looks its rows up."""

from __future__ import annotations

from insitu.hlo import Builder, Instruction
from insitu.hlo.collectives import group_size
from insitu.hlo.groups import Groups
from insitu.hlo.shape import S64, array_shape
from insitu.passes.collectives.editing import exchange, gather
from insitu.passes.expand.terms import Term


def exchange_ragged(b: Builder, inst: Instruction, groups: Groups) -> Instruction:
    (x, output, *lists), size = inst.operands, group_size(inst, groups)
    if not (x.shape.size and output.shape.size and lists[0].shape.size):
        return output
    height, *row = x.shape.dims
    everyone = b.reshape(gather(b, b.reshape(x, (1, height, *row)), groups), (size * height, *row))
    sources = _source_rows(b, inst, groups)
    found = b.take(everyone, sources.inst)
    return b.select(b.broadcast((sources >= 0).inst, output.shape.dims, [0]), found, output)


def _source_rows(b: Builder, inst: Instruction, groups: Groups) -> Term:
    """For each row of the output, the one among all the inputs that it takes, or -1."""
    x, output, starts, _, targets, sizes = inst.operands
    slices = len(groups[0]), sizes.shape.size // len(groups[0])
    table = array_shape(S64, (output.shape.dims[0], *slices))
    starts, targets, sizes = (
        b.reshape(b.convert(y, S64), slices) for y in (starts, targets, sizes)
    )
    incoming = exchange(b, starts, groups), exchange(b, targets, groups), sizes
    start, target, size = (Term(b, b.broadcast(y, table.dims, (1, 2))) for y in incoming)
    row, sender = (Term(b, b.iota(table, axis)) for axis in (0, 1))
    is_inside = (row >= target) & (row - target < size)
    source = is_inside.select(sender * x.shape.dims[0] + start + (row - target), -1)
    return Term(b, b.reduce("maximum", source.inst, (1, 2), -1))
