"""Splits each complex array into two real ones, which vectorise as any others do.

What is left of the complex types is storage. Arguments, results and the arrays of custom calls stay
interleaved: `real` and `imag` read them, and `complex` makes them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Unpack

import numpy as np

from insitu.hlo import Builder, Computation, HloError, Instruction, Kind, Module, Shape, kind_of
from insitu.hlo.attributes import Attributes
from insitu.hlo.ir import with_callees
from insitu.hlo.ops import AMONG_DEVICES, PRODUCTS, WITH_BODIES, writes_slice
from insitu.hlo.shape import tuple_shape
from insitu.passes.expand import complex_math
from insitu.passes.expand.complex_math import Complex
from insitu.passes.expand.terms import Term

Parts = Sequence[Instruction]  # a real array, the two parts of a complex one, or those of a tuple
_INTERLEAVED = ("custom-call", "infeed", "outfeed", *AMONG_DEVICES)
_COPYING = (Kind.MOVEMENT, Kind.LOOKUP, Kind.UPDATE)


def split_complex(module: Module) -> None:
    instructions = (inst for each in module.computations for inst in each.instructions)
    if not any(_has_complex(inst.shape) for inst in instructions):
        return
    s, entry = _Splitter({}), module.entry
    for parameter in entry.parameters:
        s.b.origin = parameter.origin
        s.parts[parameter] = s.take_apart(s.b.parameter(parameter.shape, parameter.name))
    s.run(entry)
    module.entry = s.b.finish(s.b.op("tuple", *map(s.whole, entry.root.operands)), entry.name)


def _has_complex(shape: Shape) -> bool:
    return any(part.dtype.kind == "complex" for part in shape.elements or [shape])


def _part_shapes(shapes: Iterable[Shape]) -> list[Shape]:
    return [
        part
        for shape in shapes
        for part in ([shape.with_dtype(shape.dtype.real)] * 2 if _has_complex(shape) else [shape])
    ]


def _is_linear(combiner: Computation) -> bool:
    """Whether it only adds or subtracts its two parameters, so that the parts do not meet."""
    opcodes = {inst.opcode for inst in combiner.instructions}
    return len(combiner.parameters) == 2 and opcodes <= {"parameter", "add", "subtract"}


class _Splitter:
    """Builds one computation."""

    def __init__(self, combiners: dict[Any, Computation]) -> None:
        self.b, self.combiners = Builder(), combiners
        self.parts: dict[Instruction, Parts] = {}
        self.wholes: dict[tuple[Instruction, ...], Instruction] = {}

    def take_apart(self, x: Instruction) -> Parts:
        if not _has_complex(x.shape):
            return [x]
        parts = self.b.op("real", x), self.b.op("imag", x)
        self.wholes[parts] = x
        return parts

    def whole(self, old: Instruction) -> Instruction:
        parts = tuple(self.parts[old])
        if len(parts) == 1:
            return parts[0]
        return self.wholes.get(parts) or self.b.op("complex", *parts)

    def flat(self, operands: Iterable[Instruction]) -> list[Instruction]:
        return [part for operand in operands for part in self.parts[operand]]

    def run(self, computation: Computation) -> None:
        for inst in computation.instructions:
            if inst not in self.parts:
                self.b.origin = inst.origin
                self.parts[inst] = self.instruction(inst)

    def callee(self, old: Computation, is_comparator: bool = False) -> Computation:
        """A comparator takes its operands in pairs, so the parts of each pair alternate."""
        s, step = _Splitter(self.combiners), 2 if is_comparator else 1
        for n in range(0, len(old.parameters), step):
            group = old.parameters[n : n + step]
            s.b.origin = group[0].origin
            shapes = _part_shapes([group[0].shape])
            made = [[s.b.parameter(shape, p.name) for p in group] for shape in shapes]
            s.parts.update(zip(group, zip(*made, strict=True), strict=True))
        s.run(old)
        results = s.parts[old.root]
        is_tuple = old.root.shape.is_tuple or len(results) != 1
        return s.b.finish(s.b.op("tuple", *results) if is_tuple else results[0], old.name)

    def combiner(self, inst: Instruction, on_one_part: bool = False) -> Computation:
        old = inst.attrs["to_apply"]
        key = old, inst.opcode == "sort", on_one_part
        if key not in self.combiners:
            make = _on_one_part(old) if on_one_part else self.callee(old, inst.opcode == "sort")
            self.combiners[key] = make
        return self.combiners[key]

    def instruction(self, inst: Instruction) -> Parts:
        b, opcode, attrs = self.b, inst.opcode, inst.attrs.copy()
        if opcode == "tuple":
            return self.flat(inst.operands)
        if opcode == "get-tuple-element":
            before = len(_part_shapes(inst.operands[0].shape.elements[: attrs["index"]]))
            return self.parts[inst.operands[0]][before : before + len(_part_shapes([inst.shape]))]
        if opcode in _INTERLEAVED or self.updates_interleaved_array(inst):
            results = b.elements(b.clone(inst, map(self.whole, inst.operands)))
            return [part for result in results for part in self.take_apart(result)]
        is_real = not any(_has_complex(x.shape) for x in (inst, *inst.operands))
        if opcode in WITH_BODIES:
            attrs = with_callees(attrs, self.callee)
        elif "to_apply" in attrs:
            if not is_real and opcode != "sort" and _is_linear(attrs["to_apply"]):
                return self.each_part(inst, to_apply=self.combiner(inst, on_one_part=True))
            attrs["to_apply"] = self.combiner(inst)
        elif opcode == "fft":
            opcode = "split-fft"
        elif not is_real:
            return self.arithmetic(inst)
        shapes = _part_shapes(leaf for _, leaf in inst.shape.leaves())
        shape = tuple_shape(shapes) if inst.shape.is_tuple or len(shapes) > 1 else shapes[0]
        split = Instruction(opcode, shape, self.flat(inst.operands), attrs, inst.name, inst.origin)
        return b.elements(b.add(split))

    def updates_interleaved_array(self, inst: Instruction) -> bool:
        """Splitting such an array would be a copy of it."""
        is_update = writes_slice(inst)
        return is_update and tuple(self.parts[inst.operands[0]]) in self.wholes

    def each_part(self, inst: Instruction, **attrs: Unpack[Attributes]) -> Parts:
        """The same operation on the real parts, and on the imaginary ones."""
        given, shape = [self.parts[x] for x in inst.operands], _part_shapes([inst.shape])[0]
        return [
            self.b.op(inst.opcode, *(x[n] for x in given), shape=shape, **inst.attrs | attrs)
            for n in (0, -1)
        ]

    def arithmetic(self, inst: Instruction) -> Parts:
        b, opcode, given = self.b, inst.opcode, [self.parts[x] for x in inst.operands]
        if opcode == "constant":
            return [b.constant(np.array(part)) for part in (inst.literal.real, inst.literal.imag)]
        if opcode == "complex":
            return self.flat(inst.operands)
        if opcode == "iota":
            shape = _part_shapes([inst.shape])[0]
            return [b.iota(shape, inst.attrs["iota_dimension"]), b.full(shape, 0)]
        if opcode in ("select", "undefined", "opt-barrier") or kind_of(inst) in _COPYING:
            return self.each_part(inst)
        if opcode in PRODUCTS:
            return self.product(inst)
        if opcode == "convert":
            return _convert(b, given[0], inst.shape)
        if opcode == "bitcast-convert":
            return _bitcast(b, given[0], inst.shape)
        numbers = [Complex(*(Term(b, part) for part in parts)) for parts in given]
        if opcode == "clamp":
            low, z, high = (n.spread(inst.shape.dims) for n in numbers)
            numbers, opcode = [complex_math.FUNCTIONS["maximum"](z, low), high], "minimum"
        if opcode == "compare":
            return [complex_math.compare(inst.attrs["direction"], *numbers).inst]
        if opcode not in complex_math.FUNCTIONS:
            raise HloError(inst, "insitu cannot compile this operation on complex numbers")
        result = complex_math.FUNCTIONS[opcode](*numbers)
        return [result.inst] if isinstance(result, Term) else [result.re.inst, result.im.inst]

    def product(self, inst: Instruction) -> Parts:
        """Products with a part that is known to be zero are left out."""
        b, shape = self.b, _part_shapes([inst.shape])[0]
        lhs, rhs = (_nonzero_parts(self.parts[x]) for x in inst.operands)
        totals: dict[int, Instruction] = {}
        for (m, x), (n, y) in ((left, right) for left in lhs for right in rhs):
            term = b.op(inst.opcode, x, y, shape=shape, **inst.attrs)
            if m ^ n in totals:
                term = b.op("subtract" if m & n else "add", totals[m ^ n], term)
            totals[m ^ n] = term
        return [totals.get(n) or b.full(shape, 0) for n in range(len(_part_shapes([inst.shape])))]


def _nonzero_parts(parts: Parts) -> list[tuple[int, Instruction]]:
    last = parts[-1]
    while kind_of(last) is Kind.MOVEMENT and len(last.operands) == 1:
        last = last.operands[0]
    is_real = last.opcode == "constant" and not last.literal.any()
    return list(islice(enumerate(parts), 1 if is_real else 2))


def _on_one_part(combiner: Computation) -> Computation:
    b = Builder(combiner.root.origin)
    values = {p: b.parameter(_part_shapes([p.shape])[0]) for p in combiner.parameters}
    for inst in combiner.instructions:
        if inst not in values:
            values[inst] = b.op(inst.opcode, *(values[x] for x in inst.operands))
    return b.finish(values[combiner.root], combiner.name)


def _convert(b: Builder, given: Parts, shape: Shape) -> Parts:
    parts = [b.convert(part, shape.dtype.real) for part in given]
    if shape.dtype.kind == "complex":
        return parts if len(parts) == 2 else [parts[0], b.full(parts[0].shape, 0)]
    return [b.op("or", *parts)] if shape.dtype.kind == "pred" else parts[:1]


def _bitcast(b: Builder, given: Parts, shape: Shape) -> Parts:
    """Through a real array with the parts along a last axis."""
    x, dtype = given[0], shape.dtype.real
    if len(given) == 2:
        x = b.concatenate([b.reshape(part, (*x.shape.dims, 1)) for part in given], x.shape.rank)
    pieces = dtype.bits // x.shape.dtype.bits
    x = b.reshape(x, (x.shape.size // pieces, pieces)) if pieces > 1 else x
    x = b.op("bitcast-convert", x, shape=shape.with_dtype(dtype))
    if shape.dtype.kind != "complex":
        return [b.reshape(x, shape.dims)]
    pairs = b.reshape(x, (shape.size, 2))
    return [b.reshape(b.slice_axis(pairs, 1, n, n + 1), shape.dims) for n in (0, 1)]
