"""The loops of a fused kernel. It drafts each sensible loop nest, and keeps the cheapest."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap

from insitu.analysis.access import is_uniform, keeps_position
from insitu.analysis.cost import LANES, cycles_per_vector
from insitu.codegen.combiner import vectors_in_flight
from insitu.codegen.elemental import Elements, Source
from insitu.codegen.function import Function, Values
from insitu.codegen.index import Affine
from insitu.codegen.kernel import independent_axes, iteration_dims, row_reductions
from insitu.codegen.memory import Memory
from insitu.codegen.target import Target
from insitu.codegen.values import Value, power_below
from insitu.cpu.lanes import GROUP_BYTES
from insitu.cpu.launch import Share, Site, draft
from insitu.cpu.nests import Body, Nest, Rows
from insitu.cpu.row_groups import RowGroups, short_row_folds
from insitu.cpu.scatters import lists_of
from insitu.cpu.sweeps import Sweeps
from insitu.cpu.transposes import StagedTiles, Tiles
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo.indexing import windows_of
from insitu.hlo.printer import fingerprint
from insitu.hlo.shape import F32, PRED

ENOUGH_UNITS = 8
MIN_GROUP = 4  # of rows that are reduced together
MAX_UNROLLED_COLUMNS = 16
MAX_REPEATED_INSTRUCTIONS = 600  # in all the copies of a body together
MAX_COPIES = 9
MIN_WINDOW_PART_BYTES = 2048  # With less, threads would fetch each other's cache lines.
MAX_REFINED_GAIN, LINES_WORTH_DOUBLE = 3, 1000
CHEAP_BODY, MIN_CHAIN, HUGE_BODY = 4, 24, 300  # in cycles for each vector
MIN_HOT_CYCLES = 125_000
MAX_CHAINS_OF_ITS_OWN = 5
Peels = dict[int, list[int]]  # for some loops, the iterations at which a new copy starts


class FusionArguments:
    """The distinct pointers of a fusion, and the arrays that they are inside a kernel."""

    def __init__(self, site: Site) -> None:
        self.site, self.body = site, site.instruction.called[0]
        self.pointers = list({p.ref: p for p in (*site.operands, *site.results)}.values())

    @property
    def key(self) -> Hashable:
        """Equal for fusions that can run the same code."""
        refs = [pointer.ref for pointer in (*self.site.operands, *self.site.results)]
        return fingerprint(self.body), *map(refs.index, refs)

    def bind(self, share: Share) -> tuple[Elements, list[Memory]]:
        """The emitter over the operands, and the results."""
        inside = {p.ref: given for p, given in zip(self.pointers, share.arguments, strict=False)}
        written = {pointer.ref for pointer in self.site.results}
        operands = zip(self.body.parameters, self.site.operands, strict=True)
        sources = {x: Memory(inside[p.ref], x.shape, p.ref not in written) for x, p in operands}
        results = zip(self.site.results, self.body.root.shape.leaves(), strict=True)
        targets = [Memory(inside[p.ref], shape) for p, (_, shape) in results]
        return Elements(share.f, sources), targets


def emit_loop_kernel(site: Site) -> None:
    arguments, known = FusionArguments(site), site.f.unit.drafts
    key = arguments.key
    best = known[key] = known.get(key) or _best_kernel(arguments)
    best.launch(site.f, arguments.pointers)


def _best_kernel(arguments: FusionArguments) -> _Kernel:
    target = arguments.site.f.target
    kernels: list[_Kernel] = []

    def consider(nest: Nest, peels: Peels, slack: float) -> None:
        least = min((kernel.price for kernel in kernels), default=math.inf)
        with suppress(_TooCostly):
            kernels.append(_Kernel(arguments, nest, peels, slack * least))

    for nest in _row_nests(arguments.site, target):
        consider(nest, {}, MAX_REFINED_GAIN)
    plain = sorted(kernels, key=lambda kernel: kernel.price)
    for kernel in plain:
        if kernel.price <= MAX_REFINED_GAIN * plain[0].price:
            for refined, peels in kernel.refinements():
                consider(refined, peels, 1)
    best = min(kernels, key=lambda kernel: kernel.price)
    better = _for_huge_arrays(best.nest, arguments.body, target)
    return _for_many_threads(_Kernel(arguments, better, {}, math.inf) if better else best)


def _for_many_threads(kernel: _Kernel) -> _Kernel:
    """The same nest, shared along an inner loop if the outer one is too short for every thread."""
    f = kernel.draft.f
    wanted = min(f.target.threads, int(f.cycles // f.target.task_cycles))
    longest = max(map(kernel.most_tasks, range(len(kernel.nest.extents))))
    if kernel.draft.units >= wanted or longest < 2 * kernel.draft.units:
        return kernel
    return _Kernel(kernel.arguments, kernel.nest, kernel.peels, math.inf, 2 * wanted)


def _for_huge_arrays(nest: Nest, body: Computation, target: Target) -> Nest | None:
    """One that runs a few more instructions, but waits less for memory."""
    if type(nest) is Rows:
        return Sweeps.instead_of(nest, body, target.caches)
    if isinstance(nest, Tiles) and not body.root.shape.is_tuple:
        is_uncached = body.root.shape.bytes >= target.caches.last
        return StagedTiles.instead_of(nest, body.root) if is_uncached else None
    return None


def _row_nests(site: Site, target: Target) -> Iterator[Rows]:
    body = site.instruction.called[0]
    root, width = body.root, _width(body, target)
    dims, independent = iteration_dims(root), independent_axes(root)
    real = [axis for axis, size in enumerate(dims) if size != 1] or [0]

    def rows(first: int, lanes: int, stop: int = len(dims)) -> Rows:
        length = math.prod(dims[first:stop])
        lanes = min(lanes, length if length < width else power_below(length))
        return Rows(dims, first, stop, lanes, width, independent)

    if root.opcode == "scatter":
        is_window = real[-1] in windows_of(root).window_axes
        yield rows(real[-1], width * _unrolling(body) if is_window else 1)
        yield from lists_of(root, width, width * min(4, vectors_in_flight(body.instructions)))
        return
    has_fold = any(kind_of(inst) is Kind.REDUCTION for inst in body.instructions)
    folds = short_row_folds(body)
    if folds and MIN_GROUP <= width <= min(math.prod(dims), target.lanes(F32)):
        first = real[-1] if dims[real[-1]] % width == 0 else 0
        overlaps = math.prod(dims[first:]) % width > 0 and _may_overlap(site)
        yield RowGroups(
            dims, first, len(dims), width, width, independent, overlaps, folds=(*folds,)
        )
    elif row_reductions(root) or (has_fold and math.prod(dims) > 1):
        yield rows(real[-1], 1)
    if row_reductions(root):
        return
    chains = 1 if has_fold else _chains_in_flight(site, math.prod(dims))
    for first in real[:1] if _is_flat(body) else reversed(real):
        length = math.prod(dims[first:])
        count = vectors_in_flight(body.instructions) if has_fold else _unrolling(body)
        while count > 1 and length % (width * count) and not has_fold:
            count //= 2
        registers = -(-length // width)
        if chains > count and registers >= 2 * chains:
            nest = rows(first, width * chains)
            yield replace(nest, overlaps=nest.has_tail and _may_overlap(site))
        elif has_fold and registers <= count and registers.bit_count() == 1:
            yield Rows(dims, first, len(dims), length, width, independent)  # One fold, not two.
        else:
            yield rows(first, width * count)
        if length % width == 0:
            break
    for last, stop in pairwise(real) if not _is_flat(body) else ():
        columns = math.prod(dims[stop:])
        is_short = columns <= MAX_UNROLLED_COLUMNS and dims[real[-1]] % width
        if is_short and columns * len(body.instructions) <= MAX_REPEATED_INSTRUCTIONS:
            if dims[last] >= width:
                yield rows(last, width, stop)


def _width(body: Computation, target: Target) -> int:
    types = {leaf.dtype for x in body.instructions for _, leaf in x.shape.leaves() if leaf.rank}
    if types - {PRED} and all(dtype.is_integer or dtype is PRED for dtype in types):
        return max(target.vector_bytes // max(dtype.bytes for dtype in types), 1)
    return min(map(target.lanes, types), default=1)


def _is_flat(body: Computation) -> bool:
    """Whether no operation tells the axes apart."""
    return all(
        keeps_position(inst) or kind_of(inst) is Kind.STRUCTURE or is_uniform(inst)
        for inst in body.instructions
    )


def _unrolling(body: Computation) -> int:
    """Several vectors at once save a cheap body's loop overhead, and hide a long one's latency."""
    if any(inst.opcode in ("pad", "concatenate", "gather") for inst in body.instructions):
        return 1
    work = cycles_per_vector(body.instructions)
    wanted = 4 if work <= CHEAP_BODY else 2 if work < HUGE_BODY else 1
    return min(wanted, vectors_in_flight(body.instructions))


def _chains_in_flight(site: Site, size: int) -> int:
    """A long chain, as for random numbers, fills the core's queues before the next can start."""
    body, depths, work = site.instruction.called[0], dict[Instruction, int](), 0
    for inst in body.instructions:
        if inst.opcode in ("pad", "concatenate"):
            return 1
        cost = cycles_per_vector([inst])
        depths[inst] = max(map(depths.__getitem__, inst.operands), default=0) + cost
        work += cost
    is_hot = site.f.unit.tuned_loop is not None or size / LANES * work >= MIN_HOT_CYCLES
    is_chain = depths[body.root] >= max(MIN_CHAIN, work / MAX_CHAINS_OF_ITS_OWN)
    return site.f.target.vector_registers // 8 if is_hot and is_chain else 1


