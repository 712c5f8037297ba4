"""Checks that a module is well formed and well typed."""

from __future__ import annotations

import math
from typing import NamedTuple

from insitu.errors import Error
from insitu.hlo.infer.checks import require
from insitu.hlo.ir import Computation, HloError, Instruction, Module
from insitu.hlo.ops import AMONG_DEVICES, MANY, OPS, TAKE_DECLARED_SHAPE, Kind, overwritten_operands
from insitu.hlo.shape import Shape, ShapeIndex
from insitu.hlo.spellings import COMPUTATION_ATTRIBUTES, COMPUTATION_LIST_ATTRIBUTES

MAX_NESTING = 48  # of loops, branches and the functions of reductions
MAX_CALL_DEPTH = 160  # of those and calls together
MAX_INSTRUCTIONS = 4_000_000  # once every call is inlined
MAX_ARRAY_BYTES = 1 << 46
_MAY_CALL = ("custom-call", *AMONG_DEVICES)
_CALLING = COMPUTATION_ATTRIBUTES | COMPUTATION_LIST_ATTRIBUTES


class _Extent(NamedTuple):
    """Of a computation, with all that it calls."""

    nesting: int
    call_depth: int
    instructions: int


def verify(module: Module) -> None:
    """Raise an `Error` for the first fault found."""
    extents: dict[Computation, _Extent] = {}
    sized: set[int] = set()
    for computation in module.computations:
        _verify_order(computation)
        for inst in computation.instructions:
            if id(inst.shape) not in sized:
                sized.add(id(inst.shape))
                _verify_size(inst)
            _verify_instruction(inst)
        extents[computation] = _extent(computation, extents)
    entry = module.entry
    if fault := _alias_fault(entry.root.shape, entry.parameters, module.aliases):
        raise Error(f"input_output_alias of module {module.name}: {fault}")


def _extent(computation: Computation, known: dict[Computation, _Extent]) -> _Extent:
    nesting, depth, count = 0, 0, len(computation.instructions)
    for inst in computation.instructions:
        for callee in inst.called:
            inner = known[callee]
            nesting = max(nesting, inner.nesting + (inst.opcode not in ("call", "fusion")))
            depth, count = max(depth, inner.call_depth + 1), count + inner.instructions
            if nesting > MAX_NESTING:
                raise HloError(inst, f"loops and branches are nested more than {MAX_NESTING} deep")
            if depth > MAX_CALL_DEPTH:
                raise HloError(inst, f"calls are nested more than {MAX_CALL_DEPTH} deep")
    if count > MAX_INSTRUCTIONS:
        message = f"{computation} has more than {MAX_INSTRUCTIONS:,} instructions, with its calls"
        raise HloError(computation.root, message)
    return _Extent(nesting, depth, count)


def _verify_size(inst: Instruction) -> None:
    """An empty array counts as if its empty dimensions were 1, which bounds its strides too."""
    for _, leaf in inst.shape.leaves():
        if math.prod(filter(None, leaf.dims)) * leaf.dtype.bytes > MAX_ARRAY_BYTES:
            raise HloError(inst, f"{leaf} is larger than {MAX_ARRAY_BYTES:,} bytes")


def _verify_order(computation: Computation) -> None:
    for number, parameter in enumerate(computation.parameters):
        if parameter.attrs["number"] != number:
            raise HloError(parameter, f"expected parameter({number}) in {computation}")
    defined: set[Instruction] = set()
    for inst in computation.instructions:
        for earlier in (*inst.operands, *inst.control_predecessors):
            if earlier not in defined:
                raise HloError(inst, f"%{earlier.name} is not defined before it in {computation}")
        defined.add(inst)
    for inst in (*computation.parameters, computation.root):
        require(inst, inst in defined, "is missing from its computation")


def result_shape(inst: Instruction) -> Shape:
    """Check an instruction's operands and attributes, and give the shape that they imply."""
    op = OPS[inst.opcode]
    if len(inst.operands) not in op.arity:
        wanted = f"{'at least ' * (op.arity.stop == MANY)}{op.arity.start}"
        raise HloError(inst, f"takes {wanted} operands, found {len(inst.operands)}")
    for name in op.required:
        if name not in inst.attrs:
            raise HloError(inst, f"needs the attribute {name}")
    if inst.called and op.kind is not Kind.CONTROL and inst.opcode not in _MAY_CALL:
        named = [key for key in inst.attrs if key in _CALLING and key not in op.required]
        require(inst, not named, f"takes no {' or '.join(named)}")
    if op.arrays_only:
        for operand in inst.operands:
            if not operand.shape.dtype.bits:
                raise HloError(inst, f"takes arrays, but %{operand.name} is {operand.shape}")
        if not inst.shape.dtype.bits and inst.opcode in TAKE_DECLARED_SHAPE:
            raise HloError(inst, "must give an array")
    return op.infer(inst)


def _verify_instruction(inst: Instruction) -> None:
    expected = result_shape(inst)
    if inst.shape is not expected and inst.shape != expected:
        raise HloError(inst, f"the result is declared as {inst.shape}, but is {expected}")
    if "output_to_operand_aliasing" in inst.attrs:
        fault = _alias_fault(inst.shape, inst.operands, overwritten_operands(inst))
        require(inst, not fault, f"output_to_operand_aliasing: {fault}")


def _alias_fault(
    result: Shape, inputs: list[Instruction], aliases: dict[ShapeIndex, tuple[int, ShapeIndex]]
) -> str | None:
    if len(set(aliases.values())) != len(aliases):
        return "two outputs reuse one input"
    outputs = dict(result.leaves())
    for output, (number, index) in aliases.items():
        given = dict(inputs[number].shape.leaves()) if number < len(inputs) else {}
        if output not in outputs or index not in given:
            return f"there is no output {list(output)}, or no array {list(index)} in input {number}"
        if outputs[output].bytes != given[index].bytes:
            return f"{outputs[output]} and {given[index]} differ in size"
    return None
