"""Leaves back ends only sorts along the last axis, and selections of a few elements.

A tiny sort becomes a network of comparisons, so that it can stay in registers.
"""

from __future__ import annotations

from typing import Any

from insitu.analysis.registers import is_small
from insitu.hlo import Instruction
from insitu.hlo.attributes import Range
from insitu.hlo.builder import build
from insitu.hlo.shape import S32, array_shape
from insitu.passes.patterns import is_scalar_code, map_scalars
from insitu.passes.rewrite import Rewriter, Rules

MAX_NETWORK_LENGTH = 8
MAX_SELECTED = 1024
INSERTIONS_PER_SORTED_ELEMENT = 32  # Selecting k takes some k * k steps.


def sort_along_last_axis(b: Rewriter, inst: Instruction) -> Instruction | None:
    (axis,), order = inst.attrs["dimensions"], list(range(inst.operands[0].shape.rank))
    if axis == order[-1]:
        return None
    order[axis], order[-1] = order[-1], axis
    operands = [b.transpose(x, order) for x in inst.operands]
    result = b.amended(inst, operands, dimensions=(len(order) - 1,), is_stable=True)
    return b.result(inst, [b.transpose(x, order) for x in b.elements(result)])


def _is_tiny(x: Instruction) -> bool:
    return is_small(x.shape) and x.shape.size > 0 and x.shape.dims[-1] <= MAX_NETWORK_LENGTH


def sorting_network(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Odd-even transposition, which is stable because only neighbours trade places."""
    comparator, (*batch, length) = inst.attrs["to_apply"], inst.operands[0].shape.dims
    if length == 1:
        return b.result(inst, inst.operands)
    if not _is_tiny(inst.operands[0]) or not is_scalar_code(comparator):
        return None
    axis, rows, arrays = len(batch), [Range(0, size) for size in batch], list(inst.operands)
    for first in (n % 2 for n in range(length if length > 2 else 1)):
        pairs = (length - first) // 2
        stop = first + 2 * pairs
        halves = [
            b.op("slice", x, slice=(*rows, Range(first + side, stop, 2)))
            for x in arrays
            for side in (1, 0)
        ]
        (swaps,) = map_scalars(b, comparator, halves)
        for n, x in enumerate(arrays):
            right, left = halves[2 * n : 2 * n + 2]
            ordered = b.select(swaps, right, left), b.select(swaps, left, right)
            zipped = b.concatenate([b.reshape(y, (*batch, pairs, 1)) for y in ordered], axis + 1)
            parts = [b.reshape(zipped, (*batch, 2 * pairs))]
            parts[:0] = [b.slice_axis(x, axis, 0, first)] if first else []
            parts += [b.slice_axis(x, axis, stop, length)] if stop < length else []
            arrays[n] = b.concatenate(parts, axis)
    return b.result(inst, arrays)


def is_selected(x: Instruction, k: int) -> bool:
    """Whether the first k of each row are better picked out than found by sorting."""
    is_few = k <= MAX_SELECTED and k * k <= INSERTIONS_PER_SORTED_ELEMENT * x.shape.dims[-1]
    return is_few and not _is_tiny(x)


def top_k_by_sorting(b: Rewriter, inst: Instruction) -> Instruction | None:
    (x,), k = inst.operands, inst.attrs["k"]
    axis, scalar = x.shape.rank - 1, x.shape.with_dims(())
    if is_selected(x, k):
        return None
    attrs: dict[str, Any] = {"direction": "GT" if inst.attrs["largest"] else "LT"}
    attrs |= {"type": "TOTALORDER"} if x.shape.dtype.is_float else {}
    shapes = [scalar, scalar, array_shape(S32), array_shape(S32)]
    comparator = build(shapes, lambda b, xs: b.op("compare", *xs[:2], **attrs), "before", b.origin)
    places = b.iota(x.shape.with_dtype(S32), axis)
    whole = b.op("sort", x, places, dimensions=(axis,), is_stable=True, to_apply=comparator)
    return b.op("tuple", *(b.slice_axis(part, axis, 0, k) for part in b.elements(whole)))


RULES: Rules = {"sort": [sort_along_last_axis, sorting_network], "topk": [top_k_by_sorting]}
