"""Finds the pointers for a routine that works on slices of larger arrays."""

from __future__ import annotations

from insitu.analysis.access import routine_in
from insitu.codegen.index import Affine, weighted_sum
from insitu.codegen.memory import Memory
from insitu.codegen.movement import clamped
from insitu.codegen.values import Value
from insitu.cpu.launch import Site
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.shape import row_major_strides


def inner_site(site: Site) -> Site:
    routine = routine_in(site.instruction)
    if routine is site.instruction:
        return site
    body = site.instruction.called[0]
    pointers = dict(zip(body.parameters, site.operands, strict=True))

    def start_of(inst: Instruction) -> Value:
        if inst.opcode == "reshape":
            return start_of(inst.operands[0])
        if inst in pointers:
            return pointers[inst]
        whole = inst.operands[0].shape
        if inst.opcode == "slice":
            starts = [Affine(r.start) for r in inst.attrs["slice"]]
        else:
            part = inst if inst.opcode == "dynamic-slice" else inst.operands[1]
            spans = zip(inst.operands[-whole.rank :], whole.dims, part.shape.dims, strict=True)
            starts = [clamped(site.f.load(pointers[x], x.shape.dtype), n - m) for x, n, m in spans]
        offset = weighted_sum(starts, row_major_strides(whole.dims))
        return Memory(pointers[inst.operands[0]], whole).address(offset)

    results = [
        start_of(output) if kind_of(output) is Kind.UPDATE else pointer
        for output, pointer in zip(body.root.operands, site.results, strict=True)
    ]
    return Site(site.f, routine, list(map(start_of, routine.operands)), results, site.scratch)
