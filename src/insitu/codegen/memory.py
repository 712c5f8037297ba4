"""Loads and stores at a symbolic index."""

from __future__ import annotations

from dataclasses import dataclass, replace

from insitu.codegen.index import Affine
from insitu.codegen.lookups import Table, permuted
from insitu.codegen.values import Value, intrinsic_suffix, join_lanes, power_above
from insitu.hlo.shape import PRED, U8, Shape

MAX_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class Memory:
    """An array in memory. A load never leaves it: a lane that is out of range gets any value."""

    pointer: Value
    shape: Shape
    fixed: bool = False  # nothing writes it while the function runs

    def address(self, at: Affine) -> Value:
        """Of the first lane. The constant comes last, so that it folds into the instruction."""
        pointer = self.pointer
        for variable, coefficient in sorted(at.terms, key=lambda term: term[0].value.scope.depth):
            steps = variable.value if coefficient == 1 else variable.value * coefficient
            pointer = pointer.offset(steps, self.shape.dtype)
        return pointer.offset(at.constant, self.shape.dtype)

    def load(self, at: Affine) -> Value:
        f, dtype, size = self.pointer.f, self.shape.dtype, self.shape.size
        if dtype is PRED:  # Bytes go into a vector far more cheaply than the bits of a mask.
            return replace(self, shape=self.shape.with_dtype(U8)).load(at).differs(0)
        if at.is_scattered and (found := self._from_table(at)):
            return found
        if at.is_scattered and (found := self._from_neighbours(at)):
            return found
        if at.is_scattered and (usual := at.usual()):
            ways = [lambda: [self._one_by_one(at)], lambda: [self.load(usual[1])]]
            return f.switch(~usual[0], ways, rare=True)[0]
        inside = at.bounds[0] >= 0 and at.bounds[1] < size
        if at.is_scattered or (at.lanes == 1 and not inside):
            return self._one_by_one(at)
        if at.lanes == 1:
            return f.load(self.address(at), dtype, 1, self.fixed)
        if abs(at.step) > MAX_SHUFFLED_STRIDE or (at.step != 1 and at.lanes == 2):
            f.hints.along_memory.update(v.ref for v, coefficient in at.terms if coefficient == 1)
            return join_lanes([self.load(at.at_lane(n)) for n in range(at.lanes)])
        if at.step != 1:
            width = abs(at.step) * (at.lanes - 1) + 1
            lowest = at.at_lane(0 if at.step > 0 else at.lanes - 1)
            return self._pick(lowest, width, list(range(width))[:: at.step])
        if inside:
            return f.load(self.address(at), dtype, at.lanes, self.fixed)
        straddles = ~at.at_lane(0).within(f, max(size - at.lanes + 1, 0))
        whole = self.address(at)
        edge_or_inside = [lambda: [self._masked(at)], lambda: [f.load(whole, dtype, at.lanes)]]
        return f.switch(straddles, edge_or_inside, rare=True)[0]

    def _one_by_one(self, at: Affine) -> Value:
        f, dtype, size = self.pointer.f, self.shape.dtype, self.shape.size
        inside = at.bounds[0] >= 0 and at.bounds[1] < size
        places = at.value(f) if inside else at.value(f).maximum(0).minimum(size - 1)
        pointers = (self.pointer.offset(places.lane(n), dtype) for n in range(at.lanes))
        return join_lanes([f.load(pointer, dtype, 1, self.fixed) for pointer in pointers])

    def _from_table(self, at: Affine) -> Value | None:
        """The lanes may lie in a few registers' worth of a larger array, as under `vmap`."""
        varying = tuple(term for term in at.terms if term[0].value.lanes > 1)
        near = Affine(0, varying, at.step, at.lanes)
        (low, high), is_inside = near.bounds, 0 <= at.bounds[0] <= at.bounds[1] < self.shape.size
        if not is_inside or high - low + 1 == self.shape.size:
            return Table(self.pointer, self.shape, self.fixed).look_up(at)
        first = Affine(at.constant + low, tuple(x for x in at.terms if x not in varying))
        part = self.shape.with_dims([high - low + 1])
        return Table(self.address(first), part, self.fixed).look_up(near + -low)

    def _from_neighbours(self, at: Affine) -> Value | None:
        """Lanes that are all close together, as in `repeat`, are one load and a permutation."""
        near = tuple(term for term in at.terms if term[0].value.lanes > 1)
        (variable, coefficient), width = near[0], self.pointer.f.target.lanes(self.shape.dtype)
        is_repeated = len(near) == coefficient == 1 and not at.step
        if not (self.fixed and is_repeated) or variable.greatest >= min(width, at.lanes):
            return None
        places = Affine(0, near, 0, at.lanes)
        first = at + places * -1
        return permuted(
            self.load(first + Affine.each_lane(power_above(variable.greatest + 1))), places
        )

    def _pick(self, start: Affine, width: int, picks: list[int]) -> Value:
        """Some of `width` neighbours, through whole vectors that do not reach past them."""
        lanes = len(picks)
        result = None
        for first in dict.fromkeys(min(n, width - lanes) for n in range(0, width, lanes)):
            part = self.load(start + first + Affine.each_lane(lanes))
            mine = [pick - first if 0 <= pick - first < lanes else None for pick in picks]
            if result is None:
                result = part.shuffle([pick or 0 for pick in mine])
            else:
                result = result.shuffle(
                    [n if p is None else lanes + p for n, p in enumerate(mine)], part
                )
        assert result
        return result

    def _masked(self, at: Affine) -> Value:
        f, dtype, lanes = self.pointer.f, self.shape.dtype, at.lanes
        mask = at.within(f, self.shape.size).spread(lanes)
        name = f"llvm.masked.load.{intrinsic_suffix(dtype, lanes)}.p0"
        # A CPU takes hundreds of cycles over masked lanes that lie in a page that is not mapped.
        is_near = at.at_lane(lanes - 1).within(f, self.shape.size + lanes - 1)
        address = is_near.select(self.address(at), self.pointer)
        zeros = f.constant(dtype, 0).spread(lanes)
        return f.call_for(dtype, name, address, mask, zeros, lanes=lanes)

    def store(self, at: Affine, value: Value) -> None:
        """Every lane must be in range."""
        f = self.pointer.f
        if at.is_scattered:
            for n in range(at.lanes):
                f.store(self.pointer.offset(at.value(f).lane(n), self.shape.dtype), value.lane(n))
        elif at.step == 1 or at.lanes == 1:
            f.store(self.address(at), value.spread(at.lanes))
        else:
            for n in range(at.lanes):
                f.store(self.address(at.at_lane(n)), value.lane(n))
