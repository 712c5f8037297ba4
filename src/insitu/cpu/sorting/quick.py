"""A quicksort in vectors, for one array in which elements with equal keys are the same bits.

Stability cannot be seen in such an array, so it sorts the keys in place and turns them back.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from insitu.analysis.sort_keys import Key
from insitu.codegen.function import Function, Values
from insitu.codegen.index import Affine
from insitu.codegen.lookups import permuted
from insitu.codegen.values import Value, intrinsic_suffix, join_lanes
from insitu.cpu.sorting.keys import integer_key, key_of, key_type
from insitu.cpu.sorting.network import sort_vectors
from insitu.cpu.sorting.rows import Row, choose, fold_range, in_vectors, lane_bits, on_stack
from insitu.hlo import DType
from insitu.hlo.shape import PRED, S32, S64, U32

LEAF_VECTORS = 32  # that go to the network
MAX_WORDS = 8  # of 32 bits in a vector whose orders a table can hold, without AVX-512
VECTORS_PER_READ = 4  # Which end to read is a branch that cannot be predicted.
Ranks = tuple[int, int]  # the first that is wanted, and the one after the last


def may_suit(keys: list[Key], dtypes: Sequence[DType]) -> bool:
    is_alone = len(keys) == len(dtypes) == 1
    return is_alone and dtypes[0] is keys[0].code.root.shape.dtype and dtypes[0].bytes >= 4


def suits(f: Function, key: Key, length: int, row: Row) -> Value:
    """Whether each key is its element's own. JAX gives a -0 and some NaNs those of others."""
    if key.code.root.opcode == "parameter" and (key.is_total or not row.dtypes[0].is_float):
        return f.constant(PRED, True)
    lanes = f.target.lanes(row.dtypes[0])
    with f.loop(
        0, -(-length // lanes), [f.constant(key_type(row.dtypes[0]), 0).spread(lanes)]
    ) as each:
        elements = row.load((each.index * lanes).minimum(length - lanes), lanes)
        each.state = [
            each.state[0] | key_of(key, elements) ^ integer_key(elements[0], key.descending)
        ]
    return ~each.state[0].differs(0).any_lane()


def quicksort(f: Function, key: Key, length: int, given: Row, result: Row, wanted: Ranks) -> None:
    """Elements outside the `wanted` ranks are left in some order."""
    (dtype,), lanes = given.dtypes, f.target.lanes(given.dtypes[0])
    keys = Row(result.pointers, [key_type(dtype)])

    def to_keys(at: Value, lanes: int) -> None:
        keys.store(at, [integer_key(given.load(at, lanes)[0], key.descending)])

    def to_elements(at: Value, lanes: int) -> None:
        (x,) = keys.load(at, lanes)
        keys.store(at, [integer_key((~x if key.descending else x).bitcast(dtype), False)])

    in_vectors(f, length, lanes, to_keys)
    if length > _leaf_length(f, keys):
        _divide(f, keys, length, wanted)
    else:
        _sort_leaf(f, keys, f.index(length))
    in_vectors(f, length, lanes, to_elements)


def _leaf_length(f: Function, row: Row) -> int:
    return LEAF_VECTORS * f.target.lanes(row.dtypes[0])


def _sort_leaf(f: Function, row: Row, count: Value) -> None:
    (dtype,), lanes = row.dtypes, f.target.lanes(row.dtypes[0])
    held, last = on_stack(f, [dtype], _leaf_length(f, row)), (count - 1) / lanes
    held.store(last * lanes, [f.constant(dtype, dtype.limits[1]).spread(lanes)])
    held.copy(row, count)
    sort_vectors(held, last + 1, lanes)
    row.copy(held, count)


def _divide(f: Function, row: Row, length: int, wanted: Ranks) -> None:
    """A pending part has a start, a stop, a depth, and bounds on its keys.

    After too many poor pivots the bounds are halved instead, so no input takes quadratic time.
    """
    (dtype,), patience = row.dtypes, 2 * length.bit_length()
    pending = on_stack(f, [S64, S64, S64, dtype, dtype], patience + dtype.bits + 2)
    partition = _Partition(f, row)

    def take(state: Values) -> Values:
        top = state[0] - 1
        start, stop, depth, least, greatest = pending.load(top)

        def split() -> Values:
            sample = _median(row, start, stop - start, 2)
            halfway = least + (greatest - least).binary("lshr", 1) + 1
            pivot = (depth < patience).select(sample.maximum(least + 1), halfway)
            middle = partition.run(start, stop, pivot)
            pending.store(top, [middle, stop, depth + 1, pivot, greatest])
            pending.store(top + 1, [start, middle, depth + 1, least, pivot - 1])
            return [top + 2]

        def finish() -> Values:
            f.when(is_needed, lambda: _sort_leaf(f, row.moved(start), stop - start))
            return [top]

        is_needed = (start.maximum(wanted[0]) < stop.minimum(wanted[1])) & (least < greatest)
        return f.switch(is_needed & (stop - start > _leaf_length(f, row)), [split, finish])

    pending.store(0, [*map(f.index, (0, length, 0)), *(f.constant(dtype, n) for n in dtype.limits)])
    f.while_loop([f.index(1)], lambda state: state[0] > 0, take)


def _median(row: Row, start: Value, count: Value, levels: int) -> Value:
    """Of the medians of the three thirds."""
    if not levels:
        return row.load(start + (count >> 1))[0]
    x, y, z = (_median(row, start + count / 3 * n, count / 3, levels - 1) for n in range(3))
    return x.minimum(y).maximum(x.maximum(y).minimum(z))


@cache
def _orders(lanes: int, words: int) -> list[int]:
    """For each mask, the words of its true lanes and then of the others, in four bits each."""
    ordered = (sorted(range(lanes), key=lambda n: ~mask >> n & 1) for mask in range(1 << lanes))
    places = ([lane * words + n for lane in order for n in range(words)] for order in ordered)
    return [sum(place << 4 * n for n, place in enumerate(each)) for each in places]


class _Partition:
    """Each vector is reordered and stored at both ends, where each keeps the part that is its own.

    Both ends are first set aside to make room, and the end with less room is the next to be read.
    """

    def __init__(self, f: Function, row: Row) -> None:
        self.f, self.row, (dtype,) = f, row, row.dtypes
        self.compresses = f.target.lanes(S32) == 16 and f.target.has("avx512f")
        self.words = 16 if self.compresses else min(f.target.lanes(S32), MAX_WORDS)
        self.lanes = self.words * S32.bytes // dtype.bytes
        self.block = VECTORS_PER_READ * self.lanes
        self.aside = on_stack(f, [dtype], 3 * self.block)
        orders = [] if self.compresses else _orders(self.lanes, dtype.bytes // S32.bytes)
        self.orders = on_stack(f, [U32], len(orders))
        for at in range(0, len(orders), self.words):
            self.orders.store(
                at, [join_lanes([f.constant(U32, n) for n in orders[at : at + self.words]])]
            )

    def run(self, start: Value, stop: Value, pivot: Value) -> Value:
        """Returns the place before which all are less than the pivot, and from which none is."""
        f, row, aside, lanes, block = self.f, self.row, self.aside, self.lanes, self.block
        for n, at in enumerate((stop - 2 * block, stop - block, start)):
            aside.store(n * block, row.load(at, block))

        def read(state: Values) -> Values:
            first, last, *ends = state
            is_left = first - ends[0] <= ends[1] - last
            at = is_left.select(first, last - block)
            for x in [row.load(at + n, lanes)[0] for n in range(0, block, lanes)]:
                ends = self.place(x, pivot, ends)
            return [*choose(is_left, [first + block, last], [first, last - block]), *ends]

        def place_aside(count: int, at: Value, ends: Values) -> Values:
            return self.place(aside.load(at * count, count)[0], pivot, ends)

        odd = stop - start & block - 1
        state = [start + block, stop - block - odd, start, stop]
        ends = f.while_loop(state, lambda s: s[0] < s[1], read)[2:]
        whole = (block - odd + (lanes - 1)) / lanes
        ends = fold_range(f, block - odd, whole * lanes, ends, partial(place_aside, 1))
        return fold_range(f, whole, 3 * VECTORS_PER_READ, ends, partial(place_aside, lanes))[0]

    def place(self, x: Value, pivot: Value, ends: Values) -> list[Value]:
        f, (left, right), is_less = self.f, ends, x < pivot
        count = is_less.resize(S64)
        if x.lanes > 1 and self.compresses:
            return self.place_compressed(x, is_less, left, right)
        if x.lanes > 1:
            mask = lane_bits(is_less).bitcast(S64)
            shifts = (Affine.each_lane(self.words) * 4).value(f, U32)
            places = (self.orders.load(mask)[0] >> shifts & self.words - 1).resize(S64)
            words = permuted(x.regrouped(U32, self.words), Affine.of(places, self.words - 1))
            x, count = words.regrouped(x.dtype, x.lanes), mask.intrinsic("ctpop")
        self.row.store(left, [x])
        self.row.store(right - x.lanes, [x])
        return [left + count, right + count - x.lanes]

    def place_compressed(self, x: Value, is_less: Value, left: Value, right: Value) -> list[Value]:
        f, suffix = self.f, intrinsic_suffix(x.dtype, x.lanes)
        less, others = (
            f.call_pure(f"llvm.x86.avx512.mask.compress.{suffix}", x.dtype, x.lanes, x, x, mask)
            for mask in (is_less, ~is_less)
        )
        count = lane_bits(is_less).bitcast(S64).intrinsic("ctpop")
        right += count - x.lanes
        wanted = Affine.each_lane(x.lanes).value(f, x.dtype) < (x.lanes - count).resize(x.dtype)
        self.row.store(left, [less])
        f.call(f"llvm.masked.store.{suffix}.p0", others, *self.row.moved(right).pointers, wanted)
        return [left + count, right]
