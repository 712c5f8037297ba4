"""Reads and writes at computed places. Gathers and scatters of one window become slices."""

from __future__ import annotations

import math
from functools import reduce

from insitu.analysis.access import is_uniform, keeps_position, window_of
from insitu.analysis.cost import cycles_per_vector
from insitu.analysis.registers import is_small, vectors_in
from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.hlo.attributes import Range
from insitu.hlo.indexing import Windows, scatter_operands, windows_of
from insitu.hlo.ops import writes_slice
from insitu.hlo.shape import DTYPES, S32, S64, Dims, array_shape
from insitu.passes.patterns import is_scalar_code, map_scalars, real_axes, without_ones
from insitu.passes.rewrite import Rewriter, Rules

MAX_GENERATING_DEPTH = 4
MAX_MASKED_VECTORS = 32


def _only_start(b: Rewriter, w: Windows, indices: Instruction) -> list[Instruction] | None:
    """Where the window starts, if there is just one."""
    if math.prod(indices.shape.dims[axis] for axis in w.indices_axes) != 1:
        return None
    vector = b.reshape(indices, [indices.shape.size])
    starts = [b.index(0)] * w.operand_rank
    for n, axis in enumerate(w.start_axes):
        starts[axis] = b.reshape(b.slice_axis(vector, 0, n, n + 1), ())
    return starts


def gather_one_window(b: Rewriter, inst: Instruction) -> Instruction | None:
    x, indices = inst.operands
    starts = _only_start(b, windows_of(inst), indices)
    if starts is None:
        return None
    return b.reshape(b.dynamic_slice(x, starts, inst.attrs["slice_sizes"]), inst.shape.dims)


def scatter_one_window(b: Rewriter, inst: Instruction) -> Instruction | None:
    (targets, indices, updates), w = scatter_operands(inst), windows_of(inst)
    combine = inst.attrs["to_apply"]
    starts = _only_start(b, w, indices) if is_scalar_code(combine) else None
    if starts is None:
        return None
    sizes = w.sizes(updates[0].shape.dims)
    old = [b.dynamic_slice(target, starts, sizes) for target in targets]
    new = map_scalars(b, combine, old + [b.reshape(update, sizes) for update in updates])
    fits = _fits(b, starts, sizes, targets[0].shape.dims)  # A window that does not is dropped.
    results = [
        b.with_slice(target, b.select(fits, after, before), *starts)
        for target, before, after in zip(targets, old, new, strict=True)
    ]
    return b.op("tuple", *results) if inst.shape.is_tuple else results[0]