def _may_overlap(site: Site) -> bool:
    """Whether an element may be computed twice."""
    return not any(result in site.operands for result in site.results)


def _price(f: Function) -> float:
    """Longer code takes longer to compile, so it must run quicker to be chosen."""
    return f.cycles * (1 + sum(len(scope.lines) for scope in f.scopes) / LINES_WORTH_DOUBLE)


class _TooCostly(Exception):
    """A draft cannot win, so it is left unfinished."""


@dataclass(frozen=True)
class _Budgeted:
    """An operand that stops a draft once it is past its limit."""

    source: Source
    f: Function
    limit: float

    def load(self, at: Affine) -> Value:
        if _price(self.f) > self.limit:
            raise _TooCostly
        return self.source.load(at)


class _Kernel:
    """A loop nest around a fusion, and its draft."""

    def __init__(
        self,
        arguments: FusionArguments,
        nest: Nest,
        peels: Peels,
        limit: float,
        enough: int = ENOUGH_UNITS,
    ) -> None:
        self.arguments, self.nest, self.peels, self.limit = arguments, nest, peels, limit
        extents = nest.extents
        tasks = [min(self.most_tasks(level), enough) for level in range(len(extents))]
        self.shared = tasks.index(max(tasks)) if max(tasks) > 1 else None
        units = 1 if self.shared is None else extents[self.shared]
        self.levels: dict[str, int] = {}  # of each loop's variable
        self.draft = draft(arguments.site.f.unit, arguments.pointers, units, self.emit)
        self.price = _price(self.draft.f)

    def most_tasks(self, level: int) -> int:
        """Each task of a scatter goes through all the indices, for its part of every window."""
        nest, root = self.nest, self.arguments.body.root
        if not nest.can_share(level):
            return 1
        if all(map(nest.can_share, range(level))):
            return nest.extents[level]
        window = math.prod(iteration_dims(root)[level:]) * root.shape.leaves()[0][1].dtype.bytes
        return min(nest.extents[level], window // MIN_WINDOW_PART_BYTES)

    def launch(self, f: Function, pointers: Values) -> None:
        self.draft.launch(f, pointers, 1 if self.shared is None else self.most_tasks(self.shared))

    def refinements(self) -> Iterator[tuple[Nest, Peels]]:
        """The nests that avoid what this one's draft found costly."""
        nest, hints, body = self.nest, self.draft.f.hints, self.arguments.body
        if not isinstance(nest, Rows):
            return
        peels, copies = {}, min(MAX_REPEATED_INSTRUCTIONS // len(body.instructions), MAX_COPIES)
        for ref, level in reversed(self.levels.items()):
            inside = sorted(n for n in hints.turning_points[ref] if 0 < n < nest.extents[level])
            if 0 < len(inside) < copies:
                peels[level], copies = inside, copies // (len(inside) + 1)
        if peels:
            yield nest, peels
        downs = [level for ref, level in self.levels.items() if ref in hints.along_memory]
        target, side = self.draft.f.target, nest.width
        if side > target.lanes(F32):  # Narrow elements cross between groups at a high price.
            side = side * GROUP_BYTES // target.vector_bytes
        if downs and self.can_tile(nest, downs[0], side):
            yield Tiles(nest.dims, downs[0], nest.first, side), {}

    def can_tile(self, nest: Rows, down: int, width: int) -> bool:
        site, body = self.arguments.site, self.arguments.body
        if down >= nest.first or nest.length * nest.unrolled != nest.dims[nest.first]:
            return False
        if any(kind_of(x) is Kind.REDUCTION or x.opcode == "scatter" for x in body.instructions):
            return False
        sides = nest.dims[down], nest.length
        may_overlap = _may_overlap(site)
        fits = all(side >= width and (may_overlap or side % width == 0) for side in sides)
        return fits and width * len(body.instructions) <= MAX_REPEATED_INSTRUCTIONS

    def emit(self, share: Share) -> None:
        e, results = self.arguments.bind(share)
        if self.limit < math.inf:
            e.sources = {x: _Budgeted(source, e.f, self.limit) for x, source in e.sources.items()}
        self.emit_loop(Body(e, self.arguments.body.root, results), share, [])

    def emit_loop(self, body: Body, share: Share, outer: list[Affine]) -> None:
        f, extents, level = share.f, self.nest.extents, len(outer)
        if level == len(extents):
            self.nest.emit_step(body, outer)
            return
        is_divided = level == self.shared and share.end.constant is None

        def run(begin: Value, end: Value, piece: range) -> None:
            with f.loop(begin, end, trips=len(piece)) as loop:
                self.levels[loop.index.ref] = level
                here = Affine.of(loop.index, len(piece) - 1) + piece.start
                self.emit_loop(body, share, [*outer, here])

        for piece in starmap(range, pairwise([0, *self.peels.get(level, ()), extents[level]])):
            if not is_divided:
                run(f.index(0), f.index(len(piece)), piece)
            elif level not in self.peels:
                run(share.begin, share.end, piece)
            else:
                begin = (share.begin - piece.start).maximum(0)
                end = share.end.minimum(piece.stop) - piece.start
                f.when(begin < end, partial(run, begin, end, piece), usual=True)
        if level == len(extents) - 1 and self.nest.has_tail:
            is_last = share.end.equals(extents[level]) if is_divided else f.constant(PRED, True)
            f.when(is_last, partial(self.nest.emit_tail, body, outer), usual=True)
