"""A scatter of single elements whose places and updates are computed in vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from insitu.analysis.access import is_uniform
from insitu.analysis.registers import written_parts
from insitu.codegen.elementwise import apply_scalar_code
from insitu.codegen.index import Affine
from insitu.codegen.kernel import independent_axes, iteration_dims, scatter_place
from insitu.codegen.values import POINTER, Value, power_below
from insitu.cpu.nests import Body, Rows
from insitu.hlo import Instruction
from insitu.hlo.indexing import scatter_operands, windows_of
from insitu.hlo.ir import reachable

UNROLLED_LANES = 4
DELAY = 1.9  # The lanes pass through memory, which takes longer than their instructions suggest.


@dataclass(frozen=True)
class Lists(Rows):
    """The lanes are then applied one by one. Those that are dropped land on the stack."""

    def emit_vector(self, body: Body, outer: list[Affine], vector: Affine) -> None:
        e, f, index, lanes = body.e, body.e.f, self.index(outer, vector), vector.lanes
        before, (inside, place) = f.cycles, scatter_place(e, body.root, index)

        def spilt(x: Value) -> Value:
            f.store(room := f.allocate(lanes * x.dtype.bytes), x.spread(lanes))
            return room

        dtypes, targets = [result.shape.dtype for result in body.results], []
        for result, dtype in zip(body.results, dtypes, strict=True):
            spare = f.allocate(lanes * dtype.bytes).offset(Affine.each_lane(lanes).value(f), dtype)
            wanted = result.pointer.offset(place.value(f), dtype)
            targets.append(spilt(inside.select(wanted, spare)))
        updates = [spilt(e.at(x, index)) for x in written_parts(body.root)]
        step = math.gcd(lanes, UNROLLED_LANES)
        with f.loop(0, lanes // step) as each:
            for lane in (each.index * step + n for n in range(step)):
                pointers = [f.load(x.offset(lane, POINTER), POINTER) for x in targets]
                given = (f.load(x.offset(lane, t), t) for x, t in zip(updates, dtypes, strict=True))
                values = [*map(f.load, pointers, dtypes), *given]
                new = apply_scalar_code(body.root.attrs["to_apply"], values)
                for pointer, value in zip(pointers, new, strict=True):
                    f.store(pointer, value)
        if not _drops_by_mask(body.root):
            f.cycles = before + DELAY * (f.cycles - before)


def _drops_by_mask(scatter: Instruction) -> bool:
    """As `where(wanted, index, size)` does. A branch for each would often be mispredicted."""
    made = reachable([scatter_operands(scatter)[1]])
    return any(x.opcode == "select" and any(map(is_uniform, x.operands[1:])) for x in made)


def lists_of(scatter: Instruction, width: int, most_lanes: int) -> Iterator[Lists]:
    dims = iteration_dims(scatter)
    if math.prod(windows_of(scatter).sizes(dims)) == 1 and width > 1:
        last = max((axis for axis, size in enumerate(dims) if size > 1), default=0)
        for first in dict.fromkeys([last, 0]):
            if (length := math.prod(dims[first:])) >= width:
                lanes = min(most_lanes, power_below(length))
                yield Lists(dims, first, len(dims), lanes, width, independent_axes(scatter))
