"""A region as SSA code: loop state is phi nodes, and large arrays are touched in slices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from insitu import reference
from insitu.analysis.access import keeps_position
from insitu.analysis.loops import trip_count
from insitu.analysis.registers import is_small
from insitu.codegen.addresses import Addresses
from insitu.codegen.combiner import Combiner
from insitu.codegen.elemental import Elements, Source
from insitu.codegen.elementwise import emit_elementwise
from insitu.codegen.function import Values
from insitu.codegen.index import Affine, Index
from insitu.codegen.kernel import emit_at, iteration_dims
from insitu.codegen.memory import Memory
from insitu.codegen.small_arrays import FEW, InRegisters, Registers, chunks_of, rows_of
from insitu.codegen.values import Value, power_below
from insitu.hlo import OPS, Computation, Instruction, Kind, Shape, kind_of
from insitu.hlo.indexing import dot_sides, windows_of
from insitu.hlo.ops import has_effect, overwritten_operands
from insitu.hlo.shape import PRED, Array, other_axes
from insitu.runtime.thunks import RegionThunk

_NOTHING = np.zeros(0, np.int64)  # stands for a large array, an empty one or a token
Layout = list[list[range]]  # for each of several arrays, the elements in each of its values
CallOut = Callable[[Instruction, Values], None]  # takes pointers to the operands and the results


def emit_region(addresses: Addresses, thunk: RegionThunk, call_out: CallOut | None = None) -> None:
    Region(addresses, thunk, call_out, Registers(addresses.f)).emit()


def _is_held(shape: Shape) -> bool:
    return is_small(shape) and shape.bytes > 0


class Region:
    def __init__(
        self,
        addresses: Addresses,
        thunk: RegionThunk,
        call_out: CallOut | None,
        registers: Registers,
    ) -> None:
        self.f, self.addresses, self.thunk, self.call_out = addresses.f, addresses, thunk, call_out
        self.registers = registers
        self.parts: dict[Instruction, list[Array]] = {}
        self.copies: dict[bytes, Memory] = {}  # where an array in registers also is in memory
        self.taken_apart: set[Instruction] = set()

    def emit(self) -> None:
        self.run(self.thunk.instructions)
        outputs = [(x, buffer, self.array(x)) for x, buffer in self.thunk.outputs if buffer.size]
        for inst, buffer, array in outputs:
            self.registers.store(Memory(self.addresses.of(buffer), inst.shape), array)

    def array(self, inst: Instruction) -> Array:
        if not _is_held(inst.shape):
            return _NOTHING
        if inst in self.parts:
            return self.parts[inst][0]
        if inst.opcode == "constant":
            array = self.registers.constant(inst.shape.dtype, inst.literal)
            self.parts[inst] = [array]
            return array
        memory = Memory(self.addresses.of(self.thunk.inputs[inst]), inst.shape, fixed=True)
        array = self.registers.load(memory, self.width(inst))
        self.copies[array.tobytes()] = memory
        return array

    def width(self, inst: Instruction) -> int:
        """A few elements that are going to be used one by one are kept as scalars."""
        apart = inst in self.taken_apart and inst.shape.size <= FEW
        return 1 if apart else self.f.target.lanes(inst.shape.dtype)

    def source(self, inst: Instruction) -> Source:
        if not is_small(inst.shape):
            return self.memory(inst)
        array = self.array(inst)
        copy = self.copies.get(array.tobytes())
        if inst.opcode == "constant" and inst.shape.size > 1:
            copy = Memory(self.f.symbol(self.f.unit.table(inst.literal)), inst.shape, fixed=True)
        return InRegisters(self.registers, array, inst.shape, copy)

    def memory(self, inst: Instruction) -> Memory:
        buffer = self.thunk.arrays[inst]
        fixed = buffer not in self.thunk.updated and not buffer.pool
        return Memory(self.addresses.of(buffer), inst.shape, fixed)

    def note_uses(self, instructions: Sequence[Instruction]) -> None:
        for inst in reversed(instructions):
            is_alias = inst.opcode == "reshape" and inst in self.taken_apart
            if is_alias or (inst.opcode == "slice" and inst.shape.size == 1):
                self.taken_apart.add(inst.operands[0])

    def run(self, instructions: Sequence[Instruction]) -> None:
        self.note_uses(instructions)
        for inst in instructions:
            if inst.opcode not in ("parameter", "constant", "tuple"):
                self.parts[inst] = self.compute(inst)

    def call(self, computation: Computation, arguments: Sequence[Array]) -> list[Array]:
        self.parts.update((p, [x]) for p, x in zip(computation.parameters, arguments, strict=True))
        self.run(computation.instructions)
        if rotation := self.thunk.rotations.get(computation):
            self.addresses.rotate(rotation)
        root = computation.root
        return [self.array(x) for x in (root.operands if root.opcode == "tuple" else [root])]

    def compute(self, inst: Instruction) -> list[Array]:
        kind, opcode = kind_of(inst), inst.opcode
        if opcode == "get-tuple-element":
            return [self.parts[inst.operands[0]][inst.attrs["index"]]]
        if opcode in ("loop", "case", "reduce", "dot"):
            parts: list[Array] = getattr(self, opcode)(inst)
            return parts
        if kind is Kind.UPDATE:
            return self.update(inst)
        if kind is Kind.WHOLE:
            return self.through_memory(inst)
        if not _is_held(inst.shape):
            return [_NOTHING]
        if opcode == "undefined":
            return [self.registers.constant(inst.shape.dtype, reference.evaluate(inst, []))]
        if kind is Kind.MOVEMENT and all(is_small(x.shape) for x in inst.operands):
            return [reference.evaluate(inst, [self.array(x) for x in inst.operands])]
        if not keeps_position(inst) or opcode == "reshape":
            return [self.look_up(inst)]
        width = min(self.f.target.lanes(x.shape.dtype) for x in (inst, *inst.operands))
        operands = [self.array(operand) for operand in inst.operands]
        return [
            self.registers.map(partial(emit_elementwise, inst), operands, width, OPS[opcode].cycles)
        ]

    def through_memory(self, inst: Instruction) -> list[Array]:
        """A call-out on small arrays."""
        assert self.call_out
        operands = [Memory(self.f.allocate(x.shape.bytes), x.shape) for x in inst.operands]
        results = [Memory(self.f.allocate(x.bytes), x) for _, x in inst.shape.leaves()]
        for at, (number, _) in overwritten_operands(inst).items():
            results[sum(at)] = operands[number]
        for memory, operand in zip(operands, inst.operands, strict=True):
            if _is_held(operand.shape):
                self.registers.store(memory, self.array(operand))
        self.call_out(inst, [memory.pointer for memory in operands + results])
        return [
            self.registers.load(x, self.f.target.lanes(x.shape.dtype))
            if _is_held(x.shape)
            else _NOTHING
            for x in results
        ]

    def look_up(self, inst: Instruction) -> Array:
        body = inst.called[0] if inst.opcode == "fusion" else None
        names = body.parameters if body else inst.operands
        e = Elements(self.f, dict(zip(names, map(self.source, inst.operands), strict=True)))
        dims = inst.shape.dims
        rows = rows_of(dims, self.width(inst))
        values = [e.at(body.root if body else inst, _index(dims, row)) for row in rows]
        return self.registers.array(dims, rows, values)

    def update(self, inst: Instruction) -> list[Array]:
        count = len(inst.shape.leaves())
        targets, rest = inst.operands[:count], inst.operands[count:]
        small = is_small(inst.shape)
        if small and inst.opcode != "scatter" and all(x.opcode == "constant" for x in rest[1:]):
            given = [self.array(targets[0]), self.array(rest[0]), *(x.literal for x in rest[1:])]
            return [reference.evaluate(inst, given)]
        if small:
            results = [Memory(self.f.allocate(x.shape.bytes), x.shape) for x in targets]
            for result, target in zip(results, targets, strict=True):
                self.registers.store(result, self.array(target))
        else:
            results = [self.memory(target) for target in targets]
        e, dims = Elements(self.f, {x: self.source(x) for x in rest}), iteration_dims(inst)
        width = lanes = self.f.target.lanes(targets[0].shape.dtype)
        if inst.opcode == "scatter":
            last = max((axis for axis, size in enumerate(dims) if size != 1), default=-1)
            lanes = width if last in windows_of(inst).window_axes else 1
        for row in rows_of(dims, lanes):
            emit_at(e, inst, _index(dims, row), results)
        return [self.registers.load(result, width) if small else _NOTHING for result in results]

    def reduce(self, inst: Instruction) -> list[Array]:
        count = len(inst.operands) // 2
        combine, axes = inst.attrs["to_apply"], inst.attrs["dimensions"]
        kept = other_axes(inst.operands[0].shape.rank, axes)
        dims = inst.shape.leaves()[0][1].dims
        rows = [
            self.array(x).transpose(*axes, *kept).reshape(-1, *dims) for x in inst.operands[:count]
        ]
        left_over = []
        while (length := len(rows[0])) > 1:
            half = length // 2
            left_over += [[x[-1:] for x in rows]] if length % 2 else []
            halves = [x[:half] for x in rows] + [x[half : 2 * half] for x in rows]
            rows = [np.broadcast_to(x, (half, *dims)) for x in self.call(combine, halves)]
        initial = inst.operands[count:]
        if initial[0].opcode != "constant" or not Combiner.of(combine).is_identity(
            initial[0].literal.item()
        ):
            left_over.append([self.array(x) for x in initial])
        for extra in left_over:
            rows = self.call(combine, extra + rows)
        return [np.broadcast_to(x, (1, *dims)).reshape(dims) for x in rows]

    def factors(self, inst: Instruction) -> tuple[Array, Array]:
        """A dot's two factors, with a row for each term and a column for each result."""
        (left, right), (lhs, rhs) = dot_sides(inst), map(self.array, inst.operands)
        batch = math.prod(lhs.shape[axis] for axis in left.batch)
        depth = math.prod(lhs.shape[axis] for axis in left.contracting)
        lhs = lhs.transpose(left.contracting + left.batch + left.free).reshape(depth, batch, -1, 1)
        rhs = rhs.transpose(right.contracting + right.batch + right.free).reshape(
            depth, batch, 1, -1
        )
        xs, ys = (x.reshape(depth, -1) for x in np.broadcast_arrays(lhs, rhs))
        return xs, ys

    def dot(self, inst: Instruction) -> list[Array]:
        xs, ys = self.factors(inst)
        depth, dtype, registers = len(xs), inst.shape.dtype, self.registers
        width, total = self.f.target.lanes(dtype), Combiner.sum(dtype)

        def product(x: Array, y: Array) -> Value:
            a, b = registers.pack(x.tolist()), registers.pack(y.tolist())
            if a.constant == 0 == b.constant:
                return a
            return a & b if dtype is PRED else a * b

        def along_depth(n: int) -> Value:
            whole = depth - depth % step
            terms = [
                product(xs[k : k + step, n], ys[k : k + step, n]) for k in range(0, whole, step)
            ]
            rest = [product(xs[k : k + 1, n], ys[k : k + 1, n]) for k in range(whole, depth)]
            return total.of_terms([*total.across_lanes([total.of_terms(terms)], step), *rest])

        step = min(width, power_below(depth))
        if inst.shape.size * FEW <= depth or inst.shape.size == 1:
            chunks = chunks_of(inst.shape.dims, 1)
            return [
                registers.array(inst.shape.dims, chunks, [along_depth(c.start) for c in chunks])
            ]
        chunks = chunks_of(inst.shape.dims, width)
        values = [
            total.of_terms([product(xs[k, c], ys[k, c]) for k in range(depth)]) for c in chunks
        ]
        return [registers.array(inst.shape.dims, chunks, values)]

    def layout(self, like: Sequence[Instruction]) -> Layout:
        return [chunks_of(x.shape.dims, self.width(x)) if _is_held(x.shape) else [] for x in like]

    def to_values(self, arrays: Sequence[Array], layout: Layout) -> list[Value]:
        pairs = zip(arrays, layout, strict=True)
        return [value for array, chunks in pairs for value in self.registers.packed(array, chunks)]

    def to_arrays(self, values: Values, layout: Layout, shape: Shape) -> list[Array]:
        rest = iter(values)
        return [
            self.registers.array(leaf.dims, chunks, [next(rest) for _ in chunks])
            if chunks
            else _NOTHING
            for chunks, leaf in zip(layout, shape.elements, strict=True)
        ]

    def loop(self, inst: Instruction) -> list[Array]:
        condition, body = inst.attrs["condition"], inst.attrs["body"]
        count = len(inst.shape.elements)
        given = [self.array(operand) for operand in inst.operands]
        self.note_uses(body.instructions)
        layout = self.layout(body.parameters[:count])

        def run(computation: Computation, state: Values) -> list[Array]:
            return self.call(computation, self.to_arrays(state, layout, inst.shape) + given[count:])

        def test(state: Values) -> Value:
            return self.registers.scalar(int(run(condition, state)[0]))

        def step(state: Values) -> list[Value]:
            return self.to_values(run(body, state), layout)

        state = self.to_values(given[:count], layout)
        trips = trip_count(inst)
        if trips and trips < 2**63 and not any(map(has_effect, condition.instructions)):
            with self.f.loop(0, trips, state) as loop:
                loop.state = step(loop.state)
            return self.to_arrays(loop.state, layout, inst.shape)
        return self.to_arrays(self.f.while_loop(state, test, step), layout, inst.shape)

    def case(self, inst: Instruction) -> list[Array]:
        selector, *given = (self.array(operand) for operand in inst.operands)
        layout = self.layout(inst.called[0].root.operands)

        def run(branch: Computation) -> list[Value]:
            return self.to_values(self.call(branch, given), layout)

        branches = [partial(run, branch) for branch in inst.called]
        results = self.f.switch(self.registers.scalar(int(selector)), branches)
        return self.to_arrays(results, layout, inst.shape)


def _index(dims: tuple[int, ...], row: range) -> Index:
    return Index(dims, Affine.each_lane(len(row)) + row.start)
