"""Pooling and its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from insitu.analysis.combiners import identity_of
from insitu.analysis.cost import SPILL_CYCLES
from insitu.hlo import Builder, Computation, Instruction, Shape
from insitu.hlo.attributes import Padding, WindowDim
from insitu.hlo.builder import build
from insitu.hlo.shape import S32, S64, Dims, array_shape
from insitu.passes.expand.terms import Term
from insitu.passes.patterns import is_scalar_code, map_scalars, real_axes, splat_value
from insitu.passes.rewrite import Rewriter, Rules

MAX_OVERLAPPING_WINDOWS = 16
SHORT_WINDOWS = range(6, 13)


def starts_neutral(inst: Instruction) -> bool:
    """Whether a reduction may use its initial value twice. An unknown combiner's is trusted."""
    identity = identity_of(inst.attrs["to_apply"])
    return identity is None or splat_value(inst.operands[-1]) == identity


def one_axis_at_a_time(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Overlapping k by k windows then cost 2k operations an element, not k²."""
    window, (x, initial, *others) = inst.attrs["window"], inst.operands
    if others or identity_of(inst.attrs["to_apply"]) is None or not starts_neutral(inst):
        return None
    for axis, w in enumerate(window):
        rest = [other for n, other in enumerate(window) if n != axis]
        taps, strides = math.prod(o.size for o in rest), math.prod(o.stride for o in rest)
        if (w.size + SPILL_CYCLES) * strides + taps < w.size * taps:
            first = tuple(w if n == axis else WindowDim(1) for n in range(len(window)))
            x = b.amended(inst, [x, initial], window=first)
            then = (*window[:axis], WindowDim(1), *window[axis + 1 :])
            return b.amended(inst, [x, initial], window=then)
    return None


def windows_of_windows(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A long window is short ones end to end, which its neighbours share, and a few more elements.

    Nothing is subtracted, so an infinity or a large term affects only the windows that hold it.
    """
    window, (x, initial, *others) = inst.attrs["window"], inst.operands
    if others or identity_of(inst.attrs["to_apply"]) is None or not starts_neutral(inst):
        return None
    axes = [axis for axis, w in enumerate(window) if w != WindowDim(1)]
    if len(axes) != 1 or (w := window[axes[0]]).base_dilation > 1:
        return None
    length, count = x.shape.dims[axes[0]], inst.shape.dims[axes[0]]
    if w.size == length and {w.low, w.high} == {0, length - 1}:  # A running total has its own rule.
        return None
    short = min(SHORT_WINDOWS, key=lambda n: n + w.size % n + SPILL_CYCLES * bool(w.size % n))
    (whole, rest), gap = divmod(w.size, short), w.window_dilation
    cost = (short + SPILL_CYCLES) * (length + w.low + w.high) + (
        whole + rest + SPILL_CYCLES
    ) * count
    if not count or cost >= w.size * count:
        return None

    def reduced(x: Instruction, **changes: Any) -> Instruction:
        changed = (w._replace(**changes) if n in axes else old for n, old in enumerate(window))
        return b.amended(inst, [x, initial], window=tuple(changed))

    parts = reduced(x, size=short, stride=1)
    total = reduced(parts, size=whole, window_dilation=short * gap, low=0, high=-rest * gap)
    if not rest:
        return total
    ends = reduced(x, size=rest, low=w.low - whole * short * gap)
    return map_scalars(b, inst.attrs["to_apply"], [total, ends])[0]


def _positions(b: Builder, shape: Shape) -> Instruction:
    """Each element's place in row-major order."""
    flat = array_shape(S32 if shape.size < 2**31 else S64, (shape.size,))
    return b.reshape(b.iota(flat, 0), shape.dims)


def _chooser(keeps: Computation, value: Shape, position: Shape) -> Computation:
    """Combines (value, position) pairs in the order of the window. Position -1 stands for none."""

    def choose(b: Builder, xs: Sequence[Instruction]) -> Instruction:
        x, at, y, to = (Term(b, each) for each in xs)
        stays = (to < 0) | ((at >= 0) & Term(b, b.inline(keeps, [x.inst, y.inst])))
        return b.op("tuple", stays.select(x, y).inst, stays.select(at, to).inst)

    return build([value, position] * 2, choose, "choose", keeps.root.origin)


def select_and_scatter(b: Rewriter, inst: Instruction) -> Instruction:
    (x, source, initial), window = inst.operands, inst.attrs["window"]
    combine = inst.attrs["scatter"]
    result = b.broadcast(initial, x.shape.dims)
    if not (x.shape.size and source.shape.size):
        return result
    positions = _positions(b, x.shape)
    none = b.full(positions.shape.with_dims(()), -1)
    choose = _chooser(inst.attrs["select"], initial.shape, none.shape)
    found = b.op("reduce-window", x, positions, initial, none, window=window, to_apply=choose)
    chosen, overlaps = b.elements(found)[1], [-(-w.size // w.stride) for w in window]
    is_vectorised = is_scalar_code(combine) and _spreads_in_vectors(window, x.shape)
    if math.prod(overlaps) > MAX_OVERLAPPING_WINDOWS or not is_vectorised:
        return _scatter_flat(b, result, chosen, source, combine)
    # Each element asks the few windows that cover it whether they chose it.
    for shift in product(*(reversed(range(count)) for count in overlaps)):
        asked = _spread(b, chosen, none, window, shift, x.shape.dims)
        value = _spread(b, source, initial, window, shift, x.shape.dims)
        (combined,) = map_scalars(b, combine, [result, value])
        result = b.select(b.compare("EQ", asked, positions), combined, result)
    return result


def _spreads_in_vectors(window: Sequence[WindowDim], shape: Shape) -> bool:
    is_dense = all(w.base_dilation == w.window_dilation == 1 for w in window)
    return is_dense and all(window[axis].stride == 1 for axis in real_axes(shape.dims)[-1:])


def _spread(
    b: Builder,
    y: Instruction,
    filler: Instruction,
    window: Sequence[WindowDim],
    shift: Dims,
    dims: Dims,
) -> Instruction:
    """At each element of `dims`, y of the window that starts `shift` strides before the last."""
    spans = list(zip(y.shape.dims, window, shift, dims, strict=True))
    repeated = [size for count, w, _, _ in spans for size in (count, w.stride)]
    y = b.broadcast(y, repeated, range(0, len(repeated), 2))
    y = b.reshape(y, (count * w.stride for count, w, _, _ in spans))
    padding = (
        Padding(back * w.stride - w.low, size + w.low - (count + back) * w.stride)
        for count, w, back, size in spans
    )
    return b.op("pad", y, filler, padding=tuple(padding))


def _scatter_flat(
    b: Builder, target: Instruction, places: Instruction, values: Instruction, combine: Computation
) -> Instruction:
    result = b.op(
        "scatter",
        b.reshape(target, [target.shape.size]),
        b.reshape(places, [places.shape.size]),
        b.reshape(values, [values.shape.size]),
        update_window_dims=(),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=1,
        to_apply=combine,
    )
    return b.reshape(result, target.shape.dims)


RULES: Rules = {
    "reduce-window": [one_axis_at_a_time, windows_of_windows],
    "select-and-scatter": [select_and_scatter],
}
