"""Makes the function of a reduction, a scatter or a sort into elementwise operations on scalars.

Kernels apply such a function in every lane. So each branch becomes a `select`, and each small
array becomes its elements. A function with more in it, such as a loop, is left to `stepwise`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from insitu import reference
from insitu.analysis.access import keeps_position
from insitu.analysis.registers import is_small
from insitu.hlo import Builder, Computation, HloError, Instruction, Kind, kind_of
from insitu.hlo.builder import build
from insitu.hlo.ir import with_callees
from insitu.hlo.shape import Array, other_axes
from insitu.passes.expand import stepwise
from insitu.passes.patterns import is_scalar_code
from insitu.passes.rewrite import Rewriter, Rules

MAX_UNROLLED_INSTRUCTIONS = 2000

# An array is a NumPy array of the scalar instructions that give its elements.
Arrays = Sequence[Array]


class _CannotUnroll(Exception):
    """Its argument is the instruction that is in the way."""


def _held(scalars: Sequence[Instruction], dims: Sequence[int] = ()) -> Array:
    return np.array(scalars, object).reshape(dims)


def _call(b: Builder, computation: Computation, arguments: Arrays) -> Arrays:
    values: dict[Instruction, Arrays] = {
        p: [x] for p, x in zip(computation.parameters, arguments, strict=True)
    }
    for inst in computation.instructions:
        if inst.opcode == "get-tuple-element":
            values[inst] = [values[inst.operands[0]][inst.attrs["index"]]]
        elif inst not in values:
            values[inst] = _elements(b, inst, [values[x][0] for x in inst.operands])
    return values[computation.root]


def _elements(b: Builder, inst: Instruction, given: Arrays) -> Arrays:
    kind, dims = kind_of(inst), inst.shape.dims
    if not is_small(inst.shape):
        raise _CannotUnroll(inst)
    if inst.opcode == "tuple":
        return given
    if inst.opcode in ("constant", "iota"):
        return [_held([b.constant(np.array(x)) for x in reference.evaluate(inst, []).flat], dims)]
    if kind is Kind.MOVEMENT:
        return [reference.evaluate(inst, given)]
    if keeps_position(inst):
        make = partial(b.op, inst.opcode, shape=inst.shape.with_dims(()), **inst.attrs)
        return [_held([make(*row) for row in np.broadcast(*given)], dims)]
    if inst.opcode == "case":
        return _every_branch(b, inst, given[0].item(), given[1:])
    if inst.opcode == "reduce":
        return _reduce(b, inst, given)
    raise _CannotUnroll(inst)


def _every_branch(b: Builder, inst: Instruction, selector: Instruction, given: Arrays) -> Arrays:
    *others, results = (_call(b, branch, given) for branch in inst.called)
    for number, values in enumerate(others):
        is_taken = selector
        if selector.shape.dtype.is_integer:
            is_taken = b.compare("EQ", selector, b.full(selector.shape, number))
        results = [
            _held([b.select(is_taken, *pair) for pair in np.broadcast(x, y)], x.shape)
            for x, y in zip(values, results, strict=True)
        ]
    return results


def _reduce(b: Builder, inst: Instruction, given: Arrays) -> Arrays:
    count, axes = len(given) // 2, inst.attrs["dimensions"]
    kept = other_axes(given[0].ndim, axes)
    inputs = [x.transpose(*kept, *axes) for x in given[:count]]
    results = [np.empty(inputs[0].shape[: len(kept)], object) for _ in inputs]
    for at in np.ndindex(results[0].shape):
        totals = given[count:]
        for terms in zip(*(x[*at, ...].flat for x in inputs), strict=True):
            if len(b.instructions) > MAX_UNROLLED_INSTRUCTIONS:  # Nested reductions multiply.
                raise _CannotUnroll(inst)
            totals = _call(b, inst.called[0], [*totals, *(_held([term]) for term in terms)])
        for result, total in zip(results, totals, strict=True):
            result[at] = total.item()
    return results


def _on_scalars(function: Computation) -> Computation:
    def body(b: Builder, parameters: Sequence[Instruction]) -> Instruction:
        results = _call(b, function, [_held([parameter]) for parameter in parameters])
        return b.result(function.root, [x.item() for x in results])

    shapes = [parameter.shape for parameter in function.parameters]
    return build(shapes, body, function.name, function.root.origin)


def make_elementwise(b: Rewriter, inst: Instruction) -> Instruction | None:
    if all(map(is_scalar_code, inst.called)):
        return None
    try:
        attrs = with_callees(inst.attrs, lambda x: x if is_scalar_code(x) else _on_scalars(x))
    except _CannotUnroll as obstacle:
        if inst.opcode == "sort":
            raise HloError(obstacle.args[0], "is not supported in a sort's comparison") from None
        fold = stepwise.FOLDS.get(inst.opcode)  # A select-and-scatter becomes two of these.
        return b.result(inst, fold(b, inst)) if fold else None
    return b.amended(inst, inst.operands, **attrs)


RULES: Rules = {
    name: [make_elementwise] for name in (*stepwise.FOLDS, "select-and-scatter", "sort")
}
