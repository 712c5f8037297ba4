"""Small arrays in registers.

Each element is one lane of some SSA value, and has a number. An array is a NumPy array of those
numbers, so rearranging it emits nothing. Lanes are shuffled together only when an operation needs
them side by side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from insitu.codegen.function import Function
from insitu.codegen.index import Affine
from insitu.codegen.memory import Memory
from insitu.codegen.values import Value, join_lanes, power_above
from insitu.hlo import DType, Shape
from insitu.hlo.ops import DIVISION_CYCLES
from insitu.hlo.shape import Array, Dims

FEW = 4  # elements, for which scalar code is no slower than gathering them into a vector


def rows_of(dims: Dims, width: int) -> list[range]:
    """Row-major pieces of at most `width` elements, none of which leaves its row."""
    size, row = math.prod(dims), next((n for n in reversed(dims) if n != 1), 1)
    starts = ((start, at) for start in range(0, size, row or 1) for at in range(0, row, width))
    return [range(start + at, start + min(at + width, row)) for start, at in starts]


def chunks_of(dims: Dims, width: int) -> list[range]:
    """How an array is held when nothing says otherwise: by rows, short ones several to a vector."""
    size, row = math.prod(dims), next((n for n in reversed(dims) if n != 1), 1)
    if row > width or not size:
        return rows_of(dims, width)
    step = width // row * row
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


class Registers:
    def __init__(self, f: Function) -> None:
        self.f = f
        self.places: list[tuple[Value, int]] = []  # of each element: a value, and a lane of it
        self._first: dict[tuple[str, DType], int] = {}

    def numbers(self, value: Value, count: int) -> list[int]:
        """The elements in the first `count` lanes of a value."""
        if value.constant is not None:
            value = self.f.constant(value.dtype, value.constant)
        key = value.ref, value.dtype
        if key not in self._first or not self.f.is_visible(self.places[self._first[key]][0]):
            self._first[key] = len(self.places)
            self.places += [(value, lane) for lane in range(value.lanes)]
        first = self._first[key]
        return [first] * count if value.lanes == 1 else list(range(first, first + count))

    def array(self, dims: Dims, chunks: Sequence[range], values: Sequence[Value]) -> Array:
        pairs = zip(chunks, values, strict=True)
        flat = [n for chunk, value in pairs for n in self.numbers(value.padded(), len(chunk))]
        return np.array(flat, np.int64).reshape(dims)

    def constant(self, dtype: DType, literal: Array) -> Array:
        flat = [self.numbers(self.f.constant(dtype, x), 1)[0] for x in literal.flat]
        return np.array(flat, np.int64).reshape(literal.shape)

    def scalar(self, number: int) -> Value:
        value, lane = self.places[number]
        return value.lane(lane)

    def pack(self, numbers: Sequence[int]) -> Value:
        """A value that starts with these elements. It has one lane, or a power of two."""
        places = [self.places[n] for n in numbers]
        first, lanes = places[0][0], power_above(len(numbers))
        if len(set(numbers)) == 1 and (first.lanes == 1 or lanes == 1):
            return self.scalar(numbers[0])
        if first.lanes == lanes and all(p[0] is first and p[1] == n for n, p in enumerate(places)):
            return first
        places += places[-1:] * (lanes - len(places))
        vectors = list({value.ref: value for value, _ in places if value.lanes > 1}.values())
        if not vectors:
            return join_lanes([value for value, _ in places])
        vectors.sort(key=lambda value: value.scope.depth)
        result = self._gather(places, vectors)
        known = [value.constant is not None for value, _ in places]
        if any(known):
            constants = join_lanes(
                [places[n if c else known.index(True)][0] for n, c in enumerate(known)]
            )
            result = result.shuffle(
                [n + lanes * c for n, c in enumerate(known)], constants.spread(lanes)
            )
        for n, (value, _) in enumerate(places):
            if value.lanes == 1 and not known[n]:
                result = result.with_lane(n, value)
        return result

    def _gather(self, places: list[tuple[Value, int]], vectors: list[Value]) -> Value:
        """A vector in which the lanes that come from `vectors` are right."""
        if len(vectors) == 1 or (len(vectors) == 2 and vectors[0].lanes == vectors[1].lanes):
            base = {vector.ref: n * vector.lanes for n, vector in enumerate(vectors)}
            spare = min(len(places), vectors[0].lanes)
            picks = [
                base[v.ref] + i if v.ref in base else n % spare for n, (v, i) in enumerate(places)
            ]
            return vectors[0].shuffle(picks, *vectors[1:])
        half = (len(vectors) + 1) // 2
        later = {vector.ref for vector in vectors[half:]}
        picks = [n + len(places) * (value.ref in later) for n, (value, _) in enumerate(places)]
        return self._gather(places, vectors[:half]).shuffle(
            picks, self._gather(places, vectors[half:])
        )

    def packed(self, array: Array, chunks: Sequence[range]) -> list[Value]:
        flat = array.ravel().tolist()
        return [self.pack(flat[c.start : c.stop]).spread(power_above(len(c))) for c in chunks]

    def map(
        self,
        function: Callable[[list[Value]], Value],
        arrays: Sequence[Array],
        width: int,
        cost: int,
    ) -> Array:
        """Apply an elementwise function, once for each distinct set of operands."""
        dims = np.broadcast_shapes(*(array.shape for array in arrays))
        columns = [
            (a if a.shape == dims else np.broadcast_to(a, dims)).ravel().tolist() for a in arrays
        ]
        rows = list(zip(*columns, strict=True))
        results: dict[tuple[int, ...], int] = {}
        for group in self._groups(list(dict.fromkeys(rows)), dims, width, cost):
            value = function([self.pack(column) for column in zip(*group, strict=True)])
            results.update(zip(group, self.numbers(value, len(group)), strict=True))
        return np.array([results[row] for row in rows], np.int64).reshape(dims)

    def _groups(
        self, rows: list[tuple[int, ...]], dims: Dims, width: int, cost: int
    ) -> list[list[tuple[int, ...]]]:
        """Which elements to compute together: if possible, those that an operand has together."""
        count, places = len(rows), self.places
        if count == 1 or width == 1:
            return [[row] for row in rows]
        least = -(-count // width)
        best: list[list[tuple[int, ...]]] | None = None
        for column in range(len(rows[0])):
            by_vector: dict[int, list[tuple[int, ...]]] = {}
            for row in sorted(rows, key=lambda row: row[column]):
                by_vector.setdefault(row[column] - places[row[column]][1], []).append(row)
            if len({row[column] for row in rows}) == count and (
                best is None or len(by_vector) < len(best)
            ):
                best = [
                    g[n : n + width] for g in by_vector.values() for n in range(0, len(g), width)
                ]
        if best is not None:
            allowed = least if cost >= DIVISION_CYCLES else max(2 * least, FEW)
            if len(best) <= allowed:
                return best
        chunks = chunks_of(
            dims if count == math.prod(dims) and cost < DIVISION_CYCLES else (count,), width
        )
        return [rows[chunk.start : chunk.stop] for chunk in chunks]

    def load(self, memory: Memory, width: int) -> Array:
        chunks = chunks_of(memory.shape.dims, width)
        values = [memory.load(Affine.each_lane(len(c)) + c.start) for c in chunks]
        return self.array(memory.shape.dims, chunks, values)

    def store(self, memory: Memory, array: Array) -> None:
        source = InRegisters(self, array, memory.shape)
        for chunk in chunks_of(array.shape, self.f.target.lanes(memory.shape.dtype)):
            at = Affine.each_lane(len(chunk)) + chunk.start
            memory.store(at, source.load(at))

    def spill(self, array: Array, shape: Shape) -> Memory:
        """A copy on the stack, made as far out of the loops as it can be."""
        with self.f.hoisted([self.places[n][0] for n in array.ravel().tolist()]):
            memory = Memory(self.f.here([self.f.allocate(shape.bytes)])[0], shape)
            self.store(memory, array)
        return memory


class InRegisters:
    """A small array as a source of elements. Only memory can be indexed at run time."""

    def __init__(
        self, registers: Registers, array: Array, shape: Shape, copy: Memory | None = None
    ):
        self.registers, self.array, self.shape, self.copy = registers, array, shape, copy

    def load(self, at: Affine) -> Value:
        if at.terms:
            if not (self.copy and self.registers.f.is_visible(self.copy.pointer)):
                self.copy = self.registers.spill(self.array, self.shape)
            return self.copy.load(at)
        places = (
            max(0, min(at.constant + at.step * n, self.array.size - 1)) for n in range(at.lanes)
        )
        value = self.registers.pack([int(self.array.flat[n]) for n in places])
        return value if value.lanes == 1 else value.shuffle(range(at.lanes))
