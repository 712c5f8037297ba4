"""Puts the operands of calls out of the program in the form that their handlers expect."""

from __future__ import annotations

from insitu.callouts.callout import TARGETS, Callout, NativeTarget, storage_order
from insitu.hlo import Instruction, Shape
from insitu.hlo.shape import tuple_shape
from insitu.passes.rewrite import Rewriter, Rules


def follow_layouts(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Native code sees memory, and insitu stores every array row-major."""
    target = TARGETS.get(inst.attrs["custom_call_target"])
    if not isinstance(target, NativeTarget) or "declared_shapes" in inst.attrs:
        return None
    callout = Callout.of(inst)

    def stored(shape: Shape) -> Shape:
        return shape.with_dims(shape.dims[axis] for axis in storage_order(shape))

    def reorder(x: Instruction, axes: list[int]) -> Instruction:
        return x if axes == sorted(axes) else b.transpose(x, axes)

    operands = list(map(reorder, inst.operands, map(storage_order, callout.operands)))
    shapes = list(map(stored, callout.results))
    shape = tuple_shape(shapes) if inst.shape.is_tuple else shapes[0]
    attrs = inst.attrs | {"declared_shapes": (tuple(callout.operands), tuple(callout.results))}
    call = b.op("custom-call", *operands, shape=shape, **attrs)
    results = [
        reorder(result, [storage_order(declared).index(axis) for axis in range(declared.rank)])
        for result, declared in zip(b.elements(call), callout.results, strict=True)
    ]
    return b.result(inst, results)


RULES: Rules = {"custom-call": [follow_layouts]}
