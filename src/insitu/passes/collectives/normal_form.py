"""Brings every operation among devices into the form that the package describes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from insitu.hlo import Builder, Instruction, Module, Shape
from insitu.hlo import collectives as c
from insitu.hlo.groups import Groups
from insitu.hlo.infer.checks import require
from insitu.hlo.ops import AMONG_DEVICES
from insitu.hlo.printer import fingerprint
from insitu.hlo.shape import tuple_shape
from insitu.passes.collectives.editing import by_rank, exchange, own_rank
from insitu.passes.collectives.ragged import exchange_ragged
from insitu.passes.collectives.shard_map import localise
from insitu.passes.editor import Editor

MAX_TAG = 32766  # The least that MPI promises, less the one tag that collectives take.


def normalise_collectives(module: Module) -> None:
    """Also gives a module for several devices the `digest` by which ranks compare programs."""
    grid = c.grid_of(module)
    module.attrs.pop("digest", None)
    if grid.size > 1:
        text = fingerprint(module.entry) + repr((grid, module.attrs.get("collective_matmul")))
        module.attrs |= {"replica_count": str(grid.size), "num_partitions": "1"}
        module.attrs["digest"] = hashlib.sha256(text.encode()).hexdigest()[:15]
        localise(module)
    for computation in module.computations:
        if any(inst.opcode in AMONG_DEVICES for inst in computation.instructions):
            Editor(computation).replace_each(lambda b, inst: _Normaliser(b, grid).instruction(inst))


@dataclass(frozen=True)
class _Normaliser:
    b: Builder
    grid: c.Grid

    def instruction(self, inst: Instruction) -> Instruction | None:
        b, opcode = self.b, inst.opcode
        if opcode not in AMONG_DEVICES:
            return None
        if opcode in c.DEVICE_NUMBERS:
            return self.device_number(inst)
        if opcode in c.COLLECTIVES:
            return b.result(inst, self.collective(inst))
        if opcode == c.RAGGED:
            return exchange_ragged(b, inst, c.ranks_of(inst, self.grid))
        if opcode in c.TRANSFERS:
            return self.post(inst)
        if opcode.removesuffix("-done") in c.TRANSFERS:
            return self.await_transfer(inst)
        if opcode.endswith("-start"):  # The schedule will find the places to start and to wait.
            whole = c.finished(inst)
            result = self.instruction(whole) or b.add(whole)
            if inst.shape == whole.shape:
                return result
            parts = (result if n == 1 else self.zeros(x) for n, x in enumerate(inst.shape.elements))
            return b.op("tuple", *parts)
        (start,) = inst.operands
        return start if start.shape == inst.shape else b.elements(start)[1]

    def zeros(self, shape: Shape) -> Instruction:
        if shape.is_tuple:
            return self.b.op("tuple", *map(self.zeros, shape.elements))
        return self.b.full(shape, 0) if shape.dtype.bits else self.b.op("after-all")

    def device_number(self, inst: Instruction) -> Instruction:
        is_partition = inst.opcode == "partition-id"
        if self.grid[is_partition] == 1:
            return self.zeros(inst.shape)
        width = self.b.full(inst.shape, self.grid.partitions)
        return self.b.op("remainder" if is_partition else "divide", own_rank(self.b), width)

    def collective(self, inst: Instruction) -> list[Instruction]:
        b, groups, operands = self.b, c.ranks_of(inst, self.grid), inst.operands
        if inst.opcode == c.PERMUTE:
            return [self.permute(x, groups) for x in operands]
        if inst.opcode in ("all-reduce", c.BROADCAST):
            return [self.by_size_of_group(inst, x, groups) for x in operands]
        size = c.group_size(inst, groups)
        if size == 1:
            return operands
        if inst.attrs.get("dimensions"):
            results = zip(operands, inst.shape.leaves(), strict=True)
            return [self.in_blocks(inst, x, shape, groups) for x, (_, shape) in results]
        shape = operands[0].shape
        if not shape.size:
            return operands
        blocks = b.concatenate([b.reshape(x, (1, *shape.dims)) for x in operands], 0)
        blocks = exchange(b, blocks, groups)
        return [b.reshape(b.slice_axis(blocks, 0, n, n + 1), shape.dims) for n in range(size)]

    def permute(self, x: Instruction, pairs: Groups) -> Instruction:
        if not (pairs and x.shape.size):
            return self.zeros(x.shape)
        return self.b.op(c.PERMUTE, x, source_target_pairs=pairs) if self.grid.size > 1 else x

    def by_size_of_group(self, inst: Instruction, x: Instruction, groups: Groups) -> Instruction:
        """A rank that is in no group gets zeros."""
        b, result = self.b, self.zeros(x.shape)
        for size in sorted({len(group) for group in groups}):
            mine, made = tuple(group for group in groups if len(group) == size), x
            if size > 1 and x.shape.size:
                made = b.op(inst.opcode, x, replica_groups=mine, **_reducer(inst))
            if size * len(mine) < self.grid.size:
                place = by_rank(b, c.places_in(mine, self.grid.size, otherwise=-1))
                made = b.select(b.compare("GE", place, b.full(place.shape, 0)), made, result)
            result = made
        return result

    def in_blocks(
        self, inst: Instruction, x: Instruction, result: Shape, groups: Groups
    ) -> Instruction:
        b, size, (axis,) = self.b, len(groups[0]), inst.attrs["dimensions"]
        if not result.size:
            return self.zeros(result)
        given = 1 if inst.opcode == "all-gather" else size
        made = 1 if inst.opcode == "reduce-scatter" else size
        before, (length, *after) = x.shape.dims[:axis], x.shape.dims[axis:]
        block, rest = (*before, length // given, *after), range(axis + 1, x.shape.rank + 1)
        x = b.reshape(x, (*before, given, length // given, *after))
        x = b.transpose(x, (axis, *range(axis), *rest)) if axis else x
        shape, attrs = x.shape.with_dims((made, *block)), _reducer(inst)
        x = b.op(inst.opcode, x, shape=shape, replica_groups=groups, dimensions=(0,), **attrs)
        x = b.transpose(x, (*range(1, axis + 1), 0, *rest)) if axis else x
        return b.reshape(x, result.dims)

    def post(self, inst: Instruction) -> Instruction:
        """In place of the result, each array and its request, for the done that alone uses them."""
        require(inst, self.grid.size > 1, "needs a module for several devices")
        b, tag = self.b, 1 + inst.attrs["channel_id"] % MAX_TAG
        post = partial(b.op, source_target_pairs=c.ranks_of(inst, self.grid), tag=tag)
        if inst.opcode == "recv":
            shapes = [tuple_shape([x, c.REQUEST]) for _, x in inst.shape.elements[0].leaves()]
            return b.op("tuple", *(post("post-recv", shape=shape) for shape in shapes))
        arrays = _leaves(b, inst.operands[0])
        pairs = (b.op("tuple", x, post("post-send", x, shape=c.REQUEST)) for x in arrays)
        return b.op("tuple", *pairs)

    def await_transfer(self, inst: Instruction) -> Instruction:
        """The array is an operand so that its memory stays in place until here."""
        b, posted = self.b, map(self.b.elements, inst.operands[0].operands)
        if inst.opcode == "send-done":
            for x, request in posted:
                b.op("await-send", x, request, shape=c.REQUEST, tag=0)
            return b.op("after-all")
        arrived = (b.op("await-recv", x, request, tag=0) for x, request in posted)
        return b.op("tuple", _nested(b, inst.shape.elements[0], arrived), b.op("after-all"))


def _leaves(b: Builder, x: Instruction) -> list[Instruction]:
    return [y for part in b.elements(x) for y in _leaves(b, part)] if x.shape.is_tuple else [x]


def _nested(b: Builder, shape: Shape, leaves: Iterator[Instruction]) -> Instruction:
    if not shape.is_tuple:
        return next(leaves)
    return b.op("tuple", *(_nested(b, element, leaves) for element in shape.elements))


def _reducer(inst: Instruction) -> dict[str, Any]:
    return {"to_apply": inst.attrs["to_apply"]} if inst.opcode in c.REDUCING else {}
