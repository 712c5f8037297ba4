"""The body of a kernel: what it does at one index. A target puts its loops or threads around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from insitu.analysis.access import common_dims, outputs_of, visited_dims
from insitu.analysis.registers import written_parts
from insitu.codegen.elemental import Elements
from insitu.codegen.elementwise import apply_scalar_code
from insitu.codegen.folds import reduce_together
from insitu.codegen.index import Affine, Index
from insitu.codegen.memory import Memory
from insitu.codegen.places import written_place
from insitu.codegen.values import Value
from insitu.hlo import Instruction
from insitu.hlo.indexing import scatter_operands, windows_of
from insitu.hlo.ir import reachable
from insitu.hlo.ops import writes_slice
from insitu.hlo.shape import PRED, S64, U64, Dims

Outputs = dict[Instruction, Memory]


def iteration_dims(root: Instruction) -> Dims:
    """The indices that a kernel visits: those of its result, or of the part that it updates."""
    if root.opcode != "tuple":
        return visited_dims(root)
    if reductions := row_reductions(root):
        return reductions[0].shape.dims
    return _common_dims(root.operands)


def row_reductions(root: Instruction) -> list[Instruction]:
    """Those of a kernel with several results. It visits one of their rows at each index."""
    found = reachable(root.operands if root.opcode == "tuple" else [])
    return [inst for inst in found if inst.opcode == "reduce"]


def _common_dims(outputs: Sequence[Instruction]) -> Dims:
    dims = common_dims(map(visited_dims, outputs))
    assert dims is not None
    return dims


def independent_axes(root: Instruction) -> Dims:
    """The axes along which no two indices write the same element, so lanes or threads may split."""
    every = tuple(range(len(iteration_dims(root))))
    if root.opcode != "scatter":
        return every
    w = windows_of(root)
    windows = zip(w.window_axes, w.spanned_axes, strict=True)
    batches = zip(w.batch_axes, w.indices_axes, strict=True)
    unshifted = [axis for axis, spanned in windows if spanned not in w.start_axes]
    return tuple(sorted(unshifted + [axis for axis, n in batches if n in w.indices_batching]))


def emit_at(e: Elements, root: Instruction, index: Index, results: Sequence[Memory]) -> None:
    """Compute and store what belongs at an index. A scatter's lanes must share one window."""
    if root.opcode == "scatter":
        inside, place = scatter_place(e, root, index)
        updates = [e.at(update, index) for update in written_parts(root)]

        def combine() -> None:
            old = [result.load(place) for result in results]
            new = apply_scalar_code(root.attrs["to_apply"], old + updates)
            for result, value in zip(results, new, strict=True):
                result.store(place, value)

        e.f.when(inside, combine)
    elif root.opcode != "tuple" and root.shape.is_tuple:
        for result, value in zip(results, e.parts_at(root, index), strict=True):
            result.store(index.linear, value)
    else:
        outputs = dict(zip(outputs_of(root), results, strict=True))
        if reductions := row_reductions(root):
            outputs = reduce_row(e, reductions, index, outputs)
        store_outputs(e, outputs, index)


def store_outputs(e: Elements, outputs: Outputs, index: Index) -> None:
    """Every load comes first, because a result may lie over an operand."""
    stores = []
    for output, result in outputs.items():
        place = index.reshaped(visited_dims(output))
        if writes_slice(output):
            value = e.at(output.operands[1], place)
            place = written_place(e, output, place)
        else:
            value = e.at(output, place)
        stores.append((result, place.linear, value))
    for result, at, value in stores:
        result.store(at, value)


def reduce_row(
    e: Elements, reductions: list[Instruction], index: Index, outputs: Outputs
) -> Outputs:
    """Store the row's part of the outputs that are as long as it. Returns the others."""
    inputs = [reduction.operands[0] for reduction in reductions]
    size = inputs[0].shape.size
    along = {x: result for x, result in outputs.items() if math.prod(visited_dims(x)) == size}
    dims = _common_dims([*inputs, *along])
    first = next(n for n in range(len(dims)) if math.prod(dims[:n]) == reductions[0].shape.size)

    def term(place: Index) -> list[Value]:
        values = [e.at(x, place.reshaped(x.shape.dims)) for x in inputs]
        store_outputs(e, along, place)
        return values

    axes, row = tuple(range(first, len(dims))), index.reshaped(dims[:first])
    totals = reduce_together(e, reductions, dims, axes, row, term, [*inputs, *along])
    for reduction, total in zip(reductions, totals, strict=True):
        e.provide(reduction, index, total)
    return {x: result for x, result in outputs.items() if x not in along}


def scatter_place(e: Elements, inst: Instruction, index: Index) -> tuple[Value, Affine]:
    """Whether an update's window fits in the target, and if so where the element goes."""
    (targets, indices, _), w = scatter_operands(inst), windows_of(inst)
    dims, sizes = targets[0].shape.dims, w.sizes(index.dims)
    given, tests = index.axes(e.f), [e.f.constant(PRED, True)]
    box = dict(zip(w.indices_axes, (given[axis] for axis in w.batch_axes), strict=True))
    at = dict(zip(w.spanned_axes, (given[axis] for axis in w.window_axes), strict=True))
    at |= zip(w.operand_batching, map(box.__getitem__, w.indices_batching), strict=True)
    for component, axis in enumerate(w.start_axes):
        place = (box.get(n, Affine(component)) for n in range(w.indices_rank))
        start = e.at(indices, Index.at(indices.shape.dims, place)).resize(S64)
        tests.append(start.bitcast(U64) <= dims[axis] - sizes[axis])
        at[axis] = at.get(axis, Affine()) + Affine.of(start, dims[axis] - sizes[axis])
    axes = (at.get(axis, Affine()) for axis in range(len(dims)))
    return reduce(Value.__and__, tests[1:] or tests), Index.at(dims, axes).linear
