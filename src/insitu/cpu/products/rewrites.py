"""Rewrites products, and their operands, into the forms that run best."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from insitu.analysis.loops import state_size
from insitu.analysis.registers import runs_in_registers
from insitu.analysis.views import view_of
from insitu.codegen.formats import BF16
from insitu.codegen.target import Target
from insitu.cpu.products.contraction import contraction_of
from insitu.cpu.products.elements import PARTNERS
from insitu.cpu.products.gathered import chosen_from, one_matrix_at_a_time
from insitu.cpu.products.grouping import multiply_in_groups, stored_type
from insitu.cpu.products.pooling import pool_in_the_product
from insitu.cpu.products.tiling import choose_tiling
from insitu.cpu.products.upsampling import convolve_by_phases
from insitu.cpu.products.widening import conversion_of, widen_in_the_product
from insitu.hlo import Builder, Instruction, Module
from insitu.hlo.attributes import Padding
from insitu.hlo.indexing import dot_attributes, dot_sides
from insitu.hlo.shape import F32, PRED, S32
from insitu.passes.rewrite import Rewriter, Rules, merge_rules, rewrite
from insitu.passes.simplify import movement

MAX_PARTIAL_SUMS, MIN_PART_DEPTH, MAX_PARTS = 2048, 2048, 16
MIN_STREAMED_ELEMENTS, MIN_STREAMED_ROWS = 2**18, 128
EXACT_FLOATS = 2**24
# The most of its cycles that a product may keep, to pay for a second copy of a loop's weights.
LIGHT_SHARE, HEAVY_SHARE = 0.85, 0.6


def prepare_products(module: Module, target: Target) -> None:
    def is_affected(inst: Instruction) -> bool:
        if inst.opcode == "loop":
            return any(map(conversion_of, inst.operands)) or _has_awkward_weights(inst, target)
        if inst.opcode == "dot":
            has_source = any(conversion_of(x) or chosen_from(x) for x in inst.operands)
            return has_source or _depth_parts(inst) > 1 or "algorithm" in inst.attrs
        return inst.opcode == "convolution"

    if any(is_affected(inst) for each in module.computations for inst in each.instructions):
        in_groups = partial(multiply_in_groups, target)
        widen = partial(widen_in_the_product, target)
        rules: Rules = {
            "convolution": [convolve_by_phases, _pad_first, in_groups, widen],
            "reduce-window": [pool_in_the_product],
            "dot": [
                _round_as_asked,
                one_matrix_at_a_time,
                _sum_in_parts,
                in_groups,
                _in_floats,
                widen,
                partial(_lay_out_once, target),
            ],
        }
        rewrite(module, merge_rules(movement.RULES, rules))


def _round_as_asked(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Whether or not this CPU gains by it, so that all give the same."""
    if inst.attrs.get("algorithm") != "dot_bf16_bf16_f32" or inst.shape.dtype is not F32:
        return None
    operands = (
        x if stored_type(x) is BF16 else b.convert(b.convert(x, BF16), F32) for x in inst.operands
    )
    attrs = inst.attrs.copy()
    del attrs["algorithm"]
    return b.op("dot", *operands, shape=inst.shape, **attrs)


def _is_exact_in_floats(dot: Instruction) -> bool:
    """Whether the operands are widened from integers so narrow that no sum of theirs rounds."""
    if dot.shape.dtype is not S32 or any(x.opcode != "convert" for x in dot.operands):
        return False
    narrow = [x.operands[0].shape.dtype for x in dot.operands]
    if any(dtype.is_float for dtype in narrow) or runs_in_registers(dot):
        return False
    depth = math.prod(dot.operands[0].shape.dims[n] for n in dot_sides(dot)[0].contracting)
    return depth * math.prod(max(map(abs, x.limits)) for x in narrow) <= EXACT_FLOATS


