"""Loads and moves between lanes, in the steps that processors have single instructions for."""

from __future__ import annotations

from collections.abc import Sequence

from insitu.codegen.index import Affine
from insitu.codegen.values import Value, intrinsic_suffix
from insitu.hlo import DType
from insitu.hlo.shape import S32

GROUP_BYTES = 16  # Shuffles are cheapest within groups of this size.


def group_lanes(dtype: DType) -> int:
    return GROUP_BYTES // max(dtype.bytes, 4)


def resized(x: Value, lanes: int) -> Value:
    """The first lanes of a value. Any that it lacks are arbitrary."""
    return x.shuffle([n % x.lanes for n in range(lanes)])


def with_zeros(x: Value, lanes: int) -> Value:
    picks = [n + lanes * (n >= x.lanes) for n in range(lanes)]
    return resized(x, lanes).shuffle(picks, x.like(0).spread(lanes))


def load_first(pointer: Value, dtype: DType, count: int, lanes: int) -> Value:
    """A vector of `count` elements and then zeros, which reads nothing beyond them."""
    f = pointer.f
    if count == lanes:
        return f.load(pointer, dtype, lanes)
    if f.target.is_x86 and f.target.vector_bytes > GROUP_BYTES and dtype.bytes >= 4 and count > 2:
        mask = Affine.each_lane(lanes).value(f, S32) < count
        name = f"llvm.masked.load.{intrinsic_suffix(dtype, lanes)}.p0"
        zeros = f.constant(dtype, 0).spread(lanes)
        return f.call_for(dtype, name, pointer, mask, zeros, lanes=lanes)
    return with_zeros(f.load(pointer, dtype, count), lanes)


def concatenated(parts: Sequence[Value]) -> Value:
    """Of a power of two of equal vectors."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [x.shuffle(range(2 * x.lanes), y) for x, y in pairs]
    return parts[0]


def interleave(columns: Sequence[Value]) -> list[Value]:
    """As many vectors again, which hold every column's first lane, then its second, and so on."""
    count, lanes = len(columns), columns[0].lanes
    rows = []
    for start in range(0, count * lanes, lanes):
        row = columns[0].shuffle([n // count for n in range(start, start + lanes)])
        for c, column in enumerate(columns[1:], 1):
            places = enumerate(range(start, start + lanes))
            row = row.shuffle(
                [lanes + n // count if n % count == c else i for i, n in places], column
            )
        rows.append(row)
    return rows


def transposed(rows: Sequence[Value], lane: int) -> Value:
    """One lane of each row of a square whose side is a power of two.

    All its lanes together share one network of shuffles.
    """
    side, bit = len(rows), 1
    while len(rows) > 1 and side * rows[0].dtype.bytes <= GROUP_BYTES:  # by interleaving halves
        half = len(rows) // 2
        picks = [n // 2 + n % 2 * side + (side // 2 if lane & half else 0) for n in range(side)]
        rows = [x.shuffle(picks, y) for x, y in zip(rows[:half], rows[half:], strict=True)]
    while len(rows) > 1:
        picks = [n & ~bit | lane & bit | (side if n & bit else 0) for n in range(side)]
        rows = [x.shuffle(picks, y) for x, y in zip(rows[::2], rows[1::2], strict=True)]
        bit *= 2
    return rows[0]


def _zipped(x: Value, y: Value) -> tuple[Value, Value]:
    """The first halves of each group interleaved, and the second halves."""
    group = group_lanes(x.dtype)
    picks = [n - n % group + n % group // 2 + n % 2 * x.lanes for n in range(x.lanes)]
    return x.shuffle(picks, y), x.shuffle([n + group // 2 for n in picks], y)


def transposed_groups(vectors: Sequence[Value]) -> Sequence[Value]:
    """As many vectors as a group has lanes make a square in each group. Transposes each square."""
    half = len(vectors) // 2
    for _ in range(half.bit_length()):
        vectors = [z for n in range(half) for z in _zipped(vectors[n], vectors[n + half])]
    return vectors


def lane_sums(vectors: Sequence[Value]) -> Value:
    """A lane with the sum of each vector, for at most as many as a group has lanes."""
    count, group = len(vectors), group_lanes(vectors[0].dtype)
    vectors = [vectors[n % count] for n in range(group)]
    while half := len(vectors) // 2:
        vectors = [Value.__add__(*_zipped(vectors[n], vectors[n + half])) for n in range(half)]
    (total,) = vectors
    while (half := total.lanes // 2) >= group:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return resized(total, count)
