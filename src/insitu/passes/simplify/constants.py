"""Computes what is known in advance, and removes empty arrays."""

from __future__ import annotations

import numpy as np

from insitu import reference
from insitu.analysis.registers import is_small
from insitu.hlo import OPS, Instruction, Kind
from insitu.hlo.ops import FUNCTION_CYCLES
from insitu.hlo.shape import Array
from insitu.passes.rewrite import Rewriter, Rules

FOLDED_ELEMENTS = 1024


def known_value(inst: Instruction) -> Array | None:
    if inst.shape.size > FOLDED_ELEMENTS:
        return None
    if inst.opcode == "constant":
        return inst.literal
    if inst.opcode in ("broadcast", "iota") and all(o.opcode == "constant" for o in inst.operands):
        value: Array = reference.evaluate(inst, [operand.literal for operand in inst.operands])
        return value
    return None


def fold_exact(b: Rewriter, inst: Instruction) -> Instruction | None:
    """What gives the same bits here as in a kernel, which may compute it too."""
    is_function = inst.shape.dtype.is_float and OPS[inst.opcode].cycles >= FUNCTION_CYCLES
    return None if is_function or "contraction" in inst.attrs else fold(b, inst)


def fold(b: Rewriter, inst: Instruction) -> Instruction | None:
    if inst.shape.is_tuple or inst.shape.size > FOLDED_ELEMENTS:
        return None
    interval = b.ranges.known.get(inst)
    if interval and interval[0] == interval[1]:
        return b.full(inst.shape, interval[0])
    if not inst.operands or not all(o.opcode in _KNOWABLE for o in inst.operands):
        return None
    values = [known_value(operand) for operand in inst.operands]
    if any(value is None for value in values) or not reference.can_evaluate(inst):
        return None
    return b.constant(np.array(reference.evaluate(inst, values), order="C"))


def splat_constant(b: Rewriter, inst: Instruction) -> Instruction | None:
    """An array of equal elements has one spelling, the broadcast of a scalar."""
    if inst.shape.size < 2:
        return None
    flat = np.ascontiguousarray(inst.literal).reshape(-1)
    bits = flat.view(np.uint8).reshape(len(flat), -1)
    if (bits[-1] != bits[0]).any() or (bits != bits[0]).any():
        return None
    return b.broadcast(b.constant(flat[0, ...].copy()), inst.shape.dims)


def small_iota(b: Rewriter, inst: Instruction) -> Instruction | None:
    return b.constant(np.array(reference.evaluate(inst, []))) if is_small(inst.shape) else None


def drop_empty(b: Rewriter, inst: Instruction) -> Instruction | None:
    """After this no instruction that does work has an empty operand or result."""
    # An empty list of indices can still name windows: each of them starts at zero.
    data = inst.operands[:1] if inst.opcode == "gather" else inst.operands
    data = [data[0], data[-1]] if inst.opcode == "scatter" else data
    if (inst.shape.elements or [inst.shape])[0].size and all(x.shape.size for x in data):
        return None
    results = [leaf for _, leaf in inst.shape.leaves()]
    if inst.opcode == "concatenate" and inst.shape.size:
        return b.clone(inst, [operand for operand in inst.operands if operand.shape.size])
    if not results[0].size:
        values = [b.constant(np.zeros(leaf.dims, leaf.dtype.numpy)) for leaf in results]
    elif OPS[inst.opcode].kind is Kind.UPDATE:
        values = inst.operands[: len(results)]
    elif inst.opcode in ("pad", "reduce", "reduce-window"):
        values = [b.broadcast(x, results[0].dims) for x in inst.operands[len(results) :]]
    else:
        values = [b.full(leaf, 0) for leaf in results]
    return b.op("tuple", *values) if inst.shape.is_tuple else values[0]


_KNOWABLE = ("constant", "broadcast", "iota")
_WORK = [name for name, op in OPS.items() if op.arrays_only and not op.effect]

RULES: Rules = {
    **{name: [drop_empty, fold_exact] for name in [*_WORK, "select"] if name != "undefined"},
    "broadcast": [drop_empty],
    "iota": [drop_empty, small_iota],
    "constant": [splat_constant],
}
FUNCTIONS: Rules = {name: [fold] for name in _WORK if OPS[name].cycles >= FUNCTION_CYCLES}
