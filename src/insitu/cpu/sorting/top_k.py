"""The k greatest elements of each row, with ties going to the earlier one.

A sorted list holds the best so far, and whole vectors are passed over if nothing in them could
enter it. A first scan of a long row finds a bar that little more than k elements reach.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from insitu.codegen.function import Function, Values
from insitu.codegen.values import Value, intrinsic_suffix
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.cpu.sorting.keys import integer_key, key_type, ranks_of
from insitu.cpu.sorting.rows import Row, in_vectors, lane_bits, lowest_bit, on_stack
from insitu.hlo import DType
from insitu.hlo.shape import S32, S64

MAX_COUNTED = 64
VECTORS_PER_TEST = 4
MIN_GROUP = 4  # elements, below which the first scan does not pay
INSERTION_CYCLES = 60

Keys = Callable[[Value, int], Value]  # of the elements from a place on, in so many lanes


def _emit(site: Site) -> None:
    inst = site.instruction
    shape, k = inst.operands[0].shape, inst.attrs["k"]
    length, dtype = shape.dims[-1], key_type(shape.dtype)

    def kernel(share: Share) -> None:
        f = share.f
        with f.loop(share.begin, share.end) as row:
            given = Row(share.arguments[:1], [shape.dtype]).moved(row.index * length)
            result = Row(share.arguments[1:], [shape.dtype, S32]).moved(row.index * k)

            def keys(at: Value, lanes: int) -> Value:
                return integer_key(given.load(at, lanes)[0], not inst.attrs["largest"])

            find = _by_counting if length <= MAX_COUNTED else _by_filtering
            places = find(f, keys, dtype, length, k)
            with f.loop(0, k) as each:
                (place,) = places.load(each.index)
                result.store(each.index, [*given.load(place.resize(S64)), place])
        f.cycles = shape.size + share.units * k * INSERTION_CYCLES

    launch(site.f, [*site.operands, *site.results], shape.size // length, kernel)


def _by_counting(f: Function, keys: Keys, dtype: DType, length: int, _: int) -> Row:
    places = on_stack(f, [S32], length)
    ranks = ranks_of(f, [dtype], length, lambda at, lanes: [~keys(at, lanes)])
    with f.loop(0, length) as each:
        places.store(ranks.load(each.index)[0].resize(S64), [each.index.resize(S32)])
    return places


def _by_filtering(f: Function, keys: Keys, dtype: DType, length: int, k: int) -> Row:
    best = _Best(f, dtype, k, _first_bar(f, keys, dtype, length, k))
    in_vectors(
        f, length, VECTORS_PER_TEST * f.target.lanes(dtype), partial(best.offer_vector, keys)
    )
    return Row(best.entries.pointers[1:], [S32]).moved(1)


def _first_bar(f: Function, keys: Keys, dtype: DType, length: int, k: int) -> Value:
    """A key that at least k elements reach: the k-th greatest of the maxima of some groups."""
    lanes, least = VECTORS_PER_TEST * f.target.lanes(dtype), f.constant(dtype, dtype.limits[0])
    vectors = -(-2 * k // lanes)
    groups = vectors * lanes
    if length < MIN_GROUP * groups:
        return least
    maxima = on_stack(f, [dtype], groups)
    with f.loop(0, vectors) as vector:
        with f.loop(0, length // groups, [least.spread(lanes)]) as each:
            found = keys(each.index * groups + vector.index * lanes, lanes)
            each.state = [each.state[0].maximum(found)]
        maxima.store(vector.index * lanes, each.state)
    with f.loop(0, vectors, [least.spread(lanes)]) as vector:
        (mine,) = maxima.load(vector.index * lanes, lanes)
        with f.loop(0, groups, [f.constant(dtype, groups).spread(lanes)]) as each:
            each.state = [each.state[0] + (maxima.load(each.index)[0] < mine).cast("sext", dtype)]
        vector.state = [vector.state[0].maximum((each.state[0] >= k).select(mine, least))]
    name = f"llvm.vector.reduce.smax.{intrinsic_suffix(dtype, lanes)}"
    return f.call_pure(name, dtype, 1, vector.state[0])


class _Best:
    """Keys and places, best first, after one entry that nothing beats."""

    def __init__(self, f: Function, dtype: DType, k: int, bar: Value) -> None:
        self.f, self.k = f, k
        self.entries = on_stack(f, [dtype, S32], k + 2)
        self.entries.store(0, [f.constant(dtype, dtype.limits[1]), f.constant(S32, 0)])
        self.state = on_stack(f, [S64, dtype], 1)  # how many it holds, and the least key to try
        self.state.store(0, [f.index(0), bar])

    def offer_vector(self, keys: Keys, start: Value, lanes: int) -> None:
        f = self.f
        passes = keys(start, lanes) >= self.state.load(0)[1]

        def offer_lowest(state: Values) -> Values:
            place = start + lowest_bit(state[0])
            self.offer(keys(place, 1), place.resize(S32))
            return [state[0] & state[0] - 1]

        def offer_each() -> None:
            f.while_loop([lane_bits(passes)], lambda state: state[0].differs(0), offer_lowest)

        f.when(passes.any_lane(), offer_each, rare=True)

    def offer(self, key: Value, place: Value) -> None:
        """A full list pushes its worst entry, which may be this one, into a spare slot."""
        count, bar = self.state.load(0)

        def shift(state: Values) -> Values:
            self.entries.store(state[0] + 1, self.entries.load(state[0]))
            return [state[0] - 1]

        (after,) = self.f.while_loop([count], lambda s: self.entries.load(s[0])[0] < key, shift)
        self.entries.store(after + 1, [key, place])
        count = (count + 1).minimum(self.k)
        to_beat = self.entries.load(count)[0].intrinsic("sadd.sat", 1)
        self.state.store(0, [count, count.equals(self.k).select(to_beat, bar)])


TOP_K = Routine(_emit)
