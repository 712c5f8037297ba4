"""Computes a large array that only passes through a tile at a time, so it is never stored whole.

`chains` finds the instructions that make and read it, and the axis along which each is cut.
`sizes` says how large a tile is and whether that pays, and `loops` writes the loop. Its body is
then tiled in turn, along another axis.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from insitu.analysis.loops import has_bodies
from insitu.hlo import Builder, Computation, Instruction, Module
from insitu.passes.editor import Editor
from insitu.passes.fuse import FusionLimits, stored_values
from insitu.passes.simplify import simplify
from insitu.passes.tiling.chains import Chain, Graph, bytes_of
from insitu.passes.tiling.loops import TileLoop
from insitu.passes.tiling.masks import skip_masked_columns
from insitu.passes.tiling.sizes import Tiling, choose_tiling, peak_bytes

MIN_TILES = 4  # that an array must fill to be worth a loop
MAX_SHARES = 8  # A loop must save one of so many shares of all the memory in use, or else
UNCACHED_TILES = 64  # more than any cache holds.
NEIGHBOURS = 2, 16  # A chain goes on through arrays that are up to so many times smaller.


def tile(module: Module, limits: FusionLimits) -> None:
    results = enumerate(module.entry.root.operands)
    free = [x for n, x in results if (n,) not in module.aliases]
    tiles, pending = list[Computation](), [module.entry]
    for computation in pending:
        tried: set[Instruction] = set()
        while tilings := _choose(computation, limits, tried, free):
            known = set(computation.instructions)
            least = min(x.chain.seed.shape.bytes for x in tilings)
            tiles += _apply(computation, tilings, limits.tile_bytes)
            # Only what is left over from a loop is tiled again, which is smaller, so this ends.
            tried.update(
                x for x in computation.instructions if x not in known and bytes_of(x) >= least
            )
            tried.update(x.chain.seed for x in tilings)
        pending += (c for inst in computation.instructions if has_bodies(inst) for c in inst.called)
    for body in tiles:
        if not any(map(has_bodies, body.instructions)):
            skip_masked_columns(body)
    if tiles:
        simplify(module)


def _choose(
    computation: Computation,
    limits: FusionLimits,
    tried: set[Instruction],
    free: Collection[Instruction],
) -> list[Tiling]:
    """Some whose spans do not overlap, for the largest arrays first."""
    tile_bytes = limits.tile_bytes
    arrays = (x for x in computation.instructions if x.operands and not x.shape.is_tuple)
    seeds = [x for x in arrays if x.shape.bytes >= MIN_TILES * tile_bytes and x not in tried]
    if not seeds:
        return []
    graph, chosen = Graph(computation, stored_values(computation, limits)), list[Tiling]()
    taken: set[int] = set()
    made = [x for x in graph.stored if x.operands and x is not computation.root]
    least = min(peak_bytes(graph, made) // MAX_SHARES, UNCACHED_TILES * tile_bytes)
    for seed in sorted(seeds, key=bytes_of, reverse=True):
        if graph.position[seed] in taken or 2 * seed.shape.bytes < least:
            continue
        found = (choose_tiling(chain, tile_bytes, free) for chain in _chains(graph, seed))
        best = max(filter(None, found), key=lambda x: (x.saved, -x.overhead), default=None)
        if best is None or best.saved < least:
            tried.add(seed)
        elif taken.isdisjoint(best.chain.span) and not any(_clash(best, x) for x in chosen):
            taken.update(best.chain.span)
            chosen.append(best)
    return chosen


def _clash(one: Tiling, other: Tiling) -> bool:
    """Whether one would remake a value from what the other no longer stores."""
    pairs = (one.chain, other.chain), (other.chain, one.chain)
    return any({x for x, _ in reader.inputs} & {*maker.inner} for reader, maker in pairs)


def _chains(graph: Graph, seed: Instruction) -> Iterator[Chain]:
    # A slice would only give way to the slices that the tiles take.
    splits = graph.splits(seed) if seed in graph.stored and seed.opcode != "dynamic-slice" else []
    for split in (split for split in splits if split.axis is not None and split.parts < 2**31):
        for least in (seed.shape.bytes // ratio for ratio in NEIGHBOURS):
            yield (chain := Chain(graph, seed, split, split.parts, least))
            for parts in sorted(chain.coarser - {split.parts}):
                yield Chain(graph, seed, split, parts, least)
            if seed not in chain.inner and not chain.coarser - {split.parts}:
                break  # A longer one would meet the same reader that needs all of it.


def _apply(computation: Computation, tilings: list[Tiling], tile_bytes: int) -> list[Computation]:
    """Returns the bodies of the loops."""
    bodies = []
    with Editor(computation) as b:
        built = [TileLoop(tiling, tile_bytes).build(Builder()) for tiling in tilings]
        b.attach(*(x for _, results in built for x in results.values()))
        for loop, results in built:
            bodies.append(loop.attrs["body"])
            for old, new in results.items():
                if old in b.users:
                    b.replace(old, new)
    return bodies
