"""A loop that takes the active members of a batch a few at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from insitu.hlo import Builder, Instruction
from insitu.hlo.builder import Values, build
from insitu.hlo.shape import S32, array_shape, other_axes
from insitu.passes.active.narrowing import Axis

MIN_MEMBERS, MAX_CHUNK = 16, 8


def chunk_size(members: int) -> int:
    return min(members // MAX_CHUNK, MAX_CHUNK)


def _count(b: Builder, mask: Instruction) -> Instruction:
    return b.reduce("add", b.convert(mask, S32), [0], 0)


def exceeds(b: Builder, mask: Instruction, limit: int) -> Instruction:
    """Whether more members than that are active."""
    return b.compare("GT", _count(b, mask), b.index(limit))


def in_chunks(
    b: Builder,
    mask: Instruction,
    arrays: Values,
    axes: Sequence[Axis],
    changed: int,
    update: Callable[[Builder, Values], Values],
) -> list[Instruction]:
    """`update` takes a chunk of every array, and gives it anew for the first `changed` of them.

    The last chunk is filled up with other members, which may be there twice.
    """
    size = chunk_size(mask.shape.size)

    def step(b: Builder, values: Values) -> Values:
        at, *arrays, places, _ = values
        chosen = b.dynamic_slice(places, [at], [size])
        parts = update(b, [_take(b, x, n, chosen) for x, n in zip(arrays, axes, strict=True)])
        given = zip(arrays, axes, parts, strict=False)
        return [b.op("add", at, b.index(size)), *(_put(b, x, n, chosen, y) for x, n, y in given)]

    state = [b.index(0), *arrays[:changed]]
    invariants = [*arrays[changed:], *_listed(b, mask, size)]
    return b.loop(state, invariants, lambda b, xs: b.compare("LT", xs[0], xs[-1]), step)[1:]


def _listed(b: Builder, mask: Instruction, spare: int) -> Values:
    """The numbers of the active members, and how many they are."""

    def step(b: Builder, values: Values) -> Values:
        at, places, count, mask, _ = values
        places = b.with_slice(places, b.reshape(at, [1]), count)
        return [
            b.op("add", at, b.index(1)),
            places,
            b.op("add", count, b.convert(b.row(mask, at), S32)),
        ]

    state = [b.index(0), b.full(array_shape(S32, (mask.shape.size + spare,)), 0), b.index(0)]
    given = [mask, _count(b, mask)]
    return b.loop(state, given, lambda b, xs: b.compare("LT", xs[2], xs[-1]), step)[1:]


def _take(b: Builder, x: Instruction, axis: Axis, chosen: Instruction) -> Instruction:
    if axis is None:
        return x
    return b.op(
        "gather",
        x,
        chosen,
        offset_dims=other_axes(x.shape.rank, [axis]),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=1,
        slice_sizes=x.shape.resized(axis, 1).dims,
    )


def _put(
    b: Builder, x: Instruction, axis: Axis, chosen: Instruction, part: Instruction
) -> Instruction:
    assert axis is not None
    return b.op(
        "scatter",
        x,
        chosen,
        part,
        update_window_dims=other_axes(x.shape.rank, [axis]),
        inserted_window_dims=(axis,),
        scatter_dims_to_operand_dims=(axis,),
        index_vector_dim=1,
        to_apply=build([x.shape.with_dims(())] * 2, lambda _, xs: xs[1], "replace", b.origin),
    )
