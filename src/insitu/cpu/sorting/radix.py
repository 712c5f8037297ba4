"""A radix sort: a stable pass for each digit, from the least significant.

A row that fits the caches moves to a spare one and back. A longer one is distributed in place:
elements gather in a block for each bucket, full blocks go back over the part of the row that has
been read, and are then put in order. That needs spare memory for about the root of the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from insitu.analysis.sort_keys import Key
from insitu.codegen.function import Function, Values
from insitu.codegen.values import Value, integer_like, power_below
from insitu.cpu.sorting.keys import key_of, type_of
from insitu.cpu.sorting.rows import Row, in_vectors, on_stack, row_bytes, row_in
from insitu.hlo import DType
from insitu.hlo.shape import S64, U32

DIGIT_BITS = 8
BUCKETS = 1 << DIGIT_BITS
MIN_BLOCK = 16
MAX_SPARE_ROW_BYTES = 96 * 1024

Bucket = Callable[[Values], Value]  # of an element


def _block_length(dtypes: Sequence[DType], length: int) -> int | None:
    """None if the row has a spare one. Blocks and the table of their places take equal room."""
    if row_bytes(dtypes, length) <= MAX_SPARE_ROW_BYTES or length <= 2 * BUCKETS * MIN_BLOCK:
        return None
    best = math.isqrt(length * U32.bytes // (BUCKETS * sum(dtype.bytes for dtype in dtypes)))
    return power_below(max(best, MIN_BLOCK))


def spare_bytes(dtypes: Sequence[DType], length: int) -> int:
    if block := _block_length(dtypes, length):
        return row_bytes(dtypes, BUCKETS * block) + row_bytes([U32], length // block)
    return row_bytes(dtypes, length)


def _bucket(key: Key, shift: Value, elements: Values) -> Value:
    dtype = type_of(key)
    bits = (key_of(key, elements) ^ dtype.limits[0]).bitcast(integer_like(dtype, signed=False))
    return (bits >> shift.resize(bits.dtype) & BUCKETS - 1).resize(S64)


def _increment(table: Row, at: Value) -> Value:
    (before,) = table.load(at)
    table.store(at, [before + 1])
    return before.resize(S64)


def radix_sort(
    f: Function, keys: list[Key], length: int, given: Row, result: Row, spare: Value
) -> None:
    counts = _copy_and_count(f, keys, length, given, result)
    block = _block_length(given.dtypes, length)

    def run_pass(bucket: Bucket, counts: Row, state: Values) -> Values:
        source, target = given.at(state[: len(state) // 2]), given.at(state[len(state) // 2 :])
        if block:
            _distribute_in_place(f, bucket, counts, length, source, block, spare)
            return state
        _distribute(f, bucket, counts, length, source, target)
        return [*target.pointers, *source.pointers]

    state = [*result.pointers, *row_in(spare, given.dtypes, length).pointers]
    for key in keys[::-1]:
        digits = type_of(key).bits // DIGIT_BITS
        with f.loop(0, digits, state) as digit:
            bucket = partial(_bucket, key, digit.index * DIGIT_BITS)
            mine = counts.moved(digit.index * BUCKETS)
            first = given.at(digit.state[: len(given.pointers)]).load(0)
            all_agree = mine.load(bucket(first))[0].equals(length)
            run, skip = partial(run_pass, bucket, mine, digit.state), digit.state.copy
            digit.state = f.switch(all_agree, [skip, run])
        state, counts = digit.state, counts.moved(digits * BUCKETS)
    ended = given.at(state[: len(given.pointers)])
    f.when(
        ended.pointers[0].differs(result.pointers[0]), lambda: result.copy(ended, f.index(length))
    )


def _copy_and_count(f: Function, keys: list[Key], length: int, given: Row, result: Row) -> Row:
    """How many elements have each value of each digit."""
    digits = [(key, at) for key in keys[::-1] for at in range(0, type_of(key).bits, DIGIT_BITS)]
    counts = on_stack(f, [U32 if length < 2**32 else S64], len(digits) * BUCKETS)
    zero, lanes = f.constant(counts.dtypes[0], 0), f.target.lanes(counts.dtypes[0])
    in_vectors(f, len(digits) * BUCKETS, lanes, lambda at, n: counts.store(at, [zero.spread(n)]))
    with f.loop(0, length) as each:
        elements = given.load(each.index)
        result.store(each.index, elements)
        for n, (key, shift) in enumerate(digits):
            _increment(counts, _bucket(key, f.index(shift), elements) + n * BUCKETS)
    return counts


def _distribute(
    f: Function, bucket: Bucket, counts: Row, length: int, source: Row, target: Row
) -> None:
    with f.loop(0, BUCKETS, [f.constant(counts.dtypes[0], 0)]) as each:
        (count,) = counts.load(each.index)
        counts.store(each.index, each.state)
        each.state = [each.state[0] + count]
    with f.loop(0, length) as each:
        elements = source.load(each.index)
        target.store(_increment(counts, bucket(elements)), elements)


def _distribute_in_place(
    f: Function, bucket: Bucket, counts: Row, length: int, row: Row, block: int, spare: Value
) -> None:
    waiting = row_in(spare, row.dtypes, BUCKETS * block)
    seen, upcoming = on_stack(f, [U32], BUCKETS), on_stack(f, [U32], BUCKETS)
    places = Row([spare.offset(row_bytes(row.dtypes, BUCKETS * block))], [U32])
    with f.loop(0, BUCKETS, [f.constant(U32, 0)]) as each:
        seen.store(each.index, [f.constant(U32, 0)])
        upcoming.store(each.index, each.state)
        each.state = [each.state[0] + (counts.load(each.index)[0] / block).resize(U32)]
    with f.loop(0, length, [f.index(0)]) as each:
        elements, (written,) = row.load(each.index), each.state
        number = bucket(elements)
        at = _increment(seen, number) & block - 1
        waiting.store(number * block + at, elements)

        def flush() -> Values:
            target, source = row.moved(written * block), waiting.moved(number * block)
            in_vectors(f, block, MIN_BLOCK, lambda at, n: target.store(at, source.load(at, n)))
            places.store(written, [_increment(upcoming, number).resize(U32)])
            return [written + 1]

        each.state = f.switch(at.equals(block - 1), [flush, lambda: [written]], rare=True)
    _permute_blocks(f, row, block, places, each.state[0])
    with f.loop(0, BUCKETS, [f.index(length), each.state[0] * block]) as each:  # from the last
        number, (end, blocks_end) = BUCKETS - 1 - each.index, each.state
        count = counts.load(number)[0].resize(S64)
        rest = count & block - 1
        each.state = [end - count, blocks_end - count + rest]
        row.moved(each.state[0]).copy(row.moved(each.state[1]), count - rest)
        row.moved(end - rest).copy(waiting.moved(number * block), rest)


def _permute_blocks(f: Function, row: Row, block: int, places: Row, count: Value) -> None:
    """Each exchange puts one block in its place for good."""
    with f.loop(0, count) as each:

        def exchange(state: Values) -> Values:
            there = state[0].resize(S64)
            x, y = row.moved(each.index * block), row.moved(there * block)

            def swap(at: Value, lanes: int) -> None:
                xs, ys = x.load(at, lanes), y.load(at, lanes)
                x.store(at, ys)
                y.store(at, xs)

            in_vectors(f, block, MIN_BLOCK, swap)
            following = places.load(there)
            places.store(there, state)
            return following

        f.while_loop(
            places.load(each.index), lambda s: s[0].resize(S64).differs(each.index), exchange
        )
