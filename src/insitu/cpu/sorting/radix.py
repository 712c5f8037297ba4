"""A radix sort: a stable pass for each digit, from the least significant.

It passes over the low digits if the others should tell nearly all the elements apart. Insertion
then finishes the row, or shows that they were needed after all.

A row that fits the caches moves to a spare one and back. A longer one is distributed in place:
elements gather in a block for each bucket, full blocks go back over the part of the row that has
been read, and are then put in order. That needs spare memory for about the root of the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from insitu.analysis.sort_keys import Key
from insitu.codegen.elementwise import convert
from insitu.codegen.function import Function, Values
from insitu.codegen.values import Operand, Value, power_below
from insitu.cpu.lanes import lane_sums
from insitu.cpu.sorting.insertion import finish_by_insertion
from insitu.cpu.sorting.keys import key_of, type_of
from insitu.cpu.sorting.rows import Row, in_vectors, on_stack, row_bytes, row_in
from insitu.hlo import DType
from insitu.hlo.shape import F32, PRED, S64, U8, U32

BUCKETS = 256
CHUNK = 128  # elements whose keys are computed together, in vectors
MAX_CLASHES = 0.125  # others that are expected to share an element's leading digits
MIN_BLOCK = 16
MAX_SPARE_ROW_BYTES = 96 * 1024

Step = Callable[[Value, Value, Values], Values]  # takes a place, its key's address, and a state
Walk = Callable[[Values, Step], Values]  # over a row, giving each step a digit for that address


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


def _each_key(f: Function, key: Key, row: Row, length: int, state: Values, step: Step) -> Values:
    """The keys are unsigned, so their bytes are the digits. `step` may write behind its place."""
    dtype = type_of(key)
    held, lanes = on_stack(f, [dtype], CHUNK), f.target.lanes(dtype)
    with f.loop(0, -(-length // CHUNK), state) as chunk:
        first = chunk.index * CHUNK
        start = first.minimum(max(length - CHUNK, 0))  # The last overlaps the one before.

        def hold(at: Value, lanes: int) -> None:
            held.store(
                at, [key_of(key, row.load(start + at, lanes)).spread(lanes) ^ dtype.limits[0]]
            )

        in_vectors(f, min(CHUNK, length), lanes, hold)
        with f.loop(first, (first + CHUNK).minimum(length), chunk.state) as each:
            each.state = list(
                step(each.index, held.moved(each.index - start).pointers[0], each.state)
            )
        chunk.state = each.state
    return chunk.state


def _digit(address: Value, number: Operand) -> Value:
    return address.f.load(address.offset(number), U8).resize(S64)


def _increment(table: Row, at: Value) -> Value:
    (before,) = table.load(at)
    table.store(at, [before + 1])
    return before.resize(S64)


def radix_sort(
    f: Function, keys: list[Key], length: int, given: Row, result: Row, spare: Value
) -> None:
    def attempt(state: Values) -> Values:
        _sort_by_digits(f, keys, length, result, spare, may_skip=state[0])
        return [f.constant(PRED, False)]

    result.copy(given, f.index(length))
    f.while_loop(
        [f.constant(PRED, True)], lambda _: ~finish_by_insertion(f, keys, length, result), attempt
    )


def _sort_by_digits(
    f: Function, keys: list[Key], length: int, row: Row, spare: Value, may_skip: Value
) -> None:
    total = sum(type_of(key).bytes for key in keys)
    counts, block = _count(f, keys, length, row, total), _block_length(row.dtypes, length)
    skipped = may_skip.select(_needless_digits(f, counts, length, total), 0)

    def run_pass(key: Key, digit: Value, counts: Row, state: Values) -> Values:
        source, target = row.at(state[: len(state) // 2]), row.at(state[len(state) // 2 :])

        def each_element(state: Values, step: Step) -> Values:
            return _each_key(
                f, key, source, length, state, lambda at, p, s: step(at, _digit(p, digit), s)
            )

        if block:
            _distribute_in_place(f, each_element, counts, length, source, block, spare)
            return state
        _distribute(f, each_element, counts, source, target)
        return [*target.pointers, *source.pointers]

    state, before = [*row.pointers, *row_in(spare, row.dtypes, length).pointers], 0
    for key in keys[::-1]:
        with f.loop(0, type_of(key).bytes, state) as digit:
            mine = counts.moved((digit.index + before) * BUCKETS)
            first = key_of(key, row.at(digit.state[: len(row.pointers)]).load(0))
            first = (first ^ first.dtype.limits[0]) >> digit.index.resize(first.dtype) * 8
            all_agree = mine.load(first.resize(S64) & BUCKETS - 1)[0].equals(length)
            run, skip = partial(run_pass, key, digit.index, mine, digit.state), digit.state.copy
            digit.state = f.switch(all_agree | (digit.index + before < skipped), [skip, run])
        state, before = digit.state, before + type_of(key).bytes
    ended = row.at(state[: len(row.pointers)])
    f.when(ended.pointers[0].differs(row.pointers[0]), lambda: row.copy(ended, f.index(length)))


def _count(f: Function, keys: list[Key], length: int, row: Row, digits: int) -> Row:
    """How many elements have each value of each digit, from the least significant."""
    counts = on_stack(f, [U32 if length < 2**32 else S64], digits * BUCKETS)
    zero, lanes = f.constant(counts.dtypes[0], 0), f.target.lanes(counts.dtypes[0])
    in_vectors(f, digits * BUCKETS, lanes, lambda at, n: counts.store(at, [zero.spread(n)]))

    def count(tables: Row, size: int, _: Value, address: Value, state: Values) -> Values:
        for n, digit in enumerate([_digit(address, n) for n in range(size)]):
            _increment(tables.moved(n * BUCKETS), digit)
        return state

    tables = counts
    for key in keys[::-1]:
        _each_key(f, key, row, length, [], partial(count, tables, type_of(key).bytes))
        tables = tables.moved(type_of(key).bytes * BUCKETS)
    return counts


def _needless_digits(f: Function, counts: Row, length: int, digits: int) -> Value:
    """A guess, which takes the digits to be independent."""
    lanes = f.target.lanes(F32)
    with f.loop(0, digits, [f.constant(F32, length), f.index(0)]) as digit:
        clashes, needless = digit.state
        table = counts.moved((digits - 1 - digit.index) * BUCKETS)
        with f.loop(0, BUCKETS // lanes, [f.constant(F32, 0).spread(lanes)]) as each:
            share = convert(table.load(each.index * lanes, lanes)[0], F32) * (1 / length)
            each.state = [each.state[0] + share * share]
        agreeing = lane_sums(each.state)
        digit.state = [clashes * agreeing, needless + (clashes <= MAX_CLASHES).resize(S64)]
    return digit.state[1]


def _distribute(f: Function, each_element: Walk, counts: Row, source: Row, target: Row) -> None:
    with f.loop(0, BUCKETS, [f.constant(counts.dtypes[0], 0)]) as each:
        (count,) = counts.load(each.index)
        counts.store(each.index, each.state)
        each.state = [each.state[0] + count]

    def move(at: Value, bucket: Value, state: Values) -> Values:
        target.store(_increment(counts, bucket), source.load(at))
        return state

    each_element([], move)


def _distribute_in_place(
    f: Function, each_element: Walk, counts: Row, length: int, row: Row, block: int, spare: Value
) -> None:
    waiting = row_in(spare, row.dtypes, BUCKETS * block)
    seen, upcoming = on_stack(f, [U32], BUCKETS), on_stack(f, [U32], BUCKETS)
    places = Row([spare.offset(row_bytes(row.dtypes, BUCKETS * block))], [U32])
    with f.loop(0, BUCKETS, [f.constant(U32, 0)]) as each:
        seen.store(each.index, [f.constant(U32, 0)])
        upcoming.store(each.index, each.state)
        each.state = [each.state[0] + (counts.load(each.index)[0] / block).resize(U32)]

    def gather(place: Value, number: Value, state: Values) -> Values:
        elements, (written,) = row.load(place), state
        at = _increment(seen, number) & block - 1
        waiting.store(number * block + at, elements)

        def flush() -> Values:
            target, source = row.moved(written * block), waiting.moved(number * block)
            in_vectors(f, block, MIN_BLOCK, lambda at, n: target.store(at, source.load(at, n)))
            places.store(written, [_increment(upcoming, number).resize(U32)])
            return [written + 1]

        return f.switch(at.equals(block - 1), [flush, lambda: [written]], rare=True)

    (blocks,) = each_element([f.index(0)], gather)
    _permute_blocks(f, row, block, places, blocks)
    with f.loop(0, BUCKETS, [f.index(length), blocks * block]) as each:  # from the last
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
