"""Folds that call their function for one element at a time, in a loop, so it may hold anything."""

from __future__ import annotations

import math

from insitu.hlo import Builder, Instruction
from insitu.hlo.builder import Values
from insitu.hlo.indexing import fold_operands, scatter_operands, windows_of
from insitu.hlo.shape import PRED, S64, Dims, array_shape, other_axes
from insitu.passes.expand.scans import along_axis
from insitu.passes.expand.terms import Term


def _reduce(b: Builder, inst: Instruction) -> Values:
    inputs, axes = fold_operands(inst)[0], inst.attrs["dimensions"]
    order = (*other_axes(inputs[0].shape.rank, axes), *axes)
    rows = [b.transpose(x, order) for x in inputs]
    return _fold_rows(b, inst, rows, b.full(rows[0].shape.with_dtype(PRED), True))


def _reduce_window(b: Builder, inst: Instruction) -> Values:
    inputs, window = fold_operands(inst)[0], inst.attrs["window"]
    dims = (*inst.shape.leaves()[0][1].dims, *(w.size for w in window))
    place = Term(b, b.full(array_shape(S64, dims), 0))
    is_inside = place.equals(0)
    for axis, (w, size) in enumerate(zip(window, inputs[0].shape.dims, strict=True)):
        position, tap = (_counter(b, dims, n) for n in (axis, len(window) + axis))
        dilated = position * w.stride + tap * w.window_dilation - w.low
        at = dilated / w.base_dilation
        is_inside &= (dilated >= 0) & (at < size) & (at * w.base_dilation).equals(dilated)
        place = place * size + at
    rows = [
        b.take(_flat(b, x), place.inst) if x.shape.size else b.full(x.shape.with_dims(dims), 0)
        for x in inputs
    ]
    return _fold_rows(b, inst, rows, is_inside.inst)


def _fold_rows(b: Builder, inst: Instruction, rows: Values, counts: Instruction) -> Values:
    """Each result is of the elements, along the axes after its own, for which `counts` is true."""
    initial, shapes = fold_operands(inst)[1], [leaf for _, leaf in inst.shape.leaves()]
    dims = shapes[0].size, math.prod(counts.shape.dims[shapes[0].rank :])

    def step(b: Builder, xs: Values) -> Values:
        terms, totals = xs[1 : 1 + len(rows)], xs[1 + len(rows) :]
        return _combined(b, inst, xs[0], totals, terms)

    def fold(b: Builder, xs: Values) -> Values:
        row, starts = xs[: 1 + len(rows)], xs[1 + len(rows) :]
        return [*along_axis(b, row, starts, [], step), *starts]

    matrices = [b.reshape(x, dims) for x in (counts, *rows)]
    results = along_axis(b, matrices, initial, [x.with_dims(dims[:1]) for x in shapes], fold)
    return [b.reshape(x, shape.dims) for x, shape in zip(results, shapes, strict=False)]


def _scatter(b: Builder, inst: Instruction) -> Values:
    targets, _, updates = scatter_operands(inst)
    if not targets[0].shape.size:
        return targets

    def step(b: Builder, xs: Values) -> Values:
        (place, counts), terms, arrays = xs[:2], xs[2 : -len(targets)], xs[-len(targets) :]
        olds = [b.reshape(b.dynamic_slice(x, [place], [1]), ()) for x in arrays]
        pairs = zip(arrays, _combined(b, inst, counts, olds, terms), strict=True)
        return [b.with_slice(x, b.reshape(new, [1]), place) for x, new in pairs]

    inputs = [_flat(b, x) for x in (*_scattered_places(b, inst), *updates)]
    results = along_axis(b, inputs, [_flat(b, x) for x in targets], [], step)
    return [b.reshape(x, targets[0].shape.dims) for x in results]


def _scattered_places(b: Builder, inst: Instruction) -> tuple[Instruction, Instruction]:
    """For each updating element: its place in the flat target, and whether its window fits."""
    (targets, indices, updates), w = scatter_operands(inst), windows_of(inst)
    dims, vectors = updates[0].shape.dims, b.convert(indices, S64)
    place = zero = Term(b, b.full(array_shape(S64, dims), 0))
    starts, fits = {}, zero.equals(0)
    for n, axis in enumerate(w.start_axes):
        is_vector = w.vector_axis < w.indices_rank
        part = b.slice_axis(vectors, w.vector_axis, n, n + 1) if is_vector else vectors
        part = b.reshape(part, [dims[batch] for batch in w.batch_axes])
        starts[axis] = Term(b, b.broadcast(part, dims, w.batch_axes))
    for axis, follows in zip(w.operand_batching, w.indices_batching, strict=True):
        starts[axis] = _counter(b, dims, w.batch_axes[w.indices_axes.index(follows)])
    within = dict(zip(w.spanned_axes, w.window_axes, strict=True))
    for axis, (limit, size) in enumerate(zip(targets[0].shape.dims, w.sizes(dims), strict=True)):
        start = starts.get(axis, zero)
        fits &= (start >= 0) & (start < limit - size + 1)
        place = place * limit + start + (_counter(b, dims, within[axis]) if axis in within else 0)
    return place.inst, fits.inst


def _combined(
    b: Builder, inst: Instruction, counts: Instruction, olds: Values, terms: Values
) -> Values:
    news = b.elements(b.inline(inst.attrs["to_apply"], [*olds, *terms]))
    return [b.select(counts, new, old) for new, old in zip(news, olds, strict=True)]


def _counter(b: Builder, dims: Dims, axis: int) -> Term:
    return Term(b, b.iota(array_shape(S64, dims), axis))


def _flat(b: Builder, x: Instruction) -> Instruction:
    return b.reshape(x, [x.shape.size])


FOLDS = {"reduce": _reduce, "reduce-window": _reduce_window, "scatter": _scatter}
