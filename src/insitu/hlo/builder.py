"""Making instructions and computations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from insitu.hlo.attributes import Attributes, Direction, Range
from insitu.hlo.ir import Computation, Instruction, Origin, with_callees
from insitu.hlo.ops import OPS, WITH_BODIES
from insitu.hlo.shape import DTYPE_OF_NUMPY, S32, Array, DType, Shape, array_shape

Values = Sequence[Instruction]


class Builder:
    """Collects the instructions of one computation. New ones take `origin` as theirs."""

    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin
        self.parameters: list[Instruction] = []
        self.instructions: list[Instruction] = []

    def add(self, inst: Instruction) -> Instruction:
        """Append an instruction. A subclass may return an equivalent one instead."""
        self.instructions.append(inst)
        return inst

    def op(
        self,
        opcode: str,
        *operands: Instruction,
        shape: Shape | None = None,
        **attrs: Unpack[Attributes],
    ) -> Instruction:
        """Add an instruction. `shape` is needed only where the operands do not settle it."""
        op = OPS[opcode]
        declared = shape or (operands[0].shape if operands else array_shape(S32))
        inst = Instruction(opcode, declared, [*operands], op.defaults | attrs, opcode)
        inst.origin = self.origin
        inst.shape = op.infer(inst)
        return self.add(inst)

    def clone(self, inst: Instruction, operands: Iterable[Instruction]) -> Instruction:
        """Add the same operation on other operands of the same shapes."""
        attrs, origin = inst.attrs.copy(), inst.origin or self.origin
        return self.add(Instruction(inst.opcode, inst.shape, [*operands], attrs, inst.name, origin))

    def amended(
        self, inst: Instruction, operands: Values, **changes: Unpack[Attributes]
    ) -> Instruction:
        """Add the same operation with some of its attributes changed."""
        return self.op(inst.opcode, *operands, **inst.attrs | changes)

    def inline(self, computation: Computation, arguments: Values) -> Instruction:
        """Add a computation's instructions, and return its result. Loops get their own bodies."""
        values = dict(zip(computation.parameters, arguments, strict=True))
        self.clone_all(computation.instructions, values)
        return values[computation.root]

    def clone_all(
        self, code: Iterable[Instruction], values: dict[Instruction, Instruction]
    ) -> None:
        """Add to `values` a copy of each instruction that has none there."""
        for inst in code:
            if inst not in values:
                operands = [values[operand] for operand in inst.operands]
                values[inst] = self.clone(with_own_bodies(inst), operands)

    def parameter(self, shape: Shape, name: str = "parameter") -> Instruction:
        attrs: Attributes = {"number": len(self.parameters)}
        self.parameters.append(Instruction("parameter", shape, [], attrs, name, self.origin))
        self.instructions.append(self.parameters[-1])
        return self.parameters[-1]

    def finish(self, root: Instruction, name: str) -> Computation:
        return Computation(name, self.parameters, self.instructions, root)

    def constant(self, value: Array) -> Instruction:
        shape = array_shape(DTYPE_OF_NUMPY[value.dtype], value.shape)
        return self.op("constant", shape=shape, literal=value)

    def full(self, shape: Shape, value: Any) -> Instruction:
        return self.broadcast(self.constant(np.array(value, shape.dtype.numpy)), shape.dims)

    def index(self, value: int) -> Instruction:
        return self.constant(np.array(value, np.int32 if abs(value) < 2**31 else np.int64))

    def iota(self, shape: Shape, axis: int) -> Instruction:
        return self.op("iota", shape=shape, iota_dimension=axis)

    def broadcast(
        self, x: Instruction, dims: Iterable[int], axes: Iterable[int] = ()
    ) -> Instruction:
        shape, axes = x.shape.with_dims(dims), tuple(axes)
        if axes == tuple(range(shape.rank)):
            return x
        return self.op("broadcast", x, shape=shape, dimensions=axes)

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        shape = x.shape.with_dims(dims)
        return x if shape == x.shape else self.op("reshape", x, shape=shape)

    def transpose(self, x: Instruction, axes: Iterable[int]) -> Instruction:
        return self.op("transpose", x, dimensions=tuple(axes))

    def slice_axis(self, x: Instruction, axis: int, start: int, limit: int) -> Instruction:
        ranges = [Range(0, size) for size in x.shape.dims]
        ranges[axis] = Range(start, limit)
        return self.op("slice", x, slice=tuple(ranges))

    def dynamic_slice(self, x: Instruction, starts: Values, sizes: Iterable[int]) -> Instruction:
        return self.op("dynamic-slice", x, *starts, dynamic_slice_sizes=tuple(sizes))

    def with_slice(self, x: Instruction, new: Instruction, *starts: Instruction) -> Instruction:
        return self.op("dynamic-update-slice", x, new, *starts)

    def row(self, stack: Instruction, at: Instruction) -> Instruction:
        dims = stack.shape.dims[1:]
        return self.reshape(
            self.dynamic_slice(stack, [at, *[self.index(0)] * len(dims)], (1, *dims)), dims
        )

    def take(self, x: Instruction, places: Instruction) -> Instruction:
        """`x[places]`, with each place clamped to the first axis."""
        rank, row = places.shape.rank, x.shape.dims[1:]
        return self.op(
            "gather",
            x,
            places,
            offset_dims=tuple(range(rank, rank + len(row))),
            collapsed_slice_dims=(0,),
            start_index_map=(0,),
            index_vector_dim=rank,
            slice_sizes=(1, *row),
        )

    def concatenate(self, parts: Values, axis: int) -> Instruction:
        return self.op("concatenate", *parts, dimensions=(axis,))

    def convert(self, x: Instruction, dtype: DType) -> Instruction:
        return x if x.shape.dtype is dtype else self.op("convert", x, shape=array_shape(dtype))

    def compare(self, direction: Direction, x: Instruction, y: Instruction) -> Instruction:
        return self.op("compare", x, y, direction=direction)

    def select(self, test: Instruction, x: Instruction, y: Instruction) -> Instruction:
        """`test` may be a scalar."""
        test = test if test.shape.rank else self.broadcast(test, x.shape.dims)
        return self.op("select", test, x, y)

    def reduce(self, opcode: str, x: Instruction, axes: Iterable[int], start: Any) -> Instruction:
        scalar = x.shape.with_dims(())
        combine = build([scalar, scalar], lambda b, xs: b.op(opcode, *xs), opcode, self.origin)
        return self.op("reduce", x, self.full(scalar, start), dimensions=(*axes,), to_apply=combine)

    def elements(self, x: Instruction) -> list[Instruction]:
        """The parts of a tuple; an array is its own only part."""
        if not x.shape.is_tuple:
            return [x]
        if x.opcode == "tuple":
            return list(x.operands)
        return [self.op("get-tuple-element", x, index=n) for n in range(len(x.shape.elements))]

    def result(self, like: Instruction, parts: Values) -> Instruction:
        """The parts as one value, which is a tuple if `like` gives one."""
        return self.op("tuple", *parts) if like.shape.is_tuple else parts[0]

    def loop(
        self,
        state: Values,
        invariants: Values,
        condition: Callable[[Builder, Values], Instruction],
        body: Callable[[Builder, Values], Values],
    ) -> list[Instruction]:
        """Add a `loop` and return its final state. Both functions get state, then invariants."""
        shapes = [value.shape for value in (*state, *invariants)]
        test = build(shapes, condition, "condition", self.origin)
        step = build(shapes, lambda b, xs: b.op("tuple", *body(b, xs)), "body", self.origin)
        return self.elements(self.op("loop", *state, *invariants, condition=test, body=step))


def build(
    shapes: Iterable[Shape],
    body: Callable[[Builder, Values], Instruction],
    name: str,
    origin: Origin | None = None,
) -> Computation:
    """A computation with parameters of these shapes, whose result `body` builds."""
    b = Builder(origin)
    return b.finish(body(b, [b.parameter(shape) for shape in shapes]), name)


def copy_computation(computation: Computation) -> Computation:
    shapes = [parameter.shape for parameter in computation.parameters]
    return build(shapes, lambda b, xs: b.inline(computation, xs), computation.name)


def with_own_bodies(inst: Instruction) -> Instruction:
    """Passes edit the bodies of a `loop` or `case` in place, so no two may share one."""
    if inst.opcode not in WITH_BODIES:
        return inst
    attrs = with_callees(inst.attrs, copy_computation)
    return Instruction(inst.opcode, inst.shape, [], attrs, inst.name, inst.origin)