def small_scatter_as_selects(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A few elements of a small array change under masks, so that it stays in registers."""
    (targets, indices, updates), w = scatter_operands(inst), windows_of(inst)
    dims, count, combine = targets[0].shape.dims, updates[0].shape.size, inst.attrs["to_apply"]
    if not is_small(inst.shape) or w.operand_batching or not is_scalar_code(combine):
        return None
    cost = cycles_per_vector(combine.instructions)
    if not 0 < count * max(cost, 1) * vectors_in(targets[0].shape) <= MAX_MASKED_VECTORS:
        return None
    if set(w.sizes(updates[0].shape.dims)) != {1} or len(w.start_axes) != len(dims):
        return None
    if count == 1 and indices.opcode == "constant":  # A known place needs no mask.
        return None
    if w.vector_axis < w.indices_rank:
        indices = b.transpose(indices, (*w.indices_axes, w.vector_axis))
    dtype = indices.shape.dtype if indices.shape.dtype.bits >= 32 else S32

    def spread(x: Instruction, n: int) -> Instruction:
        element = b.slice_axis(b.reshape(x, [x.shape.size]), 0, n, n + 1)
        return b.broadcast(b.reshape(element, ()), dims)

    starts = b.convert(indices, dtype)
    for n in range(count):
        masks = [
            b.compare("EQ", b.iota(array_shape(dtype, dims), axis), spread(starts, place))
            for place, axis in enumerate(w.start_axes, n * len(dims))
        ]
        mask = reduce(lambda x, y: b.op("and", x, y), masks)
        new = map_scalars(b, combine, [*targets, *(spread(update, n) for update in updates)])
        targets = [b.select(mask, *pair) for pair in zip(new, targets, strict=True)]
    return b.op("tuple", *targets) if inst.shape.is_tuple else targets[0]


def _fits(b: Rewriter, starts: list[Instruction], sizes: Dims, dims: Dims) -> Instruction:
    tests = [b.compare("EQ", b.index(0), b.index(0))]
    for start, size, limit in zip(starts, sizes, dims, strict=True):
        if start.shape.dtype.limits[1] < limit - size:
            start = b.convert(start, S64)
        if b.ranges.of(start)[0] < 0:  # As an unsigned number, a negative start is too large.
            start = b.convert(start, DTYPES[f"u{start.shape.dtype.bits}"])
        tests.append(b.compare("LE", start, b.full(start.shape, limit - size)))
    return reduce(lambda x, y: b.op("and", x, y), tests)


def known_slice(b: Rewriter, inst: Instruction) -> Instruction | None:
    (x, *given), window = inst.operands, window_of(inst)
    assert window
    starts, sizes = window
    known = [start for start in starts if isinstance(start, int)]
    if len(known) == len(starts):
        ranges = (Range(start, start + size) for start, size in zip(known, sizes, strict=True))
        return b.op("slice", x, slice=tuple(ranges))
    if x.opcode == "broadcast":
        axes = x.attrs["dimensions"]
        part = b.dynamic_slice(x.operands[0], [given[a] for a in axes], (sizes[a] for a in axes))
        return b.broadcast(part, sizes, axes)
    return None


def _is_generated(x: Instruction, depth: int) -> bool:
    """Whether a large array is a cheap function of its indices, such as a grid of times."""
    if x.opcode == "iota" or is_uniform(x):
        return not is_small(x.shape)
    is_cheap = kind_of(x) is Kind.ELEMENTWISE and keeps_position(x) and OPS[x.opcode].cycles == 1
    return is_cheap and depth > 0 and all(_is_generated(o, depth - 1) for o in x.operands)


def generated_element(b: Rewriter, inst: Instruction) -> Instruction | None:
    (x, *starts), sizes = inst.operands, inst.shape.dims
    if inst.shape.size != 1 or not _is_generated(x, MAX_GENERATING_DEPTH):
        return None
    if x.opcode != "iota":
        parts = [b.dynamic_slice(operand, starts, sizes) for operand in x.operands]
        return b.op(x.opcode, *parts, shape=x.shape.with_dims(sizes), **x.attrs)
    axis = x.attrs["iota_dimension"]
    return b.reshape(b.convert(_clamped(b, starts[axis], x.shape.dims[axis]), x.shape.dtype), sizes)


def _clamped(b: Rewriter, start: Instruction, size: int) -> Instruction:
    last = b.full(start.shape, min(size - 1, start.shape.dtype.limits[1]))
    return b.op("clamp", b.full(start.shape, 0), start, last)


def slice_just_written(_: Rewriter, inst: Instruction) -> Instruction | None:
    x = inst.operands[0]
    same = writes_slice(x) and window_of(x) == window_of(inst)
    return x.operands[1] if same else None


def trivial_update(b: Rewriter, inst: Instruction) -> Instruction | None:
    target, update, *starts = inst.operands
    if update.shape == target.shape:
        return update
    window = window_of(inst)
    if update.operands[:1] == [target] and update.opcode != inst.opcode:
        return target if window_of(update) == window else None
    if target.opcode == inst.opcode and window_of(target) == window and b.has_one_use(target):
        return b.op(inst.opcode, target.operands[0], update, *starts)
    return None


def small_update_as_select(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Registers cannot be indexed, so a row of a small array is replaced under a mask."""
    target, update, *starts = inst.operands
    dims, sizes, window = target.shape.dims, update.shape.dims, window_of(inst)
    assert window
    if not is_small(target.shape) or all(isinstance(start, int) for start in window[0]):
        return None
    if any(size not in (1, limit) for size, limit in zip(sizes, dims, strict=True)):
        return None
    masks = []
    for axis, start in enumerate(starts):
        if sizes[axis] != dims[axis]:
            row = b.convert(_clamped(b, start, dims[axis]), S32)
            rows = b.iota(array_shape(S32, dims), axis)
            masks.append(b.compare("EQ", rows, b.broadcast(row, dims)))
    spread = b.broadcast(b.reshape(update, without_ones(sizes)), dims, real_axes(sizes))
    return b.select(reduce(lambda x, y: b.op("and", x, y), masks), spread, target)


RULES: Rules = {
    "gather": [gather_one_window],
    "scatter": [small_scatter_as_selects, scatter_one_window],
    "slice": [slice_just_written],
    "dynamic-slice": [slice_just_written, known_slice],
    "dynamic-update-slice": [trivial_update, small_update_as_select],
}
RECOMPUTING: Rules = {"dynamic-slice": [generated_element]}
