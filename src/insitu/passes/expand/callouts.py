"""Puts the operands of calls out of the program in the form that their handlers expect."""

from __future__ import annotations

from insitu.callouts.callout import (
    Callout,
    elements_per_byte,
    is_native,
    storage_order,
    stored_shape,
)
from insitu.hlo import Instruction, Shape
from insitu.hlo.shape import tuple_shape
from insitu.passes.rewrite import Rewriter, Rules


def follow_layouts(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Native code sees memory, and insitu stores every array row-major and unpacked."""
    if not is_native(inst.attrs["custom_call_target"]) or "declared_shapes" in inst.attrs:
        return None
    callout = Callout.of(inst)
    operands = [_stored(b, x, of) for x, of in zip(inst.operands, callout.operands, strict=True)]
    shapes = list(map(stored_shape, callout.results))
    shape = tuple_shape(shapes) if inst.shape.is_tuple else shapes[0]
    attrs = inst.attrs.copy()
    attrs["declared_shapes"] = tuple(callout.operands), tuple(callout.results)
    call = b.op("custom-call", *operands, shape=shape, **attrs)
    results = zip(b.elements(call), callout.results, strict=True)
    return b.result(inst, [_restored(b, result, declared) for result, declared in results])


def _reordered(b: Rewriter, x: Instruction, axes: list[int]) -> Instruction:
    return x if axes == sorted(axes) else b.transpose(x, axes)


def _stored(b: Rewriter, x: Instruction, declared: Shape) -> Instruction:
    x, count = _reordered(b, x, storage_order(declared)), elements_per_byte(declared)
    if count == 1:
        return x
    x, packed = b.reshape(x, [declared.size]), stored_shape(declared)
    if spare := -declared.size % count:
        x = b.concatenate([x, b.full(declared.with_dims([spare]), 0)], 0)
    return b.op("bitcast-convert", b.reshape(x, [packed.size, count]), shape=packed)


def _restored(b: Rewriter, x: Instruction, declared: Shape) -> Instruction:
    order, count = storage_order(declared), elements_per_byte(declared)
    if count > 1:
        x = b.op("bitcast-convert", x, shape=declared.with_dims([x.shape.size, count]))
        x = b.slice_axis(b.reshape(x, [x.shape.size]), 0, 0, declared.size)
        x = b.reshape(x, [declared.dims[axis] for axis in order])
    return _reordered(b, x, [order.index(axis) for axis in range(declared.rank)])


RULES: Rules = {"custom-call": [follow_layouts]}
