"""Operations that the compiler spells out in others. The rules are called as those in `folds`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from insitu.hlo import Instruction
from insitu.hlo.indexing import dot_sides, group_size_axes
from insitu.hlo.shape import Array, other_axes
from insitu.reference.elementwise import ELEMENTWISE
from insitu.reference.folds import FOLDS, Combine, accumulator_type
from insitu.reference.movement import spread


def _batch_norm(inst: Instruction, *operands: Array) -> list[Array]:
    axis = inst.attrs["feature_index"]
    batch = other_axes(operands[0].ndim, [axis])
    x, scale, *rest = (
        np.expand_dims(y, batch if y.ndim == 1 else ()).astype(np.float64) for y in operands
    )
    if inst.opcode == "batch-norm-training":
        mean, variance = x.mean(batch, keepdims=True), x.var(batch, keepdims=True)
    else:
        mean, variance = rest[:2] if inst.opcode == "batch-norm-grad" else rest[1:]
    deviation = np.sqrt(variance + inst.attrs["epsilon"])
    unit = (x - mean) / deviation
    if inst.opcode == "batch-norm-grad":
        slope = rest[2]
        along = slope.mean(batch, keepdims=True) + unit * (slope * unit).mean(batch, keepdims=True)
        results = [(slope - along) * scale / deviation, (slope * unit).sum(batch), slope.sum(batch)]
    else:
        results = [unit * scale + rest[0], mean.ravel(), variance.ravel()]
    return [result.astype(operands[0].dtype) for result in results]


def _stochastic_convert(inst: Instruction, x: Array, bits: Array) -> list[Array]:
    fraction, whole = np.modf(np.abs(x.astype(np.float64)))
    threshold = np.ldexp(np.nan_to_num(fraction), inst.operands[1].shape.dtype.bits)
    rounded = np.copysign(whole + (bits < threshold.astype(np.uint64)), x.astype(np.float64))
    return [ELEMENTWISE["convert"](inst, rounded)]


def _ragged_dot(inst: Instruction, lhs: Array, rhs: Array, sizes: Array) -> list[Array]:
    """A dot for each group, of its part of the left operand."""
    (axis,), left = inst.attrs["lhs_ragged_dims"], dot_sides(inst)[0]
    if axis in left.batch:
        return FOLDS["dot"](inst, lhs, rhs)
    is_stacked = axis in left.contracting
    result = np.zeros(inst.shape.dims, accumulator_type(inst.shape.dtype))
    one = replace(inst, shape=inst.shape.with_dims(inst.shape.dims[is_stacked:]))
    rows, end = spread(np.arange(lhs.shape[axis]), (axis,), lhs.shape), np.zeros((), np.int64)
    for group in range(sizes.shape[-1]):
        size = spread(sizes[..., group].astype(np.int64), group_size_axes(inst), lhs.shape)
        start, end = end, end + size
        part = np.where((start <= rows) & (rows < end), lhs, np.zeros_like(lhs))
        weights = rhs if is_stacked else rhs.take([group], inst.attrs["rhs_group_dims"][0])
        result[group if is_stacked else ...] += FOLDS["dot"](one, part, weights)[0]
    return [result.astype(inst.shape.dtype.numpy)]


def _cumulate(inst: Instruction, combine: Combine, *operands: Array) -> list[Array]:
    (axis,), count = inst.attrs["dimensions"], len(operands) // 2
    results = [x.copy() for x in operands[:count]]
    rows = [np.moveaxis(x, axis, 0)[:: -1 if inst.attrs["is_reverse"] else 1] for x in results]
    total = [np.broadcast_to(x, rows[0].shape[1:]) for x in operands[count:]]
    for n in range(len(rows[0])):
        total = combine(*total, *(row[n, ...] for row in rows))
        for row, value in zip(rows, total, strict=True):
            row[n] = value
    return results


COMPOSITES: dict[str, Callable[..., list[Array]]] = {
    **{f"batch-norm-{mode}": _batch_norm for mode in ("inference", "training", "grad")},
    "stochastic-convert": _stochastic_convert,
    "ragged-dot": _ragged_dot,
    "cumulate": _cumulate,
    "map": lambda _, function, *operands: function(*operands),
}
