"""The ways in which loops can cover a kernel's indices with vectors."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from insitu.codegen.elemental import Elements
from insitu.codegen.index import Affine, Index, weighted_sum
from insitu.codegen.kernel import emit_at
from insitu.codegen.memory import MAX_SHUFFLED_STRIDE, Memory
from insitu.codegen.values import Value, power_below
from insitu.cpu.lanes import interleave
from insitu.hlo import Instruction
from insitu.hlo.shape import Dims, row_major_strides


@dataclass(frozen=True)
class Body:
    """What a kernel does at each index."""

    e: Elements
    root: Instruction
    results: Sequence[Memory]

    def at(self, index: Index) -> None:
        emit_at(self.e, self.root, index, self.results)


class Nest(ABC):
    """Loops over a box of `extents`."""

    @property
    @abstractmethod
    def extents(self) -> Dims: ...

    @abstractmethod
    def emit_step(self, body: Body, at: list[Affine]) -> None: ...

    @property
    def has_tail(self) -> bool:
        return False

    def emit_tail(self, body: Body, outer: list[Affine]) -> None:  # noqa: B027
        """What follows the innermost loop."""

    def can_share(self, level: int) -> bool:
        return True


@dataclass(frozen=True)
class Rows(Nest):
    """A loop for each axis before `first`, and one over vectors of the axes up to `stop`.

    Those are taken flat. The axes from `stop` on are short, and are unrolled.
    """

    dims: Dims
    first: int
    stop: int
    lanes: int
    width: int  # of one register
    independent: Dims
    overlaps: bool = False  # In place of a tail, the last vector goes over some elements again.

    @cached_property
    def length(self) -> int:
        return math.prod(self.dims[self.first : self.stop])

    @cached_property
    def unrolled(self) -> int:
        return math.prod(self.dims[self.stop :])

    @property
    def extents(self) -> Dims:
        return *self.dims[: self.first], self.length // self.lanes + self.overlaps

    def can_share(self, level: int) -> bool:
        axes = [level] if level < self.first else range(self.first, len(self.dims))
        return all(axis in self.independent or self.dims[axis] == 1 for axis in axes)

    def emit_step(self, body: Body, at: list[Affine]) -> None:
        start = at[-1] * self.lanes
        if self.overlaps:
            start = start.clamped(body.e.f, self.length - self.lanes + 1)
        self.emit_vector(body, at[:-1], start + Affine.each_lane(self.lanes))

    @property
    def has_tail(self) -> bool:
        return self.length % self.lanes > 0 and not self.overlaps

    def emit_tail(self, body: Body, outer: list[Affine]) -> None:
        """LLVM takes a vector of several registers apart unless their number is a power of two."""
        left = self.length % self.lanes
        while left:
            lanes = left if left < self.width else power_below(left)
            self.emit_vector(body, outer, Affine.each_lane(lanes) + (self.length - left))
            left -= lanes

    def emit_vector(self, body: Body, outer: list[Affine], vector: Affine) -> None:
        if self.unrolled == 1:
            body.at(self.index(outer, vector))
            return
        columns = [_Columns(result.pointer, result.shape, stores=[]) for result in body.results]
        for n in range(self.unrolled):
            replace(body, results=columns).at(self.index(outer, vector, n))
        for each in columns:
            each.store_together()

    def index(self, outer: list[Affine], vector: Affine, column: int = 0) -> Index:
        strides, merged = row_major_strides(self.dims), self.dims[self.first : self.stop]
        if sum(size != 1 for size in merged) > 1:
            start = weighted_sum(outer, strides[: self.first])
            return Index(self.dims, start + vector * self.unrolled + column)
        short = [
            Affine(column // strides[a] % self.dims[a]) for a in range(self.stop, len(strides))
        ]
        return Index.at(self.dims, outer + [vector] * len(merged) + short)


@dataclass(frozen=True, kw_only=True)
class _Columns(Memory):
    """A result that is given column by column, and stored row by row."""

    stores: list[tuple[Affine, Value]]

    def store(self, at: Affine, value: Value) -> None:
        self.stores.append((at, value.spread(at.lanes)))

    def store_together(self) -> None:
        (first, _), count = self.stores[0], len(self.stores)
        is_dense = all(at == first + n for n, (at, _) in enumerate(self.stores))
        if is_dense and first.step == count <= MAX_SHUFFLED_STRIDE:
            for n, vector in enumerate(interleave([value for _, value in self.stores])):
                start = first.at_lane(0) + n * first.lanes
                super().store(start + Affine.each_lane(first.lanes), vector)
        else:
            for at, value in self.stores:
                super().store(at, value)
