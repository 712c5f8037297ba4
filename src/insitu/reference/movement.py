"""Operations that rearrange elements. They work on arrays of any type."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from insitu.hlo import Instruction
from insitu.hlo.attributes import Padding
from insitu.hlo.indexing import Windows, windows_of
from insitu.hlo.shape import Array, Dims

Box = tuple[slice, ...]


def spread(x: Array, axes: Dims, dims: Dims) -> Array:
    ordered = x.transpose(np.argsort(axes))
    return np.broadcast_to(
        ordered.reshape([n if a in axes else 1 for a, n in enumerate(dims)]), dims
    )


def _iota(inst: Instruction) -> Array:
    axis, shape = inst.attrs["iota_dimension"], inst.shape
    return spread(np.arange(shape.dims[axis]).astype(shape.dtype.numpy), (axis,), shape.dims)


def pad(x: Array, filler: Array, padding: Sequence[Padding]) -> Array:
    for axis, (low, high, interior) in enumerate(padding):
        size = x.shape[axis]
        length = low + high + size + max(size - 1, 0) * interior
        places = low + np.arange(size) * (interior + 1)
        kept = (places >= 0) & (places < length)
        rows = np.moveaxis(x, axis, 0)
        padded = np.full((length, *rows.shape[1:]), filler, x.dtype)
        padded[places[kept]] = rows[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def clamped_box(dims: Dims, starts: Sequence[Any], sizes: Dims) -> Box:
    lows = (max(0, min(int(s), n - size)) for s, n, size in zip(starts, dims, sizes, strict=True))
    return tuple(slice(low, low + size) for low, size in zip(lows, sizes, strict=True))


def _dynamic_update_slice(_: Instruction, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[clamped_box(x.shape, starts, update.shape)] = update
    return result


def window_starts(w: Windows, indices: Array) -> Iterator[tuple[tuple[Any, ...], list[int]]]:
    """For each window: its subscript in the windowed array, and its start in the operand."""
    vectors = indices[..., None] if w.vector_axis == indices.ndim else indices
    vectors = np.moveaxis(vectors, w.vector_axis, -1)
    for batch in np.ndindex(vectors.shape[:-1]):
        start = dict(zip(w.start_axes, vectors[batch].tolist(), strict=True))
        for axis, follows in zip(w.operand_batching, w.indices_batching, strict=True):
            start[axis] = batch[w.indices_axes.index(follows)]
        chosen = dict(zip(w.batch_axes, batch, strict=True))
        subscript = [chosen.get(a, slice(None)) for a in range(len(batch) + len(w.window_axes))]
        yield (*subscript, ...), [start.get(axis, 0) for axis in range(w.operand_rank)]


def _gather(inst: Instruction, x: Array, indices: Array) -> Array:
    result = np.empty(inst.shape.dims, x.dtype)
    for subscript, start in window_starts(windows_of(inst), indices) if result.size else ():
        window = x[clamped_box(x.shape, start, inst.attrs["slice_sizes"])]
        result[subscript] = window.reshape(result[subscript].shape)
    return result


def _bitcast(inst: Instruction, x: Array) -> Array:
    order = inst.shape.memory_order
    flat = x.transpose(inst.operands[0].shape.memory_order).ravel().view(inst.shape.dtype.numpy)
    return flat.reshape([inst.shape.dims[axis] for axis in order]).transpose(np.argsort(order))


MOVEMENT: dict[str, Callable[..., Any]] = {
    "iota": _iota,
    "bitcast": _bitcast,
    "broadcast": lambda inst, x: spread(x, inst.attrs["dimensions"], inst.shape.dims),
    "reshape": lambda inst, x: x.reshape(inst.shape.dims),
    "transpose": lambda inst, x: x.transpose(inst.attrs["dimensions"]),
    "reverse": lambda inst, x: np.flip(x, inst.attrs["dimensions"]),
    "slice": lambda inst, x: x[tuple(slice(*r) for r in inst.attrs["slice"])],
    "concatenate": lambda inst, *xs: np.concatenate(xs, inst.attrs["dimensions"][0]),
    "pad": lambda inst, x, filler: pad(x, filler, inst.attrs["padding"]),
    "dynamic-slice": lambda inst, x, *starts: x[clamped_box(x.shape, starts, inst.shape.dims)],
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
}
