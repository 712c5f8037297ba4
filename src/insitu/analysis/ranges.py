"""The least and greatest value that an integer or predicate array can hold."""

from __future__ import annotations

from collections.abc import Callable

from insitu.analysis.loops import bounding_counters, integer_value, state_size, step_of, trip_count
from insitu.hlo import Instruction, Kind, kind_of

Interval = tuple[int, int]
_SCANNED_ELEMENTS = 1 << 16


class Ranges:
    """Learns each instruction's range from its operands', so it must see them in order."""

    def __init__(self) -> None:
        self.known: dict[Instruction, Interval] = {}

    def of(self, inst: Instruction) -> Interval:
        return self.known.get(inst) or inst.shape.dtype.limits

    def learn(self, inst: Instruction) -> Interval | None:
        dtype = inst.shape.dtype
        if not (dtype.is_integer or dtype.kind == "pred") or not inst.shape.size:
            return None
        found = self._derive(inst)
        least, greatest = dtype.limits
        if found is None or not least <= found[0] <= found[1] <= greatest:  # It may wrap around.
            return None
        self.known[inst] = found
        return found

    def _derive(self, inst: Instruction) -> Interval | None:
        if inst.opcode == "constant":
            scanned = inst.shape.size <= _SCANNED_ELEMENTS
            return (int(inst.literal.min()), int(inst.literal.max())) if scanned else None
        if inst.opcode == "iota":
            return 0, inst.shape.dims[inst.attrs["iota_dimension"]] - 1
        if any(o.shape.dtype.kind not in ("signed", "unsigned", "pred") for o in inst.operands):
            return None
        given = [self.of(operand) for operand in inst.operands]
        if wrapped_index(inst) and given[2][0] < 0 <= given[2][1]:
            offset = self.of(inst.operands[1].operands[1])
            return _hull(_add((given[2][0], -1), offset), (0, given[2][1]))
        if kind_of(inst) is Kind.MOVEMENT:
            return _hull(*given)
        if kind_of(inst) is Kind.LOOKUP:
            return given[0]
        if inst.opcode == "compare":
            return _compare(inst.attrs["direction"], *given)
        if inst.opcode.startswith("shift-right"):
            return _shifted_right(inst, *given)
        rule = _RULES.get(inst.opcode)
        return rule(*given) if rule else None

    def in_body(self, loop: Instruction) -> dict[int, Interval]:
        """The ranges of a loop's counters, by their place in the state, while the body runs."""
        found = {}
        for counter in filter(None, bounding_counters(loop)):
            low = self.of(loop.operands[counter.index])[0]
            self.learn(counter.limit)
            found[counter.index] = low, max(low, self.of(counter.limit)[1] - 1)
        if trips := trip_count(loop):
            for index in range(state_size(loop)):
                if (step := step_of(loop, index)) is not None:
                    first = self.of(loop.operands[index])
                    low, high = _hull(first, _add(first, (step * (trips - 1),) * 2))
                    least, greatest = loop.operands[index].shape.dtype.limits
                    if least <= low and high <= greatest:
                        found[index] = low, high
        return found


def wrapped_index(inst: Instruction) -> Instruction | None:
    """The integer i in `select(i < 0, i + n, i)`, which is how JAX counts from the end."""
    if inst.opcode != "select" or not inst.shape.dtype.is_integer:
        return None
    test, moved, index = inst.operands
    if moved.opcode != "add" or moved.operands[0] is not index:
        return None
    return index if is_negative_test(test) and test.operands[0] is index else None


def is_negative_test(inst: Instruction) -> bool:
    if inst.opcode != "compare" or inst.attrs["direction"] != "LT":
        return False
    limit = inst.operands[1]
    return integer_value(limit.operands[0] if limit.opcode == "broadcast" else limit) == 0


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _add(x: Interval, y: Interval) -> Interval:
    return x[0] + y[0], x[1] + y[1]


def _multiply(x: Interval, y: Interval) -> Interval:
    corners = [a * b for a in x for b in y]
    return min(corners), max(corners)


def _compare(direction: str, x: Interval, y: Interval) -> Interval:
    signs = {-1} if x[0] < y[1] else set()
    signs |= {1} if x[1] > y[0] else set()
    signs |= {0} if x[0] <= y[1] and y[0] <= x[1] else set()
    true_at = {"LT": {-1}, "LE": {-1, 0}, "EQ": {0}, "NE": {-1, 1}, "GE": {0, 1}, "GT": {1}}
    return int(signs <= true_at[direction]), int(bool(signs & true_at[direction]))


def _remainder(x: Interval, y: Interval) -> Interval | None:
    return (max(min(x[0], 0), 1 - y[1]), min(max(x[1], 0), y[1] - 1)) if y[0] > 0 else None


def _and(x: Interval, y: Interval) -> Interval | None:
    bounds = [high for low, high in (x, y) if low >= 0]
    return (0, min(bounds)) if bounds else None


def _shifted_right(inst: Instruction, x: Interval, y: Interval) -> Interval | None:
    """Unless it takes a signed number as unsigned, or the reverse, and the top bit may be set."""
    dtype = inst.shape.dtype
    is_natural = inst.opcode.endswith("arithmetic") == (dtype.kind == "signed")
    top_is_clear = x[0] >= 0 and x[1] < 1 << dtype.bits - 1
    is_known = y[0] == y[1] >= 0 and (is_natural or top_is_clear)
    return (x[0] >> y[0], x[1] >> y[0]) if is_known else None


_RULES: dict[str, Callable[..., Interval | None]] = {
    "add": _add,
    "subtract": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "multiply": _multiply,
    "divide": lambda x, y: (x[0] // y[1], x[1] // y[0]) if x[0] >= 0 and y[0] > 0 else None,
    "remainder": _remainder,
    "and": _and,
    "maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "select": lambda _, x, y: _hull(x, y),
    "convert": lambda x: x,
}
