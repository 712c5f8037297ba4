"""A bitonic network over whole vectors of signed integers.

Every exchange puts the lesser value first, so those with a partner beyond the end are left out.
"""

from __future__ import annotations

from collections.abc import Callable

from insitu.codegen.function import Values
from insitu.codegen.values import Value, join_lanes
from insitu.cpu.sorting.rows import Row
from insitu.hlo.shape import PRED


def sort_vectors(row: Row, count: Value, lanes: int) -> None:
    """Sorts `count` vectors, of which there is at least one."""
    f, levels = count.f, lanes.bit_length() - 1

    def each_vector(change: Callable[[Value], Value]) -> None:
        with f.loop(0, count) as each:
            row.store(each.index * lanes, [change(row.load(each.index * lanes, lanes)[0])])

    def exchange(gap: Value, is_mirrored: bool) -> None:
        pairs = (count & -(gap * 2)) / 2 + ((count & gap * 2 - 1) - gap).maximum(0)
        order = range(lanes)[:: -1 if is_mirrored else 1]
        with f.loop(0, pairs) as each:
            upper = each.index + (each.index & -gap) + gap
            lower = upper ^ (gap * 2 - 1 if is_mirrored else gap)
            (x,), (y,) = (row.load(at * lanes, lanes) for at in (lower, upper))
            y = y.shuffle(order)
            least = x.minimum(y)
            row.store(lower * lanes, [least])
            row.store(upper * lanes, [(x ^ y ^ least).shuffle(order)])

    def halve(state: Values) -> Values:
        exchange(state[0], is_mirrored=False)
        return [state[0] >> 1]

    def merge_runs(state: Values) -> Values:
        exchange(state[0], is_mirrored=True)
        f.while_loop([state[0] >> 1], lambda gap: gap[0] > 0, halve)
        each_vector(lambda x: _halved(x, levels))
        return [state[0] * 2]

    each_vector(_sorted)
    f.while_loop([f.index(1)], lambda run: run[0] < count, merge_runs)


def _exchanged(x: Value, partner: int) -> Value:
    """Each lane meets the one whose number differs from its own in these bits."""
    y, lanes = x.shuffle([n ^ partner for n in range(x.lanes)]), x.lanes
    is_upper = [n > n ^ partner for n in range(lanes)]
    if x.dtype.bytes > 4:  # Few processors have a minimum this wide.
        return ((x > y) ^ join_lanes([x.f.constant(PRED, n) for n in is_upper])).select(y, x)
    return x.minimum(y).shuffle([n + lanes * is_upper[n] for n in range(lanes)], x.maximum(y))


def _halved(x: Value, levels: int) -> Value:
    for level in reversed(range(levels)):
        x = _exchanged(x, 1 << level)
    return x


def _sorted(x: Value) -> Value:
    for level in range(x.lanes.bit_length() - 1):
        x = _halved(_exchanged(x, (2 << level) - 1), level)
    return x
