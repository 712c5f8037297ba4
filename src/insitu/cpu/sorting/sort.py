"""Stable sorts along the last axis, in place if need be. Threads share the rows.

An array that is its own key gets a quicksort. With other keys, a short row is ranked by counting
and a long one is sorted by radix. Any other comparator gets a merge sort, which gives some
permutation even if it is not an order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from insitu.analysis.sort_keys import Key, keys_of
from insitu.codegen.elementwise import apply_scalar_code
from insitu.codegen.function import Function
from insitu.codegen.target import Target
from insitu.codegen.values import Value
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.cpu.sorting import quick, radix
from insitu.cpu.sorting.keys import key_of, ranks_of, type_of
from insitu.cpu.sorting.rows import Row, choose, on_stack, row_bytes, row_in
from insitu.hlo import Computation, Instruction
from insitu.hlo.shape import S32, S64

MAX_COUNTED_VECTORS = 24
MIN_QUICK_LENGTH = {4: 32, 8: 96}  # by the bytes of an element
ELEMENT_CYCLES = 40


def _spare_bytes(inst: Instruction, target: Target) -> int:
    """What sorting one row needs. Counting needs nothing."""
    length, dtypes = inst.operands[0].shape.dims[-1], [x.shape.dtype for x in inst.operands]
    if keys_of(inst.attrs["to_apply"]) is None:
        return row_bytes(dtypes, length)
    return (
        radix.spare_bytes(dtypes, length) if length > MAX_COUNTED_VECTORS * target.lanes(S32) else 0
    )


def _row_count(inst: Instruction) -> int:
    shape = inst.operands[0].shape
    return shape.size // shape.dims[-1]


def _scratch_size(inst: Instruction, target: Target) -> int:
    return _spare_bytes(inst, target) * min(_row_count(inst), target.threads)


def _emit(site: Site) -> None:
    inst, count = site.instruction, len(site.operands)
    shape, comparator = inst.operands[0].shape, inst.attrs["to_apply"]
    length, keys = shape.dims[-1], keys_of(comparator)
    dtypes, size = [x.shape.dtype for x in inst.operands], _spare_bytes(inst, site.f.target)

    def kernel(share: Share) -> None:
        f = share.f
        spare = share.arguments[-1].offset(share.slot(f.target.threads) * size)
        with f.loop(share.begin, share.end) as row:
            given, result = (
                Row(share.arguments[n : n + count], dtypes).moved(row.index * length)
                for n in (0, count)
            )
            if keys is None:
                _merge_sort(f, comparator, length, given, result, row_in(spare, dtypes, length))
            else:
                _sort_by_keys(inst, keys, given, result, spare if size else None)
        f.cycles = shape.size * ELEMENT_CYCLES

    arguments = [*site.operands, *site.results, *filter(None, [site.scratch])]
    launch(site.f, arguments, _row_count(inst), kernel)


def _sort_by_keys(
    inst: Instruction, keys: list[Key], given: Row, result: Row, spare: Value | None
) -> None:
    f, length = given.pointers[0].f, inst.operands[0].shape.dims[-1]

    def stably() -> None:
        if spare:
            radix.radix_sort(f, keys, length, given, result, spare)
        else:
            _counting_sort(f, keys, length, given, result)

    if not quick.may_suit(keys, given.dtypes) or length < MIN_QUICK_LENGTH[given.dtypes[0].bytes]:
        stably()
        return
    wanted = inst.attrs.get("wanted_ranks", (0, length))
    quickly = partial(quick.quicksort, f, keys[0], length, given, result, wanted)
    if (suits := quick.suits(f, keys[0], length, given)).constant:
        quickly()
    else:
        f.switch(suits, [quickly, stably])


def _counting_sort(f: Function, keys: list[Key], length: int, given: Row, result: Row) -> None:
    kept = on_stack(f, given.dtypes, length)

    def keep(start: Value, lanes: int) -> list[Value]:
        elements = given.load(start, lanes)
        kept.store(start, elements)
        return [key_of(key, elements) for key in keys]

    ranks = ranks_of(f, [*map(type_of, keys)], length, keep)
    with f.loop(0, length) as each:
        result.store(ranks.load(each.index)[0].resize(S64), kept.load(each.index))


def _merge_sort(
    f: Function, comparator: Computation, length: int, given: Row, result: Row, spare: Row
) -> None:
    passes = (length - 1).bit_length()
    first, second = (spare, result) if passes % 2 else (result, spare)
    first.copy(given, f.index(length))
    with f.loop(0, passes, [*first.pointers, *second.pointers]) as each:
        count, run = len(given.pointers), f.index(1) << each.index
        source, target = given.at(each.state[:count]), given.at(each.state[count:])
        with f.loop(0, (run * 2 + (length - 1)) >> each.index + 1) as pair:
            start = pair.index * run * 2
            bounds = [start, (start + run).minimum(length), (start + run * 2).minimum(length)]
            _merge(f, comparator, source, target, bounds)
        each.state = [*target.pointers, *source.pointers]


def _merge(
    f: Function, comparator: Computation, source: Row, target: Row, bounds: Sequence[Value]
) -> None:
    start, middle, stop = bounds
    with f.loop(start, stop, [start, middle]) as each:
        left, right = each.state
        xs, ys = source.load(left.minimum(middle - 1)), source.load(right.minimum(stop - 1))
        pairs = [element for pair in zip(ys, xs, strict=True) for element in pair]
        takes_right = (right < stop) & ((left >= middle) | apply_scalar_code(comparator, pairs)[0])
        target.store(each.index, choose(takes_right, ys, xs))
        each.state = [left + (~takes_right).resize(S64), right + takes_right.resize(S64)]


SORT = Routine(_emit, _scratch_size, lambda _, operand, result: operand == result)
