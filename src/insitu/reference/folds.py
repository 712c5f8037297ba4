"""Operations that combine many elements. Each gives the list of its results.

A rule takes the instruction, a function for each computation that it calls, then the operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from insitu.hlo import DType, Instruction
from insitu.hlo.indexing import dot_sides, windows_of
from insitu.hlo.shape import Array, other_axes
from insitu.reference.movement import clamped_box, window_starts

Combine = Callable[..., list[Array]]


def _reduce(inst: Instruction, combine: Combine, *operands: Array) -> list[Array]:
    inputs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    axes, dims = inst.attrs["dimensions"], inputs[0].shape
    kept = other_axes(len(dims), axes)
    shape = (math.prod(dims[axis] for axis in axes), *(dims[axis] for axis in kept))
    rows = [
        np.concatenate(
            [np.broadcast_to(i, (1, *shape[1:])), x.transpose(*axes, *kept).reshape(shape)]
        )
        for x, i in zip(inputs, initial, strict=True)
    ]
    while (count := len(rows[0])) > 1:  # Pairwise, which rounds least.
        pairs = combine(*(x[0 : count - 1 : 2] for x in rows), *(x[1::2] for x in rows))
        rows = [np.concatenate([p, x[count & ~1 :]]) for p, x in zip(pairs, rows, strict=True)]
    return [x[0] for x in rows]


def _scatter(inst: Instruction, combine: Combine, *operands: Array) -> list[Array]:
    count, w = len(operands) // 2, windows_of(inst)
    results, updates = [x.copy() for x in operands[:count]], operands[count + 1 :]
    sizes = w.sizes(updates[0].shape)
    for subscript, start in window_starts(w, operands[count]):
        spans = zip(start, sizes, results[0].shape, strict=True)
        if all(0 <= low <= limit - size for low, size, limit in spans):
            box: Any = (*clamped_box(results[0].shape, start, sizes), ...)
            windows = [update[subscript].reshape(sizes) for update in updates]
            combined = combine(*(result[box].copy() for result in results), *windows)
            for result, window in zip(results, combined, strict=True):
                result[box] = window
    return results


def accumulator_type(dtype: DType) -> Any:
    return {"float": np.float64, "complex": np.complex128, "pred": bool}.get(dtype.kind, np.int64)


def _dot(inst: Instruction, lhs: Array, rhs: Array) -> list[Array]:
    dtype, wide = inst.shape.dtype, accumulator_type(inst.shape.dtype)

    def matrices(x: Array, *groups: tuple[int, ...]) -> Array:
        dims = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(dims).astype(wide)

    left, right = dot_sides(inst)
    rows = matrices(lhs, left.batch, left.free, left.contracting)
    product = rows @ matrices(rhs, right.batch, right.contracting, right.free)
    return [product.reshape(inst.shape.dims).astype(dtype.numpy)]


FOLDS: dict[str, Callable[..., list[Array]]] = {"reduce": _reduce, "scatter": _scatter, "dot": _dot}
