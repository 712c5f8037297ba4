"""Sort keys as integers, and the ranks of a few of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from insitu.analysis.sort_keys import Key
from insitu.codegen.elementwise import apply_scalar_code, total_order_key
from insitu.codegen.formats import widen
from insitu.codegen.function import Function, Values
from insitu.codegen.index import Affine
from insitu.codegen.values import Value, integer_like, power_above
from insitu.cpu.sorting.rows import Row, fold_range, in_vectors, on_stack
from insitu.hlo import DType
from insitu.hlo.shape import S32, S64


def key_type(dtype: DType) -> DType:
    return S64 if dtype.bytes > 4 else S32


def integer_key(x: Value, descending: bool) -> Value:
    """A signed integer with the same order, which for floats is the total one."""
    if x.dtype.is_float:
        x = total_order_key(x)
    elif x.dtype.kind == "unsigned":
        x = x.bitcast(integer_like(x.dtype)) ^ integer_like(x.dtype).limits[0]
    x = widen(x).resize(key_type(x.dtype))
    return ~x if descending else x


def type_of(key: Key) -> DType:
    return key_type(key.code.root.shape.dtype)


def key_of(key: Key, elements: Values) -> Value:
    (x,) = apply_scalar_code(key.code, elements)
    if x.dtype.is_float and not key.is_total:
        bits = x.bitcast(integer_like(x.dtype))
        x = bits.equals(bits.dtype.limits[0]).select(0, bits).bitcast(x.dtype)
    return integer_key(x, key.descending)


def ranks_of(
    f: Function, dtypes: Sequence[DType], length: int, keys: Callable[[Value, int], Values]
) -> Row:
    """For each element of a short row, how many precede it. `keys` gives them a vector at a time.

    Counting is quadratic, but it has no branches that depend on the data, and no set-up.
    """
    lanes = min(2 * f.target.lanes(dtypes[0]), power_above(length))
    blocks, counter = -(-length // lanes), dtypes[0]
    held, ranks = on_stack(f, dtypes, blocks * lanes), on_stack(f, [counter], blocks * lanes)

    def hold(start: Value, count: int) -> None:
        held.store(
            start, [x.shuffle([n % count for n in range(lanes)]) for x in keys(start, count)]
        )

    in_vectors(f, length, lanes, hold)
    with f.loop(0, blocks) as block:
        first = block.index * lanes
        stop, mine = (first + lanes).minimum(length), held.load(first, lanes)
        places = Affine.each_lane(lanes).value(f, counter) + first.resize(counter)

        def count(is_earlier: bool | None, other: Value, state: Values) -> Values:
            tie = other.resize(counter) < places if is_earlier is None else is_earlier
            return [state[0] - precedes(held.load(other), mine, tie).cast("sext", counter)]

        rank = [f.constant(counter, 0).spread(lanes)]
        if blocks > 1:
            rank = fold_range(f, 0, first, rank, partial(count, True))
            rank = fold_range(f, stop, length, rank, partial(count, False))
        ranks.store(first, fold_range(f, first, stop, rank, partial(count, None)))
    return ranks


def precedes(xs: Values, ys: Values, if_equal: Value | bool) -> Value:
    result = if_equal
    for x, y in zip(xs[::-1], ys[::-1], strict=True):
        if isinstance(result, bool):
            result = x <= y if result else x < y
        else:
            result = (x < y) | (x.equals(y) & result)
    assert isinstance(result, Value)
    return result
