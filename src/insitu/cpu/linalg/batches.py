"""Many tiny matrices at once, one in each lane.

It runs the straight-line HLO of a single matrix, with a vector in place of each element.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce

import numpy as np

from insitu.codegen.elementwise import apply_scalar_code, emit_elementwise
from insitu.codegen.function import Function
from insitu.codegen.values import Value
from insitu.cpu.lanes import resized, transposed
from insitu.cpu.launch import Share, Site, launch
from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.lapack import LapackCall
from insitu.hlo.shape import PRED, Dims
from insitu.passes.expand.linear_algebra import inline

MAX_ORDER, MAX_ELEMENTS = 6, 48  # of the matrix, and of any operand's part for it
MIN_BATCH = 4


def runs_across_lanes(inst: Instruction, call: LapackCall) -> bool:
    count = math.prod(call.batch)
    if call.is_transposed or not call.dtype.is_float or call.routine not in inline.ROUTINES:
        return False
    is_tiny = all(0 < x.shape.size <= MAX_ELEMENTS * count for x in inst.operands)
    return count >= MIN_BATCH and is_tiny and max(inst.operands[0].shape.dims[-2:]) <= MAX_ORDER


def emit_across_lanes(site: Site, call: LapackCall) -> None:
    b, count, lanes = Builder(), math.prod(call.batch), site.f.target.lanes(call.dtype)
    shapes = (x.shape for x in site.instruction.operands)
    given = [b.parameter(x.with_dims(x.dims[len(call.batch) :])) for x in shapes]
    results = inline.ROUTINES[call.routine](b, call, *given)

    def kernel(share: Share) -> None:
        with share.f.loop(share.begin, share.end, trips=share.units) as each:
            # The last lanes may repeat a matrix. Every load comes before any store.
            members = [(each.index * lanes + n).minimum(count - 1) for n in range(lanes)]
            pairs = zip(given, share.arguments, strict=False)
            element = _evaluator(share.f, {x: _load(p, x.shape, members) for x, p in pairs})
            for x, pointer in zip(results, share.arguments[len(given) :], strict=True):
                values = [element(x, at).spread(lanes) for at in np.ndindex(x.shape.dims)]
                _store(pointer, x.shape, members, values)

    launch(site.f, [*site.operands, *site.results], -(-count // lanes), kernel)


def _load(array: Value, shape: Shape, members: Sequence[Value]) -> list[Value]:
    vectors, lanes = [], len(members)
    for first in range(0, shape.size, lanes):
        starts = (array.offset(n * shape.size + first, shape.dtype) for n in members)
        count = min(lanes, shape.size - first)
        rows = [resized(array.f.load(start, shape.dtype, count), lanes) for start in starts]
        vectors += [transposed(rows, n) for n in range(count)]
    return vectors


def _store(array: Value, shape: Shape, members: Sequence[Value], vectors: list[Value]) -> None:
    lanes = len(members)
    for first in range(0, shape.size, lanes):
        count = min(lanes, shape.size - first)
        square = [vectors[first + n % count] for n in range(lanes)]
        for n, member in enumerate(members):
            start = array.offset(member * shape.size + first, shape.dtype)
            array.f.store(start, transposed(square, n).first_lanes(count))


def _evaluator(
    f: Function, given: dict[Instruction, list[Value]]
) -> Callable[[Instruction, Dims], Value]:
    """Only the elements that are asked for are computed, and masks of places are settled here."""

    @cache
    def element(inst: Instruction, at: Dims) -> Value:
        opcode, attrs, dims = inst.opcode, inst.attrs, inst.shape.dims
        if opcode in ("constant", "iota"):
            return f.constant(inst.shape.dtype, at[attrs["iota_dimension"]] if at else inst.literal)
        if opcode == "parameter":
            return given[inst][int(np.ravel_multi_index(at, dims))]
        if source := _source(inst, at):
            return element(*source)
        if opcode == "reduce":
            (x, initial), (axis,) = inst.operands, attrs["dimensions"]
            terms = (element(x, (*at[:axis], n, *at[axis:])) for n in range(x.shape.dims[axis]))
            combine = attrs["to_apply"]
            return reduce(
                lambda *xs: apply_scalar_code(combine, xs)[0], terms, element(initial, ())
            )
        if opcode == "select" and (test := element(inst.operands[0], at).constant) is not None:
            return element(inst.operands[1 if test else 2], at)
        operands = [element(x, at) for x in inst.operands]
        if opcode == "compare" and all(isinstance(x.constant, int) for x in operands):
            return f.constant(PRED, _TESTS[attrs["direction"]](*(x.constant for x in operands)))
        return emit_elementwise(inst, operands)

    return element


_TESTS = {"EQ": operator.eq, "GT": operator.gt, "GE": operator.ge}


def _source(inst: Instruction, at: Dims) -> tuple[Instruction, Dims] | None:
    """Where an element comes from, if the instruction only moves it."""
    x, axes = inst.operands[0], inst.attrs.get("dimensions", ())
    match inst.opcode:
        case "reshape":
            position = np.arange(x.shape.size).reshape(inst.shape.dims)[at]
            return x, list(np.ndindex(x.shape.dims))[position]
        case "broadcast":
            return x, tuple(at[axis] for axis in axes)
        case "transpose":
            return x, tuple(at[axes.index(axis)] for axis in range(len(at)))
        case "slice":
            return x, tuple(r.start + n for r, n in zip(inst.attrs["slice"], at, strict=True))
        case "concatenate":
            (axis,) = axes
            x, n = [(x, n) for x in inst.operands for n in range(x.shape.dims[axis])][at[axis]]
            return x, (*at[:axis], n, *at[axis + 1 :])
    return None
