"""Finds the pointers for a routine that works on slices of larger arrays."""

from __future__ import annotations

from insitu.analysis.access import routine_in
from insitu.analysis.views import View, view_of, written_view
from insitu.codegen.memory import Memory
from insitu.codegen.places import offset_of
from insitu.codegen.values import Value
from insitu.cpu.launch import Site
from insitu.hlo import Kind, kind_of


def inner_site(site: Site) -> Site:
    routine = routine_in(site.instruction)
    if routine is site.instruction:
        return site
    body = site.instruction.called[0]
    pointers = dict(zip(body.parameters, site.operands, strict=True))

    def start_of(view: View) -> Value:
        offset = offset_of(view, lambda x: site.f.load(pointers[x], x.shape.dtype))
        return Memory(pointers[view.base], view.base.shape).address(offset)

    results = [
        start_of(written_view(output)) if kind_of(output) is Kind.UPDATE else pointer
        for output, pointer in zip(body.root.operands, site.results, strict=True)
    ]
    operands = [pointers.get(x) or start_of(view_of(x)) for x in routine.operands]
    return Site(site.f, routine, operands, results, site.scratch)
