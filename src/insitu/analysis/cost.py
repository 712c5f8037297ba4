"""Estimates of time. Their one unit is the *cycle*: the time of one simple vector instruction."""

from __future__ import annotations

import math
from collections.abc import Iterable

from insitu.analysis.loops import has_bodies, trip_count
from insitu.analysis.reads import dims_of, reads_of
from insitu.analysis.registers import written_parts
from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.hlo.ops import PRODUCTS

LANES = 16  # of the vectors that passes count on, so that all machines get the same module
ASSUMED_TRIPS = 8
SPILL_CYCLES = 4  # to store a vector and load it much later
PRODUCTS_PER_CYCLE = 2  # of vectors, summed in registers


def terms_of(inst: Instruction) -> int:
    """How many of a product's terms meet in each element. Anything else has none."""
    reads = reads_of(inst) if inst.opcode in PRODUCTS and inst.shape.size else None
    return math.prod(x.count for x in reads[0].over) if reads else 0


def likely_runs(control: Instruction) -> int:
    return trip_count(control) or ASSUMED_TRIPS if control.opcode == "loop" else 1


def cycles_per_vector(code: Iterable[Instruction]) -> int:
    """Of the elementwise work among some instructions."""
    return sum(OPS[inst.opcode].cycles for inst in code if kind_of(inst) is Kind.ELEMENTWISE)


def cycles_of(*code: Instruction) -> float:
    return sum(map(_cycles, code))


def _cycles(inst: Instruction) -> float:
    if has_bodies(inst):
        return likely_runs(inst) * max(cycles_of(*body.instructions) for body in inst.called)
    kind, read = kind_of(inst), [leaf.size for x in inst.operands for _, leaf in x.shape.leaves()]
    if kind is Kind.STRUCTURE:
        return 0
    if kind in (Kind.REDUCTION, Kind.WHOLE):
        terms = terms_of(inst) and terms_of(inst) * inst.shape.size / PRODUCTS_PER_CYCLE
        return max([terms, *read]) / LANES
    made = written_parts(inst)[0] if kind is Kind.UPDATE else inst
    return math.prod(dims_of(made)) * OPS[inst.opcode].cycles / LANES
