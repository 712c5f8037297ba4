"""An insertion sort that gives up unless the row is nearly in order."""

from __future__ import annotations

from insitu.analysis.sort_keys import Key
from insitu.codegen.function import Function, Values
from insitu.codegen.values import Value
from insitu.cpu.sorting.keys import key_of, precedes
from insitu.cpu.sorting.rows import Row, lane_bits, lowest_bit
from insitu.hlo.shape import S32

FREE_MOVES = 32  # and one more for each element that it has passed


def finish_by_insertion(f: Function, keys: list[Key], length: int, row: Row) -> Value:
    """Whether it sorted the row, which is longer than a vector. Ties keep their order."""
    lanes = f.target.lanes(S32)

    def keys_at(at: Value, lanes: int = 1) -> list[Value]:
        elements = row.load(at, lanes)
        return [key_of(key, elements).spread(lanes) for key in keys]

    def insert(at: Value, moves: Value) -> Values:
        elements, mine = row.load(at), keys_at(at)

        def is_behind(state: Values) -> Value:
            return (state[0] > 0) & precedes(mine, keys_at((state[0] - 1).maximum(0)), False)

        def shift(state: Values) -> Values:
            row.store(state[0], row.load(state[0] - 1))
            return [state[0] - 1]

        (place,) = f.while_loop([at], is_behind, shift)
        row.store(place, elements)
        return [at + 1, moves + (at - place)]

    def step(state: Values) -> Values:
        """Everything before `state[0]` is in order."""
        start, moves = state[0].minimum(length - lanes), state[1]
        falls = precedes(keys_at(start, lanes), keys_at(start - 1, lanes), False)
        ways = [
            lambda: insert(start + lowest_bit(lane_bits(falls)), moves),
            lambda: [start + lanes, moves],
        ]
        return f.switch(falls.any_lane(), ways)

    def goes_on(state: Values) -> Value:
        return (state[0] < length) & (state[1] < state[0] + FREE_MOVES)

    return f.while_loop([f.index(1), f.index(0)], goes_on, step)[0].equals(length)
