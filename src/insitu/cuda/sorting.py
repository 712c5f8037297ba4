"""Stable sorts and top-k, as a few passes that each merge several sorted runs.

In a pass every element finds its own place: it counts, by binary search, the elements of the other
runs that go before it. So the threads of a pass never wait for each other. Top-k keeps only the
first k of each merged run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from insitu.analysis.access import routine_in
from insitu.codegen.elementwise import apply_scalar_code, total_order_key
from insitu.codegen.function import Values
from insitu.codegen.index import Affine
from insitu.codegen.memory import Memory
from insitu.codegen.values import Value
from insitu.cuda.tasks import Task
from insitu.cuda.threads import WORD_BYTES, Team, round_up
from insitu.cuda.windows import routine_windows
from insitu.hlo import DType, Instruction
from insitu.hlo.shape import S32, S64, array_shape
from insitu.runtime.thunks import OperationThunk

FIRST_RUN = 8
MAX_ONE_PASS = 128
WAYS = 4
MANY_ELEMENTS = 1 << 19  # Comparisons then cost more than passes, and two ways need the fewest.
COMPARISON_CYCLES = 12


@dataclass(frozen=True)
class _Pass:
    """Rows of `length` elements, in runs of `run`. `ways` of them become one run of `kept`."""

    length: int
    run: int
    ways: int
    kept: int

    @property
    def merged_length(self) -> int:
        whole, left = divmod(self.length, self.run * self.ways)
        return whole * self.kept + min(left, self.kept)


@dataclass(frozen=True)
class _Sort:
    outer: int
    inner: int  # the distance between the elements of a row
    dtypes: list[DType]
    passes: list[_Pass]
    goes_before: Callable[[Values, Values], Value]

    @staticmethod
    def of(inst: Instruction) -> _Sort:
        dims, leaves = inst.operands[0].shape.dims, [leaf for _, leaf in inst.shape.leaves()]
        axis = inst.attrs["dimensions"][0] if inst.opcode == "sort" else len(dims) - 1
        order = partial(_compare if inst.opcode == "sort" else _ranks_higher, inst)
        outer, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
        passes = _passes(outer * inner, dims[axis], leaves[0].dims[axis]) if leaves[0].size else []
        return _Sort(outer, inner, [leaf.dtype for leaf in leaves], passes, order)

    def scratch_offsets(self) -> list[int]:
        """Of each array of each of the two sides that passes alternate between, then the end."""
        counts = [self.outer * self.inner * p.merged_length for p in self.passes[:-1][:2]]
        sizes = (round_up(n * dtype.bytes, WORD_BYTES) for n in counts for dtype in self.dtypes)
        return [0, *accumulate(sizes)]


def _passes(rows: int, length: int, wanted: int) -> list[_Pass]:
    ways = length if length <= MAX_ONE_PASS else FIRST_RUN
    passes = [_Pass(length, 1, ways, min(ways, wanted))]
    while (length := passes[-1].merged_length) > (run := passes[-1].kept):
        ways = min(2 if rows * length >= MANY_ELEMENTS else WAYS, -(-length // run))
        passes.append(_Pass(length, run, ways, min(run * ways, wanted)))
    return passes


def _compare(inst: Instruction, xs: Values, ys: Values) -> Value:
    pairs = [value for pair in zip(xs, ys, strict=True) for value in pair]
    return apply_scalar_code(inst.attrs["to_apply"], pairs)[0]


def _ranks_higher(inst: Instruction, xs: Values, ys: Values) -> Value:
    x, y = (total_order_key(v) if v.dtype.is_float else v for v in (xs[0], ys[0]))
    return x > y if inst.attrs["largest"] else x < y


def scratch_size(inst: Instruction) -> int:
    return _Sort.of(routine_in(inst)).scratch_offsets()[-1]


def sort_tasks(thunk: OperationThunk) -> list[Task]:
    inst = routine_in(thunk.instruction)
    sort, name = _Sort.of(inst), f"{inst.opcode} {thunk.instruction.name}"
    return [
        Task(
            f"{name}, runs of {p.run}",
            thunk.own_uses(),
            partial(_emit_pass, thunk, sort, number),
            sort.outer * p.length * sort.inner,
            COMPARISON_CYCLES * p.ways * p.run.bit_length(),
        )
        for number, p in enumerate(sort.passes)
    ]


def _arrays(
    team: Team, thunk: OperationThunk, sort: _Sort, stage: int, length: int
) -> list[Memory]:
    """What pass number `stage` reads, and the one before it writes."""
    if stage in (0, len(sort.passes)):
        operands, results = routine_windows(thunk)
        pointers = [window.pointer(team) for window in (results if stage else operands)]
    else:
        assert thunk.scratch
        offsets = sort.scratch_offsets()[(stage - 1) % 2 * len(sort.dtypes) :]
        pointers = [team.addresses.of(thunk.scratch).offset(offset) for offset in offsets]
    dims = sort.outer, length, sort.inner
    return [Memory(p, array_shape(t, dims)) for p, t in zip(pointers, sort.dtypes, strict=False)]


def _emit_pass(thunk: OperationThunk, sort: _Sort, stage: int, team: Team) -> None:
    f, p = team.f, sort.passes[stage]
    sources = _arrays(team, thunk, sort, stage, p.length)
    targets = _arrays(team, thunk, sort, stage + 1, p.merged_length)

    def place_element(number: Affine) -> None:
        rest, column = number.divide(f, sort.inner)
        row, position = rest.divide(f, p.length)

        def at(place: Value, length: int) -> Affine:
            return (row * length + Affine.of(place.resize(S64), length - 1)) * sort.inner + column

        def element(place: Value) -> Values:
            """Top-k's indices exist only after its first pass."""
            return [*(x.load(at(place, p.length)) for x in sources), place][: len(targets)]

        here = position.value(f, S32)
        mine, group = element(here), here / (p.run * p.ways)
        rank = _rank(sort, p, element, mine, here, group)

        def store() -> None:
            for target, value in zip(targets, mine, strict=True):
                target.store(at(group * p.kept + rank, p.merged_length), value)

        f.when(rank < p.kept, store)

    team.each(sort.outer * p.length * sort.inner, place_element)


def _rank(
    sort: _Sort,
    p: _Pass,
    element: Callable[[Value], Values],
    mine: Values,
    here: Value,
    group: Value,
) -> Value:
    """How many elements of the group's runs go before this one. Ties keep their order."""
    f, own, steps = here.f, here / p.run - group * p.ways, p.run.bit_length()
    is_ragged = bool(p.length % (p.run * p.ways))
    if p.ways == 1:
        return here % p.run
    with f.loop(0, p.ways - 1, [here % p.run]) as runs:
        number = runs.index.resize(S32)
        is_earlier = number < own
        start = (group * p.ways + is_earlier.select(number, number + 1)) * p.run
        size = (p.length - start).minimum(p.run) if is_ragged else f.constant(S32, p.run)
        count = f.constant(S32, 0)
        for step in range(steps):
            trial = count + (1 << steps - 1 - step)
            other = element((start + trial - 1).minimum(p.length - 1))
            precedes = is_earlier.select(
                ~sort.goes_before(mine, other), sort.goes_before(other, mine)
            )
            count = ((trial <= size) & precedes).select(trial, count)
        runs.state = [runs.state[0] + count]
    return runs.state[0]
