"""Fused kernels in which each thread makes elements of its own, and what all fusions share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from insitu.analysis.access import keeps_position
from insitu.codegen.elemental import Elements, Source
from insitu.codegen.index import Affine, Index
from insitu.codegen.kernel import emit_at, iteration_dims
from insitu.codegen.memory import Memory
from insitu.cuda.tasks import BLOCK, Task
from insitu.cuda.threads import WARP, Team
from insitu.hlo import OPS, Computation, Instruction
from insitu.hlo.ops import writes_slice
from insitu.hlo.shape import Dims
from insitu.runtime.thunks import OperationThunk

MANY_ELEMENTS = 1 << 20  # more than a GPU has threads
ELEMENTS_PER_THREAD = 4  # of those, so that enough loads are in flight to use the whole bandwidth
MIN_TILED_ELEMENTS = 1 << 16  # Fewer are read from the cache in any order about as fast.
MIN_TILED_SIDE = 16
MAX_TILED_TRANSPOSES = 4


def bind(team: Team, thunk: OperationThunk) -> tuple[dict[Instruction, Source], list[Memory]]:
    """A fusion's operands, by its parameters, and its results."""
    body = thunk.instruction.called[0]
    at = {b: team.addresses.of(b) for b in dict.fromkeys([*thunk.operands, *thunk.results])}
    operands = zip(body.parameters, thunk.operands, strict=True)
    sources: dict[Instruction, Source] = {
        x: Memory(at[b], x.shape, b not in thunk.results) for x, b in operands
    }
    results = zip(thunk.results, body.root.shape.leaves(), strict=True)
    return sources, [Memory(at[b], shape) for b, (_, shape) in results]


def cost_of(body: Computation) -> int:
    """Of one element, for a body without reductions."""
    return sum(OPS[inst.opcode].cycles for inst in body.instructions)


def loop_task(thunk: OperationThunk, cost: float) -> Task:
    root = thunk.instruction.called[0].root
    dims = iteration_dims(root)

    def emit(team: Team) -> None:
        sources, results = bind(team, thunk)
        e = Elements(team.f, sources)
        team.each(math.prod(dims), lambda number: emit_at(e, root, Index(dims, number), results))

    each = ELEMENTS_PER_THREAD if math.prod(dims) >= MANY_ELEMENTS else 1
    name, threads = f"loop {thunk.instruction.name}", -(-math.prod(dims) // each)
    return Task(name, thunk.own_uses(), emit, threads, cost * each, origin=thunk)


@dataclass(frozen=True)
class _Tiling:
    """Squares across two axes: memory is read along one and written along the other."""

    dims: Dims
    read_axis: int
    written_axis: int

    @staticmethod
    def of(transpose: Instruction) -> _Tiling | None:
        dims, order = transpose.shape.dims, transpose.attrs["dimensions"]
        real = [axis for axis, size in enumerate(dims) if size != 1]
        read, written = max(real, key=order.__getitem__), real[-1]
        pays = read != written and min(dims[read], dims[written]) >= MIN_TILED_SIDE
        return _Tiling(dims, read, written) if pays else None

    @property
    def tiles(self) -> Dims:
        tiled = self.read_axis, self.written_axis
        return tuple(-(-n // WARP) if axis in tiled else n for axis, n in enumerate(self.dims))


def in_step_with(root: Instruction) -> list[Instruction]:
    """What a kernel computes at the very index that it is visiting."""
    found = [root]
    for inst in found:
        operands = inst.operands[1:2] if writes_slice(inst) else []
        found += [
            x for x in (inst.operands if keeps_position(inst) else operands) if x not in found
        ]
    return found


def elementwise_task(thunk: OperationThunk) -> Task:
    """If it transposes a large array, tiles go through shared memory, to read and write rows."""
    body = thunk.instruction.called[0]
    plain = loop_task(thunk, cost_of(body))
    in_step = in_step_with(body.root) if plain.threads >= MIN_TILED_ELEMENTS else []
    tilings = {inst: _Tiling.of(inst) for inst in in_step if inst.opcode == "transpose"}
    if not (tiling := next(filter(None, tilings.values()), None)):
        return plain
    tiled = [inst for inst in tilings if tilings[inst] == tiling][:MAX_TILED_TRANSPOSES]
    threads = math.prod(tiling.tiles) * BLOCK

    def emit(team: Team) -> None:
        if (team.size, team.f.block) == (threads, BLOCK):
            _emit_tile(team, thunk, tiling, tiled)
        else:
            plain.emit(team)

    cost = cost_of(body) * WARP * WARP / BLOCK
    return Task(f"transpose {thunk.instruction.name}", plain.uses, emit, threads, cost, True)


def _emit_tile(
    team: Team, thunk: OperationThunk, tiling: _Tiling, transposes: list[Instruction]
) -> None:
    f, root, dims = team.f, thunk.instruction.called[0].root, tiling.dims
    sources, results = bind(team, thunk)
    e, corner = Elements(f, sources), Index(tiling.tiles, team.rank.divide(f, BLOCK)[0]).axes(f)
    shape = WARP, WARP + 1  # The extra column puts a column's elements in different banks.
    tiles = {x: x.shape.with_dims(shape) for x in transposes}
    shared = {x: Memory(f.shared(tile.bytes), tile) for x, tile in tiles.items()}

    def visit(along: int, across: int, body: Callable[[Index, Affine], None]) -> None:
        """Neighbouring threads take neighbours on the axis `along`."""
        row, lane = f.thread.divide(f, WARP)
        for first in range(0, WARP, BLOCK // WARP):
            within, axes = {along: lane, across: row + first}, list(corner)
            with f.section():
                for axis, offset in within.items():
                    axes[axis] = corner[axis] * WARP + offset
                    if dims[axis] % WARP:
                        f.leave_unless(axes[axis].within(f, dims[axis]))
                        axes[axis] = Affine.of(axes[axis].value(f), dims[axis] - 1)
                cell = within[tiling.written_axis] * shape[1] + within[tiling.read_axis]
                body(Index.at(dims, axes), cell)

    def read(index: Index, cell: Affine) -> None:
        for inst, tile in shared.items():
            tile.store(cell, e.at(inst, index))

    def write(index: Index, cell: Affine) -> None:
        for inst, tile in shared.items():
            e.provide(inst, index, tile.load(cell))
        emit_at(e, root, index.reshaped(iteration_dims(root)), results)

    visit(tiling.read_axis, tiling.written_axis, read)
    f.barrier()
    visit(tiling.written_axis, tiling.read_axis, write)
