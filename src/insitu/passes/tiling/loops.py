"""Writes the loop that does a chain a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from insitu.analysis.axes import Split
from insitu.analysis.combiners import identity_of, plain_opcode
from insitu.analysis.reads import dims_of
from insitu.analysis.registers import SMALL_ELEMENTS
from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.shape import S32, Dims, tuple_shape
from insitu.passes.tiling.chains import Part, operand_parts
from insitu.passes.tiling.sizes import Tiling

Values = Sequence[Instruction]


def _changed(dims: Dims, axis: int, size: int) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])


def part_of(b: Builder, x: Instruction, axis: int, start: Instruction, size: int) -> Instruction:
    return b.dynamic_slice(x, _corner(b, x, axis, start), _changed(x.shape.dims, axis, size))


def _corner(b: Builder, x: Instruction, axis: int, start: Instruction) -> Values:
    return [start if n == axis else b.index(0) for n in range(x.shape.rank)]


def resized(
    b: Builder, inst: Instruction, split: Split, operands: Values, start: Instruction, size: int
) -> Instruction:
    """The instruction on parts of its operands. Its own part has this start and size."""
    leaves: list[Shape] = [leaf for _, leaf in inst.shape.leaves()]
    if split.axis is not None:
        leaves = [leaf.with_dims(_changed(leaf.dims, split.axis, size)) for leaf in leaves]
    shape = tuple_shape(leaves) if inst.shape.is_tuple else leaves[0]
    attrs: dict[str, Any] = dict(inst.attrs)
    if inst.opcode == "iota" and split.axis == attrs["iota_dimension"]:
        places = b.iota(shape.with_dtype(S32), attrs["iota_dimension"])
        return b.convert(b.op("add", places, b.broadcast(start, shape.dims)), shape.dtype)
    if operands and (axis := split.operands[0]) is not None:
        old, new = dims_of(inst.operands[0])[axis], dims_of(operands[0])[axis]
        if ranges := attrs.get("slice"):
            shorter = ranges[axis]._replace(limit=ranges[axis].limit - old + new)
            attrs["slice"] = (*ranges[:axis], shorter, *ranges[axis + 1 :])
        for key in attrs.keys() & {"slice_sizes", "dynamic_slice_sizes"}:
            attrs[key] = _changed(attrs[key], axis, max(attrs[key][axis] * new // old, 1))
        if inst.opcode == "convolution" and split.operands[1] is not None:  # Each has some groups.
            for key in ("feature_group_count", "batch_group_count"):
                attrs[key] = max(attrs[key] * new // old, 1)
    return b.op(inst.opcode, *operands, shape=shape, **attrs)


class TileLoop:
    """Each output gains its tile. A fold lists the tiles' totals if they are small, or adds them.

    What the tiles do not divide is done after the loop, so no element is computed twice.
    """

    def __init__(self, tiling: Tiling, tile_bytes: int) -> None:
        self.tiling, self.chain = tiling, tiling.chain
        given = dict.fromkeys(x for x, _ in self.chain.inputs if x not in tiling.reused.values())
        self.inputs = [x for x in given if x.opcode != "constant"]
        self.constants = [x for x in given if x.opcode == "constant"]
        self.count = -(-self.chain.parts // tiling.length)
        self.folds = {
            x: plain_opcode(x.called[0]) or "" if x.called else "add"
            for x in self.chain.outputs
            if self.chain.tiled[x].axis is None and not self.chain.is_scattered(x)
        }
        self.listed = {x for x in self.folds if x.shape.bytes * self.count <= tile_bytes}

    def build(self, b: Builder) -> tuple[Instruction, dict[Instruction, Instruction]]:
        """Returns the loop, and what replaces each output."""
        outputs, length, trips = self.chain.outputs, self.tiling.length, self.tiling.trips

        def step(b: Builder, given: Values) -> Values:
            number, state, inputs = given[0], given[1 : 1 + len(outputs)], given[1 + len(outputs) :]
            return [b.op("add", number, b.index(1)), *self.tile(b, number, length, state, inputs)]

        b.origin = self.chain.seed.origin
        first = [b.index(0), *(self.blank(b, x) for x in outputs)]
        count, *state = b.loop(
            first, self.inputs, lambda b, xs: b.compare("LT", xs[0], b.index(trips)), step
        )
        if all(self.layout(x)[1] is not None for x in outputs):
            count.operands[0].attrs["independent_steps"] = True
        if rest := self.chain.parts % length:
            state = self.tile(b, b.index(trips), rest, state, self.inputs)
        final = {x: self.finished(b, x, value) for x, value in zip(outputs, state, strict=True)}
        return count.operands[0], final

    def layout(self, x: Instruction) -> tuple[Dims, int | None]:
        """Of the array that collects an output: its dimensions, and the axis of the tiles."""
        if x in self.listed:
            return (self.count, *x.shape.dims), 0
        return x.shape.dims, self.chain.tiled[x].axis

    def blank(self, b: Builder, x: Instruction) -> Instruction:
        b.origin, (dims, axis) = x.origin, self.layout(x)
        if axis is None:
            return b.full(x.shape, _identity(x)) if x in self.folds else x.operands[0]
        if x in self.tiling.reused:
            return self.tiling.reused[x]
        # Threads cannot share an array in registers.
        least = SMALL_ELEMENTS * dims[axis] // math.prod(dims) + 1
        return b.op(
            "undefined", shape=x.shape.with_dims(_changed(dims, axis, max(dims[axis], least)))
        )

    def finished(self, b: Builder, x: Instruction, value: Instruction) -> Instruction:
        b.origin, (dims, axis) = x.origin, self.layout(x)
        if axis is not None:
            value = b.slice_axis(value, axis, 0, dims[axis])
        if x in self.listed:
            value = b.reduce(self.folds[x], value, [0], _identity(x))
        if x.opcode == "reduce" and x in self.folds:
            value = b.op(self.folds[x], value, b.broadcast(x.operands[1], x.shape.dims))
        return value

    def tile(
        self, b: Builder, number: Instruction, length: int, state: Values, inputs: Values
    ) -> list[Instruction]:
        chain, given = self.chain, dict(zip(self.inputs, inputs, strict=True))
        so_far = dict(zip(chain.outputs, state, strict=True))
        given |= {x: b.clone(x, []) for x in self.constants}
        given |= {old: so_far[new] for new, old in self.tiling.reused.items()}
        made: dict[Part, Instruction] = {}

        def window(x: Instruction, axis: int | None) -> tuple[Instruction, int]:
            unit = 0 if axis is None else dims_of(x)[axis] // chain.parts
            return b.op("multiply", number, b.index(self.tiling.length * unit)), length * unit

        for x, axis in chain.inputs:
            b.origin = x.origin
            made[x, axis] = (
                given[x] if axis is None else part_of(b, given[x], axis, *window(x, axis))
            )
        own = {(x, split.axis): split for x, split in chain.tiled.items()}
        for (x, axis), split in (*chain.remade.items(), *own.items()):
            b.origin, parts = x.origin, operand_parts(x, split)
            if split is None:
                made[x, axis] = b.clone(x, [made[part] for part in parts])
                continue
            if axis is None and chain.is_scattered(x):
                operands = [so_far[x], *(made[part] for part in parts[1:])]
            elif axis is None and x.opcode == "reduce":
                operands = [made[parts[0]], b.full(x.operands[1].shape, _identity(x))]
            else:
                operands = [made[part] for part in parts]
            made[x, axis] = resized(b, x, split, operands, *window(x, axis))

        def collected(x: Instruction, before: Instruction) -> Instruction:
            b.origin, axis = x.origin, chain.tiled[x].axis
            new, start = made[x, axis], window(x, axis)[0]
            if x in self.listed:
                new, axis, start = b.reshape(new, (1, *x.shape.dims)), 0, number
            if axis is None:
                return b.op(self.folds[x], before, new) if x in self.folds else new
            return b.with_slice(before, new, *_corner(b, new, axis, start))

        return [collected(x, before) for x, before in so_far.items()]


def _identity(fold: Instruction) -> Any:
    return identity_of(fold.called[0]) if fold.called else 0
