"""Chooses the size of a chain's tiles, and weighs the memory that they save."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

from insitu.analysis.cost import LANES, SPILL_CYCLES, cycles_of
from insitu.analysis.reads import dims_of
from insitu.analysis.registers import is_small
from insitu.hlo import Instruction, Kind, kind_of
from insitu.passes.patterns import without_reshapes
from insitu.passes.tiling.chains import Chain, Graph, bytes_of

# In cycles.
READ_AGAIN = SPILL_CYCLES / LANES  # an element of an operand that every tile takes whole
RUN, KERNEL = 20, 200  # to start on a run of neighbouring elements, and on a kernel

MAX_OVERHEAD = 1 / 25  # of a tile's own work
MAX_KEPT = 0.75  # of the memory that the chain needs untiled
TILES_AT_ONCE = 3  # that are charged for. The choice must not depend on the number of threads.
FINAL_TILES = 8
MAX_TOTALS = 64  # that meet one by one. A tile that is still too large is tiled again.


class Tiling(NamedTuple):
    chain: Chain
    length: int  # of a tile, in the chain's parts
    reused: dict[Instruction, Instruction]  # for some outputs, the input that it is written over
    saved: int  # bytes, if the tiles took none
    overhead: float  # cycles in all

    @property
    def trips(self) -> int:
        return self.chain.parts // self.length


def choose_tiling(chain: Chain, tile_bytes: int, free: Collection[Instruction]) -> Tiling | None:
    """None unless it pays. The `free` values have memory of their own in any case."""
    graph, tiled, parts, inner = chain.graph, chain.tiled, chain.parts, chain.inner
    if chain.seed not in inner or any(x.shape.is_tuple for x in chain.outputs):
        return None
    passing, overhead = peak_bytes(graph, inner), _overhead(chain)
    least = parts * overhead / (MAX_OVERHEAD * cycles_of(*tiled))
    if any(split.axis is None for split in tiled.values()):
        least = max(least, parts / MAX_TOTALS)
    least = max(math.ceil(least), parts * tile_bytes // passing, 1)
    lengths = range(least, min(2 * least, parts // 2 + 1))
    if not lengths or chain.delays_a_read():
        return None
    length = min(lengths, key=lambda n: (parts % n > 0, -math.gcd(n, LANES)))
    # The loop holds all of its inputs and outputs at once, and some were not stored before.
    given = dict.fromkeys(x for x, _ in chain.inputs if _dies(chain, x))
    held = [x for x in (*given, *chain.outputs) if x not in free and _has_memory(x)]
    reused = _reused(chain, [x for x in held if x in graph.stored])
    results = graph.computation.root.operands
    before = peak_bytes(graph, inner + [x for x in held if x in graph.stored and x not in results])
    after = sum(bytes_of(x) for x in held if x not in reused)
    tile = passing * length // parts  # A large one is going to be cut along another axis too.
    if after + max(tile, TILES_AT_ONCE * min(tile, FINAL_TILES * tile_bytes)) > MAX_KEPT * before:
        return None
    return Tiling(chain, length, reused, before - after, overhead * parts / length)


def _has_memory(inst: Instruction) -> bool:
    return inst.opcode not in ("reshape", "get-tuple-element", "slice", "dynamic-slice")


def _dies(chain: Chain, inst: Instruction) -> bool:
    """Whether it is a temporary array that nothing reads after the loop."""
    readers = _readers(chain.graph, inst)
    is_last = all(chain.graph.position[x] < chain.span.stop for x in readers)
    return bool(inst.operands) and is_last and chain.later.isdisjoint(readers)


def _reused(chain: Chain, held: list[Instruction]) -> dict[Instruction, Instruction]:
    """A tile of an output can replace the tile of an input that was read to make it."""
    uses = Counter(without_reshapes(x) for x, _ in chain.inputs)
    spare = [part for part in chain.inputs if part[0] in held and uses[part[0]] == 1]
    reused = {}
    for x in (x for x in chain.outputs if x in held and not is_small(x.shape)):
        axis = chain.tiled[x].axis
        for part in spare if axis is not None else ():
            if (part[0].shape, part[1]) == (x.shape, axis):
                reused[x] = part[0]
                spare.remove(part)
                break
    return reused


def _readers(graph: Graph, inst: Instruction) -> Collection[Instruction]:
    """Its users, and theirs as far as the end of each kernel."""
    readers = dict.fromkeys(graph.users[inst])
    pending = list(readers)
    for x in pending:
        if x not in graph.stored:
            pending += {user: None for user in graph.users[x] if user not in readers}
            readers |= dict.fromkeys(graph.users[x])
    return readers


def peak_bytes(graph: Graph, arrays: list[Instruction]) -> int:
    """The most bytes of these that are alive at once. A kernel may write over what dies in it."""
    changes: Counter[int] = Counter()
    for x in arrays:
        end = max(map(graph.position.__getitem__, [x, *_readers(graph, x)]))
        reader = graph.computation.instructions[end]
        is_reused = bytes_of(reader) == bytes_of(x) and kind_of(reader) is not Kind.REDUCTION
        changes[graph.position[x]] += bytes_of(x)
        changes[end + (not is_reused)] -= bytes_of(x)
    return max([1, *accumulate(changes[time] for time in sorted(changes))])


def _overhead(chain: Chain) -> float:
    """What each tile costs, however small it is."""
    stored = [(x, split.axis) for x, split in chain.tiled.items() if x in chain.graph.stored]
    cycles: float = KERNEL * len(stored)
    looked_up = {x.operands[0] for x, _ in chain.remade if kind_of(x) is Kind.LOOKUP}
    looked_up |= {x.operands[0] for x in chain.tiled if kind_of(x) is Kind.LOOKUP}
    for x, axis in (*stored, *chain.inputs):
        if axis is not None:
            cycles += RUN * math.prod(dims_of(x)[:axis])
        elif x not in looked_up and not (x in chain.tiled and chain.is_scattered(x)):
            cycles += READ_AGAIN * x.shape.size
    return cycles
