"""What these passes build with."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from insitu.hlo import Builder, Instruction
from insitu.hlo.groups import Groups
from insitu.hlo.shape import S32, U32, array_shape


def redo(b: Builder, inst: Instruction, operands: Sequence[Instruction]) -> Instruction:
    """The same operation on operands of other sizes."""
    return b.op(inst.opcode, *operands, shape=inst.shape, **inst.attrs)


def own_rank(b: Builder) -> Instruction:
    return b.op("replica-id", shape=array_shape(U32))


def by_rank(b: Builder, table: Sequence[int]) -> Instruction:
    """The entry for the rank that runs this, as an s32."""
    entry = b.dynamic_slice(b.constant(np.array(table, S32.numpy)), [own_rank(b)], [1])
    return b.reshape(entry, ())


def exchange(b: Builder, blocks: Instruction, groups: Groups) -> Instruction:
    if len(groups[0]) == 1:
        return blocks
    return b.op("all-to-all", blocks, replica_groups=groups, dimensions=(0,))


def gather(b: Builder, block: Instruction, groups: Groups) -> Instruction:
    if len(groups[0]) == 1:
        return block
    shape = block.shape.with_dims((len(groups[0]), *block.shape.dims[1:]))
    return b.op("all-gather", block, shape=shape, replica_groups=groups, dimensions=(0,))
