"""Cuts long reductions into blocks, which threads can share.

The blocks follow from the shape alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from itertools import islice

from insitu.analysis.access import keeps_position
from insitu.analysis.cost import LANES, cycles_per_vector
from insitu.codegen.combiner import Combiner
from insitu.hlo import Instruction, Module
from insitu.passes.rewrite import Rewriter, rewrite

BLOCK_CYCLES, BLOCK_ELEMENTS = 4096, range(1024, 4097)
MAX_SEEN = 60  # instructions
MIN_BLOCK_TERMS = 32  # for each result, so that the partial results are few beside the input
MIN_BLOCKS, MAX_BLOCKS = 4, 64


def split_reductions(module: Module) -> None:
    instructions = (inst for c in module.computations for inst in c.instructions)
    if any(map(_block_count, instructions)):
        rewrite(module, {"reduce": [reduce_in_blocks]})


def _block_count(inst: Instruction) -> int | None:
    """How many blocks the first axis should be cut into. They divide it evenly if they can."""
    if inst.opcode != "reduce" or inst.shape.is_tuple or 0 not in inst.attrs["dimensions"]:
        return None
    (x, _), first = inst.operands, inst.operands[0].shape.dims[0]
    if x.shape.size < MIN_BLOCKS * BLOCK_ELEMENTS[0]:
        return None
    each = min(
        max(BLOCK_CYCLES * LANES // _cycles_of_terms(x), BLOCK_ELEMENTS[0]), BLOCK_ELEMENTS[-1]
    )
    limits = x.shape.size // each, x.shape.size // inst.shape.size // MIN_BLOCK_TERMS
    most = min(*limits, first, MAX_BLOCKS)
    if most < MIN_BLOCKS or Combiner.of(inst.attrs["to_apply"]).identity is None:
        return None
    even = [count for count in range(MIN_BLOCKS, most + 1) if first % count == 0]
    return max(even, key=lambda count: (math.gcd(count, 8), count), default=most)


def _cycles_of_terms(x: Instruction) -> int:
    """With the nearest elementwise work that makes it, as for a log density."""
    found = [x]
    for inst in islice(found, MAX_SEEN):
        found += {y: None for y in inst.operands if y not in found and keeps_position(inst)}
    return max(cycles_per_vector(found), 1)


def reduce_in_blocks(b: Rewriter, inst: Instruction) -> Instruction | None:
    if not (count := _block_count(inst)):
        return None
    (x, initial), axes, combine = inst.operands, inst.attrs["dimensions"], inst.attrs["to_apply"]
    (first, *rest), identity = x.shape.dims, Combiner.of(combine).identity
    assert identity
    start, whole = b.full(initial.shape, *identity), first - first % count

    def reduce_blocks(begin: int, end: int, blocks: int) -> Instruction:
        part = x if end - begin == first else b.slice_axis(x, 0, begin, end)
        part = b.reshape(part, (blocks, (end - begin) // blocks, *rest))
        return b.op("reduce", part, start, dimensions=tuple(a + 1 for a in axes), to_apply=combine)

    partial = reduce_blocks(0, whole, count)
    if whole < first:
        partial = b.concatenate([partial, reduce_blocks(whole, first, 1)], 0)
    return b.op("reduce", partial, initial, dimensions=(0,), to_apply=combine)
