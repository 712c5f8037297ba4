"""Which arrays cost less to compute again, wherever they are read, than to keep."""

from __future__ import annotations

from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.machine import Caches

MAX_CYCLES = 8  # for each vector: about the time of a load from beyond the core's own caches
MIN_ELEMENTS = Caches.second // 4  # of an array that those caches would not keep


def is_expansion(inst: Instruction, most: int = MAX_CYCLES) -> bool:
    """Whether a few cheap operations make it from smaller arrays: a mask, or widened weights."""
    steps, seen, operations = [inst], {inst}, 0
    for step in steps:
        if step.opcode in ("broadcast", "iota") or not step.shape.rank:
            continue
        is_cheap = kind_of(step) is Kind.ELEMENTWISE and OPS[step.opcode].cycles == 1
        operations += is_cheap
        if operations > most or not (is_cheap or step.opcode in ("reshape", "slice")):
            return False
        if not is_widening(step):
            steps += {x: None for x in step.operands if x not in seen}
            seen.update(step.operands)
    return bool(inst.shape.rank)


def is_widening(inst: Instruction) -> bool:
    return inst.opcode == "convert" and inst.operands[0].shape.bytes < inst.shape.bytes


def is_better_remade(inst: Instruction) -> bool:
    return not inst.shape.is_tuple and inst.shape.size >= MIN_ELEMENTS and is_expansion(inst)
