"""Small arrays in a warp's registers.

Every lane follows the same path and holds every scalar, but where it pays an array is *spread*, an
element to each lane, so that one instruction does the work of up to 32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import numpy as np

from insitu.codegen.index import Affine
from insitu.codegen.memory import Memory
from insitu.codegen.small_arrays import Registers
from insitu.codegen.values import Value
from insitu.cuda.threads import WARP, KernelFunction
from insitu.hlo.ops import FUNCTION_CYCLES
from insitu.hlo.shape import S32, S64, U8, U32, Array, Dims

MIN_SPREAD_LOAD = 4
# In issue slots, for 32 bits.
SELECT_CYCLES, SHUFFLE_CYCLES, SHUFFLE_LATENCY = 1.5, 2, 12


def runs_of(size: int) -> list[range]:
    """The elements of each value of a spread array."""
    return [range(start, min(start + WARP, size)) for start in range(0, size, WARP)]


class WarpRegisters(Registers):
    """A spread element's place is a scalar that differs from lane to lane, and the lane."""

    f: KernelFunction

    def __init__(self, f: KernelFunction, lane: Affine) -> None:
        super().__init__(f)
        self.lane, self._lane_number, self._depth = lane, lane.value(f, S32), len(f.scopes)
        self._spread: set[int] = set()
        self._twins: dict[int, int] = {}  # the same element as a scalar, where that is free

    def scalar(self, number: int) -> Value:
        number = self._twins.get(number, number)
        value, lane = self.places[number]
        return self.f.shuffle(value, "idx", lane, is_pure=True) if number in self._spread else value

    def _new_spread(self, value: Value, count: int) -> range:
        numbers = range(len(self.places), len(self.places) + count)
        self.places += [(value, lane) for lane in range(count)]
        self._spread.update(numbers)
        return numbers

    def map(
        self,
        function: Callable[[list[Value]], Value],
        arrays: Sequence[Array],
        width: int,
        cost: int,
    ) -> Array:
        operands = np.broadcast_arrays(*arrays)
        rows = list(zip(*(operand.ravel().tolist() for operand in operands), strict=True))
        distinct = list(dict.fromkeys(rows))
        groups = [distinct[n : n + WARP] for n in range(0, len(distinct), WARP)]
        if not self._spreading_pays(groups, cost):
            return super().map(function, arrays, width, cost)
        results: dict[tuple[int, ...], int] = {}
        for group in groups:
            value = function([self.gathered(column) for column in zip(*group, strict=True)])
            results.update(zip(group, self._new_spread(value, len(group)), strict=True))
        return np.array([results[row] for row in rows], np.int64).reshape(operands[0].shape)

    def _spreading_pays(self, groups: list[list[tuple[int, ...]]], cost: int) -> bool:
        count = sum(map(len, groups))
        if count < 2:
            return False
        words = max(self.places[groups[0][0][-1]][0].dtype.bytes // 4, 1)
        # Division and the functions branch, so that one waits for another.
        each = FUNCTION_CYCLES * words**2 if cost > 1 else words
        columns = [column for group in groups for column in zip(*group, strict=True)]
        apart = {n for column in columns for n in column if n in self._spread} - self._twins.keys()
        as_scalars = count * each + words * SHUFFLE_CYCLES * len(apart)
        spread = len(groups) * each + words * sum(map(self._gathering_cost, columns))
        return spread + SHUFFLE_LATENCY * (not apart) < as_scalars

    def _sources(self, numbers: Sequence[int]) -> dict[tuple[Value, bool], dict[int, int]]:
        """For each value, and whether it is spread: the lanes that want it, and from which."""
        found: dict[tuple[Value, bool], dict[int, int]] = {}
        is_uniform = len(set(numbers)) == 1
        for wanted, number in enumerate(numbers):
            number = self._twins.get(number, number) if is_uniform else number
            value, lane = self.places[number]
            found.setdefault((value, number in self._spread), {})[wanted] = lane
        return found

    def _gathering_cost(self, numbers: Sequence[int]) -> float:
        here = self.f.scopes[-1]
        sources = self._sources(numbers).items()
        varying = [(key[1], lanes) for key, lanes in sources if key[0].scope.depth >= here.depth]
        moved = sum(is_spread and [*lanes] != [*lanes.values()] for is_spread, lanes in varying)
        return SHUFFLE_CYCLES * moved + SELECT_CYCLES * min(len(varying), len(sources) - 1)

    def gathered(self, numbers: Sequence[int]) -> Value:
        """A value whose first lanes have these elements. What is invariant is merged first."""
        by_depth: dict[int, list[tuple[Value, int]]] = {}
        for (value, is_spread), lanes in self._sources(numbers).items():
            if is_spread and [*lanes] != [*lanes.values()]:
                value = self.f.shuffle(value, "idx", self._lane_table(lanes), is_pure=True)
            mask = sum(1 << lane for lane in lanes)
            by_depth.setdefault(value.scope.depth, []).append((value, mask))
        return reduce(self._merged, (self._all_merged(by_depth[d]) for d in sorted(by_depth)))[0]

    def _all_merged(self, parts: list[tuple[Value, int]]) -> tuple[Value, int]:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return self._merged(self._all_merged(parts[:half]), self._all_merged(parts[half:]))

    def _merged(self, a: tuple[Value, int], b: tuple[Value, int]) -> tuple[Value, int]:
        """Each is a value, and a mask of the lanes in which it is right."""
        with self._at_start():
            if a[1] < b[1] & -b[1]:
                is_first = self._lane_number < a[1].bit_length()
            else:
                is_first = (self.f.constant(U32, a[1]) >> self._lane_number & 1).differs(0)
        return is_first.select(a[0], b[0]), a[1] | b[1]

    def _lane_table(self, lanes: dict[int, int]) -> Value | int:
        if len(sources := set(lanes.values())) == 1:
            return sources.pop()
        with self._at_start():
            if len(shifts := {source - lane for lane, source in lanes.items()}) == 1:
                return self._lane_number + shifts.pop() & WARP - 1
            table = np.array([lanes.get(lane, 0) for lane in range(WARP)], np.uint8)
            entry = self.f.symbol(self.f.unit.table(table)).offset(self.lane.value(self.f, S64))
            return self.f.load(entry, U8, fixed=True).resize(S32)

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        """Write outside all the region's loops and branches."""
        before, self.f.scopes = self.f.scopes, self.f.scopes[: self._depth]
        yield
        self.f.scopes = before

    def place_in(self, run: range) -> Affine:
        """Each lane's element of a run. Spare lanes repeat the last."""
        with self._at_start():
            lane = self._lane_number.minimum(len(run) - 1).resize(S64)
        return Affine.of(lane, len(run) - 1) + run.start

    def array(self, dims: Dims, chunks: Sequence[range], values: Sequence[Value]) -> Array:
        numbers: list[int] = []
        for chunk, value in zip(chunks, values, strict=True):
            is_scalar = len(chunk) == 1 and len(chunks[0]) == 1
            numbers += self.numbers(value, 1) if is_scalar else self._new_spread(value, len(chunk))
        return np.array(numbers, np.int64).reshape(dims)

    def packed(self, array: Array, chunks: Sequence[range]) -> list[Value]:
        if not chunks or len(chunks[0]) == 1:
            return super().packed(array, chunks)
        return [self.gathered(array.ravel()[run.start : run.stop].tolist()) for run in chunks]

    def has_spread(self, array: Array) -> bool:
        return not self._spread.isdisjoint(array.ravel().tolist())

    def load(self, memory: Memory, width: int) -> Array:
        """Both ways, and LLVM drops the loads that go unused."""
        scalars = super().load(memory, width)
        if scalars.size < MIN_SPREAD_LOAD:
            return scalars
        runs = runs_of(scalars.size)
        spread = self.array(scalars.shape, runs, [memory.load(self.place_in(r)) for r in runs])
        self._twins.update(zip(spread.ravel().tolist(), scalars.ravel().tolist(), strict=True))
        return spread

    def store(self, memory: Memory, array: Array) -> None:
        if self.f.is_private(memory.pointer) or not self.has_spread(array):
            super().store(memory, array)
        else:
            self.store_spread(memory, array, lambda at: at)

    def store_spread(self, memory: Memory, array: Array, place: Callable[[Affine], Affine]) -> None:
        """`place` says where in memory each element goes."""
        for run in runs_of(array.size):
            value = self.gathered(array.ravel()[run.start : run.stop].tolist())
            self.f.store_from_lanes(memory.address(place(self.place_in(run))), value, len(run))


@dataclass(frozen=True)
class InLanes:
    """A small array as a source of elements. A shuffle takes the place of a load."""

    registers: WarpRegisters
    array: Array

    def load(self, at: Affine) -> Value:
        f, numbers = self.registers.f, self.array.ravel().tolist()
        if not at.terms or len(numbers) == 1:
            return self.registers.scalar(numbers[max(0, min(at.constant, len(numbers) - 1))])
        place, result = at.value(f, S32), None
        for run in runs_of(len(numbers)):
            part = self.registers.gathered(numbers[run.start : run.stop])
            value = f.shuffle(part, "idx", place & WARP - 1, is_pure=True)
            result = (place < run.start).select(result, value) if result else value
        assert result
        return result
