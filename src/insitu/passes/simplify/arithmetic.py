"""Identities of elementwise operations."""

from __future__ import annotations

from insitu.analysis.access import keeps_position
from insitu.analysis.combiners import neutral_number, right_neutral_number
from insitu.hlo import OPS, Instruction, Kind
from insitu.hlo.shape import PRED
from insitu.passes.patterns import splat_value
from insitu.passes.rewrite import Rewriter, Rules, merge_rules


def constant_last(b: Rewriter, inst: Instruction) -> Instruction | None:
    x, y = inst.operands
    swap = splat_value(x) is not None and splat_value(y) is None
    return b.clone(inst, [y, x]) if swap else None


def broadcast_last(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Compute each distinct element once."""
    if any(o.opcode != "broadcast" for o in inst.operands) or not keeps_position(inst):
        return None
    spreads = {o.attrs["dimensions"] for o in inst.operands} - {()}
    if len(spreads) > 1:
        return None
    axes = spreads.pop() if spreads else ()
    dims = [inst.shape.dims[axis] for axis in axes]
    sources = [o.operands[0] for o in inst.operands]
    operands = [x if x.shape.rank else b.broadcast(x, dims) for x in sources]
    result = b.op(inst.opcode, *operands, shape=inst.shape.with_dims(dims), **inst.attrs)
    return b.broadcast(result, inst.shape.dims, axes)


def scalar_first(b: Rewriter, inst: Instruction) -> Instruction | None:
    """One-element arrays are computed as scalars, so that rules need not look through reshapes."""
    if inst.shape.size != 1 or not inst.shape.rank or not keeps_position(inst):
        return None
    operands = [b.reshape(operand, ()) for operand in inst.operands]
    result = b.op(inst.opcode, *operands, shape=inst.shape.with_dims(()), **inst.attrs)
    return b.reshape(result, inst.shape.dims)


def neutral_operand(_: Rewriter, inst: Instruction) -> Instruction | None:
    """As in XLA, x + 0 is x, though for -0.0 the sum would be +0.0."""
    x, y = inst.operands
    value, dtype = splat_value(y), inst.shape.dtype
    if x is y and inst.opcode in ("and", "or", "maximum", "minimum"):
        return x
    if value is None or dtype.kind == "complex":
        return None
    if value == right_neutral_number(inst.opcode, dtype):
        return x
    dual = {"and": "or", "or": "and"}.get(inst.opcode)
    return y if dual and value == neutral_number(dual, dtype) else None


def redundant_bound(b: Rewriter, inst: Instruction) -> Instruction | None:
    if not inst.shape.dtype.is_integer:
        return None
    for low, high in (inst.operands, inst.operands[::-1]):
        if b.ranges.of(low)[1] <= b.ranges.of(high)[0]:
            return high if inst.opcode == "maximum" else low
    return None


def merge_offsets(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Integer x - c is x + -c, and (x + c) + d is x + (c + d)."""
    x, y = inst.operands
    if not inst.shape.dtype.is_integer or splat_value(y) is None:
        return None
    if inst.opcode == "subtract":
        return b.op("add", x, b.op("negate", y))
    if x.opcode == "add" and splat_value(x.operands[1]) is not None:
        return b.op("add", x.operands[0], b.op("add", x.operands[1], y))
    return None


def settled_select(b: Rewriter, inst: Instruction) -> Instruction | None:
    test, x, y = inst.operands
    if x is y:
        return x
    if (value := splat_value(test)) is not None:
        return x if value else y
    if test.opcode == "not":
        return b.op("select", test.operands[0], y, x)
    if test.opcode == "broadcast" and test.operands[0].opcode == "not":
        return b.op("select", b.clone(test, test.operands[0].operands), y, x)
    return b.select(test, x, y) if test.shape.rank != x.shape.rank else None


def repeated_select(b: Rewriter, inst: Instruction) -> Instruction | None:
    test, *sides = inst.operands
    known = [
        x.operands[n] if x.opcode == "select" and x.operands[0] is test else x
        for n, x in enumerate(sides, 1)
    ]
    return None if known == sides else b.op("select", test, *known)


def shares_of_a_select(b: Rewriter, inst: Instruction) -> Instruction | None:
    """select(p, x, 0) + select(p, 0, y), as in the gradient of a select, is select(p, x, y)."""
    for first, second in (inst.operands, inst.operands[::-1]):
        if first.opcode == second.opcode == "select" and first.operands[0] is second.operands[0]:
            if splat_value(first.operands[2]) == 0 == splat_value(second.operands[1]):
                return b.op("select", *first.operands[:2], second.operands[2])
    return None


def predicate_as_number(b: Rewriter, inst: Instruction) -> Instruction | None:
    """JAX turns a predicate into an integer to index with it, and often straight back."""
    x, y = inst.operands
    test = x.operands[0] if x.opcode == "convert" and x.shape.dtype.is_integer else x
    value, direction = splat_value(y), inst.attrs["direction"]
    if test.shape.dtype is not PRED or value not in (0, 1):
        return None
    if direction in (("GT", "NE"), ("GE", "EQ"))[value]:
        return test
    return b.op("not", test) if direction in (("LE", "EQ"), ("LT", "NE"))[value] else None


def same_type(b: Rewriter, inst: Instruction) -> Instruction | None:
    (x,) = inst.operands
    if x.shape == inst.shape:
        return x
    from_predicate = x.opcode == "convert" and x.operands[0].shape.dtype.kind == "pred"
    if inst.opcode == "convert" and from_predicate and x.shape.dtype.is_integer:
        return b.convert(x.operands[0], inst.shape.dtype)
    return None


def undone(_: Rewriter, inst: Instruction) -> Instruction | None:
    (x,) = inst.operands
    return x.operands[0] if x.opcode == inst.opcode else None


def clamp_as_bounds(b: Rewriter, inst: Instruction) -> Instruction:
    low, x, high = (o if o.shape.rank else b.broadcast(o, inst.shape.dims) for o in inst.operands)
    return b.op("minimum", b.op("maximum", x, low), high)


_BINARY = [n for n, op in OPS.items() if op.kind is Kind.ELEMENTWISE and list(op.arity) == [2]]

RULES: Rules = merge_rules(
    {name: [constant_last] for name, op in OPS.items() if op.commutative},
    {name: [neutral_operand] for name in _BINARY},
    {
        "add": [merge_offsets, shares_of_a_select],
        "subtract": [merge_offsets],
        "maximum": [redundant_bound],
        "minimum": [redundant_bound],
        "select": [settled_select, repeated_select],
        "compare": [predicate_as_number],
        "convert": [same_type],
        "bitcast-convert": [same_type],
        "not": [undone],
        "negate": [undone],
        "clamp": [clamp_as_bounds],
    },
    {n: [scalar_first, broadcast_last] for n, op in OPS.items() if op.kind is Kind.ELEMENTWISE},
)