def _in_floats(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A processor multiplies and adds floats twice as fast as integers."""
    if not _is_exact_in_floats(inst):
        return None
    operands = (b.convert(x.operands[0], F32) for x in inst.operands)
    return b.convert(b.op("dot", *operands, shape=inst.shape.with_dtype(F32), **inst.attrs), S32)


def _is_vector_by_rows(dot: Instruction) -> bool:
    """Whether one vector weighs the rows of a large matrix."""
    (_, vector), (side, matrix) = sorted(
        zip(dot_sides(dot), dot.operands, strict=True), key=lambda pair: pair[1].shape.size
    )
    is_vector = vector.shape.size * dot.shape.size == matrix.shape.size >= MIN_STREAMED_ELEMENTS
    return is_vector and side.contracting == (0,)


def _depth_parts(dot: Instruction) -> int:
    """A deep product with a small result gives threads nothing else to share.

    And they read a matrix from memory fastest if each takes whole rows of it.
    """
    summed, is_streamed = dot_sides(dot)[0].contracting, _is_vector_by_rows(dot)
    is_wide = dot.shape.size > MAX_PARTIAL_SUMS * (MAX_PARTS if is_streamed else 1)
    if not summed or is_wide or dot.shape.dtype is PRED:
        return 1
    lhs, least = dot.operands[0].shape.dims, MIN_STREAMED_ROWS if is_streamed else MIN_PART_DEPTH
    most = min(math.prod(lhs[axis] for axis in summed) // least, MAX_PARTS)
    even = (count for count in range(1, most + 1) if lhs[summed[0]] % count == 0)
    parts = max(even, key=lambda count: (math.gcd(count, MAX_PARTS), count), default=1)
    return 1 if dot_sides(dot)[0].batch else parts


def _sum_in_parts(b: Rewriter, inst: Instruction) -> Instruction | None:
    if (parts := _depth_parts(inst)) == 1:
        return None
    operands, attrs = [], dict[str, Any]()
    for x, side, name in zip(inst.operands, dot_sides(inst), ("lhs", "rhs"), strict=True):
        first, dims = side.contracting[0], x.shape.dims
        operands.append(
            b.reshape(x, (*dims[:first], parts, dims[first] // parts, *dims[first + 1 :]))
        )
        attrs[f"{name}_batch_dims"] = (first,)
        attrs[f"{name}_contracting_dims"] = tuple(n + (n >= first) for n in side.contracting)
    return b.reduce("add", b.op("dot", *operands, shape=inst.shape, **attrs), [0], 0)


def _pad_first(b: Rewriter, inst: Instruction) -> Instruction | None:
    (image, kernel), window = inst.operands, inst.attrs["window"]
    if not any(w.low or w.high or w.base_dilation > 1 for w in window):
        return None
    padding = [Padding(0, 0)] * image.shape.rank
    for axis, w in zip(inst.attrs["dim_labels"].lhs[2:], window, strict=True):
        padding[axis] = Padding(w.low, w.high, w.base_dilation - 1)
    narrow = image.operands[0] if conversion_of(image) is image else image
    narrow = narrow if narrow.shape.dtype in PARTNERS else image
    padded = b.op("pad", narrow, b.full(narrow.shape.with_dims(()), 0), padding=tuple(padding))
    padded = b.convert(padded, image.shape.dtype)
    plain = tuple(w._replace(low=0, high=0, base_dilation=1) for w in window)
    return b.op("convolution", padded, kernel, shape=inst.shape, **inst.attrs | {"window": plain})


def _has_awkward_weights(loop: Instruction, target: Target) -> bool:
    body = loop.attrs["body"]
    invariants = set(body.parameters[state_size(loop) :])
    return any(
        view_of(operand).base in invariants and _gains_by_layout(inst, number, target)
        for inst in body.instructions
        if inst.opcode == "dot"
        for number, operand in enumerate(inst.operands)
    )


def _lay_out_once(target: Target, b: Rewriter, inst: Instruction) -> Instruction | None:
    """The rewriter moves the transpose out of the loop, where no product can absorb it."""
    for number, operand in enumerate(inst.operands):
        is_outside = b.is_loop and b.context.home[operand] is not b
        if is_outside and _gains_by_layout(inst, number, target):
            return _with_depth_first(b, inst, number, operand)
    return None


def _depth_first(dot: Instruction, number: int) -> tuple[int, ...]:
    side = dot_sides(dot)[number]
    return side.batch + side.contracting + side.free


def _with_depth_first(b: Builder, dot: Instruction, number: int, x: Instruction) -> Instruction:
    order, operands, sides = _depth_first(dot, number), list(dot.operands), list(dot_sides(dot))
    operands[number], sides[number] = b.transpose(x, order), sides[number].moved(order.index)
    return b.op("dot", *operands, shape=dot.shape, **dot_attributes(dot, *sides))


def _gains_by_layout(dot: Instruction, number: int, target: Target) -> bool:
    order = _depth_first(dot, number)
    is_grouped = all(x.shape.dtype is not dot.shape.dtype for x in dot.operands)
    if is_grouped or runs_in_registers(dot) or list(order) == sorted(order):
        return False
    b = Builder()
    trial = _with_depth_first(b, dot, number, dot.operands[number])
    trial.operands[number] = b.parameter(trial.operands[number].shape)
    before, after = (choose_tiling(contraction_of(x)[0], target)[0] for x in (dot, trial))
    is_light = dot.operands[number].shape.bytes <= 2 * target.caches.first
    return after < (LIGHT_SHARE if is_light else HEAVY_SHARE) * before
