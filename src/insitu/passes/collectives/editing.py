"""What these passes build with. The rewriter would not do: it never drops an effect."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from insitu.hlo import Builder, Computation, Instruction
from insitu.hlo.groups import Groups
from insitu.hlo.shape import S32, U32, array_shape

Edit = Callable[[Builder, Instruction], Instruction | None]


def replace_each(computation: Computation, edit: Edit) -> None:
    """`edit` sees each instruction with its new operands, and may build what replaces it."""
    b, replaced = Builder(), dict[Instruction, Instruction]()
    for inst in computation.instructions:
        b.origin, inst.control_predecessors = inst.origin, ()
        inst.operands = [replaced.get(operand, operand) for operand in inst.operands]
        if new := edit(b, inst):
            replaced[inst] = new
        else:
            b.instructions.append(inst)
    computation.instructions = b.instructions
    computation.root = replaced.get(computation.root, computation.root)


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
