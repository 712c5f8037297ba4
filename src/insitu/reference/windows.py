"""Operations that slide a window over an array. Their rules are called as those in `folds` are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from insitu.hlo import Instruction
from insitu.hlo.attributes import Padding, WindowDim
from insitu.hlo.shape import Array, Dims
from insitu.reference.folds import Combine, accumulator_type
from insitu.reference.movement import pad

_OUTSIDE = np.array(-1)


def _taps(dims: Dims, window: Sequence[WindowDim], counts: Dims) -> Iterator[tuple[Dims, Array]]:
    """For each place in the window, the flat index that it meets at each position, or -1."""
    padding = [Padding(w.low, w.high, w.base_dilation - 1) for w in window]
    if not math.prod(counts):
        return
    numbers = pad(np.arange(math.prod(dims)).reshape(dims), _OUTSIDE, padding)
    for tap in np.ndindex(*(w.size for w in window)):
        spans = zip(window, tap, counts, strict=True)
        places = [np.arange(count) * w.stride + at * w.window_dilation for w, at, count in spans]
        yield tap, np.asarray(numbers[np.ix_(*places)])


def _take(flat: Array, places: Array) -> Array:
    """Elements along the last axis, and zero at -1."""
    zero = np.zeros((*flat.shape[:-1], 1), flat.dtype)
    return np.asarray(np.concatenate([flat, zero], axis=-1)[..., places])


def _reduce_window(inst: Instruction, combine: Combine, *operands: Array) -> list[Array]:
    """As in XLA, the initial value counts once, and padding not at all."""
    inputs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    counts = inst.shape.leaves()[0][1].dims
    totals = [np.broadcast_to(x, counts) for x in initial]
    for _, places in _taps(inputs[0].shape, inst.attrs["window"], counts):
        combined = combine(*totals, *(_take(x.ravel(), places) for x in inputs))
        totals = [np.where(places < 0, *pair) for pair in zip(totals, combined, strict=True)]
    return totals


def _select_and_scatter(
    inst: Instruction, first: Combine, second: Combine, x: Array, source: Array, initial: Array
) -> list[Array]:
    in_order = inst.called[0] is inst.attrs["select"]
    keeps, combine = (first, second) if in_order else (second, first)
    chosen = np.full(source.shape, -1)
    for _, places in _taps(x.shape, inst.attrs["window"], source.shape):
        (stays,) = keeps(_take(x.ravel(), chosen), _take(x.ravel(), places))
        chosen = np.where((places < 0) | ((chosen >= 0) & stays), chosen, places)
    result = np.full(x.size, initial)
    places, values = chosen[chosen >= 0], source[chosen >= 0]
    while places.size:  # Each round takes the first value that is left for each element.
        targets, firsts = np.unique(places, return_index=True)
        (result[targets],) = combine(result[targets], values[firsts])
        places, values = np.delete(places, firsts), np.delete(values, firsts)
    return [result.reshape(x.shape)]


def _convolution(inst: Instruction, lhs: Array, rhs: Array) -> list[Array]:
    labels, window = inst.attrs["dim_labels"], inst.attrs["window"]
    wide = accumulator_type(inst.shape.dtype)
    lhs, rhs = lhs.transpose(labels.lhs).astype(wide), rhs.transpose(labels.rhs).astype(wide)
    rhs = np.flip(rhs, tuple(2 + axis for axis, w in enumerate(window) if w.reversed))
    batch, outputs, *counts = (inst.shape.dims[axis] for axis in labels.out)
    groups = inst.attrs["feature_group_count"] * inst.attrs["batch_group_count"]
    flat = lhs.reshape(*lhs.shape[:2], math.prod(lhs.shape[2:]))
    images = np.stack(np.split(flat, groups, 0 if inst.attrs["batch_group_count"] > 1 else 1), 1)
    total = np.zeros((batch, groups, outputs // groups, math.prod(counts)), wide)
    kernel = np.moveaxis(rhs, (0, 1), (-2, -1))
    for tap, places in _taps(lhs.shape[2:], window, tuple(counts)):
        weights = kernel[tap].reshape(groups, outputs // groups, rhs.shape[1])
        total += weights @ _take(images, places.ravel())
    result = total.reshape(batch, outputs, *counts).transpose(np.argsort(labels.out))
    return [result.astype(inst.shape.dtype.numpy)]


WINDOWS: dict[str, Callable[..., list[Array]]] = {
    "reduce-window": _reduce_window,
    "select-and-scatter": _select_and_scatter,
    "convolution": _convolution,
}
