"""Sees through the reshapes and transposes between a collective and a dot."""

from __future__ import annotations

import math
from dataclasses import dataclass

from insitu.hlo import Builder, Instruction
from insitu.hlo.builder import Values
from insitu.hlo.shape import Dims


@dataclass(frozen=True)
class Factors:
    """For each axis of the dot's array, the axes of the collective's array that it merges."""

    merged: tuple[Dims, ...]

    @staticmethod
    def through(dims: Dims, chain: Values, forwards: bool) -> Factors | None:
        """The chain leads away from the collective, with the flow of data or against it."""
        merged: list[Dims] | None = [(axis,) for axis in range(len(dims))]
        for inst in chain:
            if merged is None:
                break
            if inst.opcode == "transpose":
                order = inst.attrs["dimensions"]
                merged = [
                    merged[order[n] if forwards else order.index(n)] for n in range(len(order))
                ]
            else:
                flat = [axis for axes in merged for axis in axes]
                merged = _regroup(flat, dims, (inst if forwards else inst.operands[0]).shape.dims)
        return None if merged is None else Factors(tuple(merged))

    @property
    def order(self) -> list[int]:
        return [axis for axes in self.merged for axis in axes]

    def axis_holding(self, factor: int) -> int:
        return next(n for n, axes in enumerate(self.merged) if factor in axes)

    def merge(self, b: Builder, x: Instruction) -> Instruction:
        """A window of the collective's array, as the dot takes it."""
        dims = [math.prod(x.shape.dims[axis] for axis in axes) for axes in self.merged]
        return b.reshape(b.transpose(x, self.order), dims)

    def split(self, b: Builder, x: Instruction, dims: Dims) -> Instruction:
        """The reverse, for a window of these dimensions."""
        order = self.order
        x = b.reshape(x, [dims[axis] for axis in order])
        return b.transpose(x, map(order.index, range(len(order))))


def _regroup(flat: list[int], sizes: Dims, wanted: Dims) -> list[Dims] | None:
    groups: list[Dims] = []
    for n, size in enumerate(wanted):
        group: Dims = ()
        while flat and (math.prod(sizes[a] for a in group) < size or n == len(wanted) - 1):
            group += (flat.pop(0),)
        if math.prod(sizes[axis] for axis in group) != size:
            return None
        groups.append(group)
    return None if flat else groups


@dataclass(frozen=True)
class Cut:
    """Windows along one factor of an axis, which is `outer` by `count` by `inner` elements."""

    outer: int
    count: int
    inner: int

    def take(self, b: Builder, x: Instruction, axis: int, number: Instruction) -> Instruction:
        whole = self._unfolded(x.shape.dims, axis, self.count)
        starts = self._starts(b, len(whole), axis, number)
        window = b.dynamic_slice(b.reshape(x, whole), starts, self._unfolded(x.shape.dims, axis, 1))
        return b.reshape(window, x.shape.resized(axis, self.outer * self.inner).dims)

    def put(
        self, b: Builder, x: Instruction, window: Instruction, axis: int, number: Instruction
    ) -> Instruction:
        whole = b.reshape(x, self._unfolded(x.shape.dims, axis, self.count))
        window = b.reshape(window, self._unfolded(x.shape.dims, axis, 1))
        starts = self._starts(b, whole.shape.rank, axis, number)
        return b.reshape(b.with_slice(whole, window, *starts), x.shape.dims)

    def _unfolded(self, dims: Dims, axis: int, windows: int) -> Dims:
        """An axis that is cut along its slowest factor stays as it is."""
        outer = [self.outer] * (self.outer > 1)
        return (*dims[:axis], *outer, windows * self.inner, *dims[axis + 1 :])

    def _starts(self, b: Builder, rank: int, axis: int, number: Instruction) -> list[Instruction]:
        start = b.op("multiply", number, b.index(self.inner))
        return [start if n == axis + (self.outer > 1) else b.index(0) for n in range(rank)]
