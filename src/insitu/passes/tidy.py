"""A builder that repeats no work, and leaves no move that another undoes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Unpack

from insitu.analysis.combiners import identity_of, plain_opcode
from insitu.hlo import Builder, Instruction
from insitu.hlo.attributes import Attributes
from insitu.hlo.ir import Origin
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import S32, Dims, Shape, array_shape

_COMPARED_LITERAL_BYTES = 4096


@dataclass(frozen=True)
class _Same:
    """Stands for one object, and keeps it alive so that no other can be given its id."""

    id: int
    kept: object = field(compare=False)


def value_key(inst: Instruction) -> Hashable:
    """Equal for instructions that give the same value."""
    shape = inst.shape
    if inst.opcode == "constant":
        literal, compared = inst.literal, shape.bytes <= _COMPARED_LITERAL_BYTES
        contents = literal.tobytes() if compared else _Same(id(literal), literal)
        return shape.dtype, shape.dims, contents
    attrs: Iterable[tuple[str, object]] = inst.attrs.items()
    if inst.opcode == "reduce" and identity_of(combine := inst.attrs["to_apply"]) is not None:
        attrs = {**inst.attrs, "to_apply": plain_opcode(combine)}.items()  # Each has its own copy.
    return inst.opcode, shape.dtype, shape.dims, shape.elements, *inst.operands, *attrs


def compact(x: Instruction) -> tuple[Instruction, Dims]:
    """What an array is a broadcast of, and the axes along which it varies."""
    if x.opcode == "broadcast" and list(x.attrs["dimensions"]) == sorted(x.attrs["dimensions"]):
        return x.operands[0], x.attrs["dimensions"]
    return x, tuple(range(x.shape.rank))


class TidyBuilder(Builder):
    """It lists only the effects that it makes. The rest is found from what uses it."""

    def __init__(self, origin: Origin | None = None) -> None:
        super().__init__(origin)
        self._known: dict[Hashable, Instruction] = {}

    def add(self, inst: Instruction) -> Instruction:
        if has_effect(inst):
            return super().add(inst)
        if inst.opcode == "convert" and inst.shape == inst.operands[0].shape:
            return inst.operands[0]
        if inst.opcode == "get-tuple-element" and inst.operands[0].opcode == "tuple":
            return inst.operands[0].operands[inst.attrs["index"]]
        key = value_key(inst)
        if key not in self._known or self._known[key].operands != inst.operands:
            self._known[key] = inst
        return self._known[key]

    def broadcast(
        self, x: Instruction, dims: Iterable[int], axes: Iterable[int] = ()
    ) -> Instruction:
        (source, inner), outer = compact(x), tuple(axes)
        return super().broadcast(source, dims, (outer[axis] for axis in inner))

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        if x.opcode == "broadcast" and not x.attrs["dimensions"]:
            return self.broadcast(x.operands[0], dims)
        return super().reshape(x.operands[0] if x.opcode == "reshape" else x, dims)

    def transpose(self, x: Instruction, axes: Iterable[int]) -> Instruction:
        axes = tuple(axes)
        if x.opcode == "transpose":
            x, axes = x.operands[0], tuple(x.attrs["dimensions"][axis] for axis in axes)
        return x if list(axes) == sorted(axes) else super().transpose(x, axes)

    def concatenate(self, parts: Sequence[Instruction], axis: int) -> Instruction:
        return parts[0] if len(parts) == 1 else super().concatenate(parts, axis)

    def slice_axis(self, x: Instruction, axis: int, start: int, limit: int) -> Instruction:
        is_all = limit - start == x.shape.dims[axis]
        return x if is_all else super().slice_axis(x, axis, start, limit)

    def narrow(self, x: Instruction, axes: Sequence[int]) -> Instruction:
        """The array with only these axes, which must include all along which it varies."""
        source, varying = compact(x)
        return self.broadcast(source, (x.shape.dims[a] for a in axes), map(axes.index, varying))

    def map(
        self,
        opcode: str,
        *operands: Instruction,
        shape: Shape | None = None,
        **attrs: Unpack[Attributes],
    ) -> Instruction:
        """An elementwise operation that computes each distinct element once."""
        axes = sorted({axis for x in operands for axis in compact(x)[1]})
        result = self.op(opcode, *(self.narrow(x, axes) for x in operands), shape=shape, **attrs)
        return self.broadcast(result, operands[0].shape.dims, axes)

    def bounded(self, index: Instruction, low: int, high: int) -> Instruction:
        """An integer array of any type, clamped, as s32."""
        if index.shape.dtype.bits < 32:
            index = self.map("convert", index, shape=array_shape(S32))
        if index.shape.dtype.kind == "signed":
            index = self.map("maximum", index, self.full(index.shape, low))
        index = self.map("minimum", index, self.full(index.shape, high))
        return self.map("convert", index, shape=array_shape(S32))

    def element(self, control: Instruction, index: int) -> Instruction:
        return self.op("get-tuple-element", control, index=index)

    def undefined(self, shape: Shape) -> Instruction:
        return self.op("undefined", shape=shape)

    def with_row(self, stack: Instruction, at: Instruction, x: Instruction) -> Instruction:
        starts = [at, *[self.index(0)] * x.shape.rank]
        return self.with_slice(stack, self.reshape(x, (1, *x.shape.dims)), *starts)
