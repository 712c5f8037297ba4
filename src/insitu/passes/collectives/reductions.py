"""Spells out a reduction among devices as an exchange of blocks, and a fold on each device.

That serves any function and any type. For a small group it is also faster than the library's sum.
Each element is folded in the order of its group, so every rank gets the same bits.
"""

from __future__ import annotations

from functools import partial

from insitu.analysis.combiners import plain_opcode
from insitu.hlo import Builder, Computation, Instruction, Module
from insitu.hlo.attributes import Padding, Range
from insitu.hlo.collectives import REDUCING
from insitu.passes.collectives.editing import exchange, gather
from insitu.passes.collectives.network import Network
from insitu.passes.editor import Editor

MAX_GATHERED_BYTES = 1 << 16  # Up to here one round of whole arrays beats two rounds of blocks.
MAX_CHAIN = 8


def reduce_locally(module: Module, network: Network) -> None:
    for computation in module.computations if "digest" in module.attrs else ():
        Editor(computation).replace_each(partial(_reduce, network))


def is_sum(function: Computation) -> bool:
    return plain_opcode(function) == "add"


def _reduce(network: Network, b: Builder, inst: Instruction) -> Instruction | None:
    if inst.opcode not in REDUCING:
        return None
    (x,), groups, function = inst.operands, inst.attrs["replica_groups"], inst.attrs["to_apply"]
    size, count = len(groups[0]), x.shape.size
    if size > network.max_direct_group and is_sum(function):
        if x.shape.dtype in network.summed_types:
            return None
    if inst.opcode == "reduce-scatter":
        return _fold(b, function, exchange(b, x, groups))
    if x.shape.bytes * (size - 1) <= MAX_GATHERED_BYTES:
        total = _fold(b, function, gather(b, b.reshape(x, (1, count)), groups))
        return b.reshape(total, x.shape.dims)
    flat, spare = b.reshape(x, [count]), -count % size
    if spare:
        flat = b.op("pad", flat, b.full(x.shape.with_dims(()), 0), padding=(Padding(0, spare),))
    blocks = exchange(b, b.reshape(flat, (size, (count + spare) // size)), groups)
    flat = b.reshape(gather(b, _fold(b, function, blocks), groups), flat.shape.dims)
    return b.reshape(b.slice_axis(flat, 0, 0, count), x.shape.dims)


def _fold(b: Builder, function: Computation, blocks: Instruction) -> Instruction:
    """Along the first axis. There is no initial value to give a `reduce`."""

    def rows(start: int, stop: int, step: int = 1) -> Instruction:
        rest = (Range(0, size) for size in blocks.shape.dims[1:])
        return b.op("slice", blocks, slice=(Range(start, stop, step), *rest))

    def combine(x: Instruction, y: Instruction) -> Instruction:
        return b.op("map", x, y, to_apply=function, dimensions=tuple(range(x.shape.rank)))

    while (count := blocks.shape.dims[0]) > MAX_CHAIN:
        pairs = combine(rows(0, count - 1, 2), rows(1, count, 2))
        blocks = b.concatenate([pairs, rows(count - 1, count)], 0) if count % 2 else pairs
    total = rows(0, 1)
    for n in range(1, count):
        total = combine(total, rows(n, n + 1))
    return total
