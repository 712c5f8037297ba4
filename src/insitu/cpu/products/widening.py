"""Lets a product widen an operand itself, so that the wide array is never stored.

Such a product has operands of other types than its own, which only `routine` knows how to run.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from insitu.analysis.registers import runs_in_registers
from insitu.analysis.views import is_strided
from insitu.codegen.target import Target
from insitu.cpu.products.contraction import contraction_of
from insitu.cpu.products.tiling import choose_tiling
from insitu.hlo import Builder, DType, Instruction
from insitu.passes.rewrite import Rewriter
from insitu.passes.simplify.products import transposed_operand


def conversion_of(x: Instruction) -> Instruction | None:
    """The widening `convert` that `x` is a view of."""
    while is_strided(x):
        x = x.operands[0]
    if x.opcode != "convert":
        return None
    narrow, wide = x.operands[0].shape.dtype, x.shape.dtype
    return x if narrow.bytes < wide.bytes and (wide.is_float or not narrow.is_float) else None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether a float has every value of a type of at most a byte, as `bf16` has those of `s8`."""
    if narrow.bytes > 1 or not wide.is_float:
        return False
    values = np.arange(1 << narrow.bits, dtype=np.uint8).view(narrow.numpy).astype(np.float32)
    with np.errstate(all="ignore"):
        return np.array_equal(values, values.astype(wide.numpy).astype(np.float32), equal_nan=True)


def unwidened(b: Builder, x: Instruction, once: bool = False) -> Instruction:
    """The same view of the array before its conversion, and before any exact ones too."""
    if x.opcode == "convert":
        (narrow,), first = x.operands, conversion_of(x.operands[0])
        is_exact = first and _holds(narrow.shape.dtype, first.operands[0].shape.dtype)
        return unwidened(b, narrow) if is_exact and not once else narrow
    inner = unwidened(b, x.operands[0], once)
    return b.clone(
        replace(x, shape=x.shape.with_dtype(inner.shape.dtype)), [inner, *x.operands[1:]]
    )


def is_plain(inst: Instruction) -> bool:
    is_uniform = all(x.shape.dtype is inst.shape.dtype and x.shape.size for x in inst.operands)
    return is_uniform and inst.shape.size > 1 and not runs_in_registers(inst)


def widen_in_the_product(target: Target, b: Rewriter, inst: Instruction) -> Instruction | None:
    if not is_plain(inst):
        return None

    def saved(x: Instruction) -> int:
        """Cycles. A small array that is widened before a loop costs that loop nothing."""
        found = conversion_of(x)
        if not found or (
            b.context.home[found] is not b and found.shape.bytes <= target.caches.second
        ):
            return 0
        return found.shape.size

    def reading_narrow(b: Builder, number: int) -> Instruction:
        given = enumerate(inst.operands)
        return replace(inst, operands=[unwidened(b, x) if n == number else x for n, x in given])

    costs = {
        number: tiled_cycles(reading_narrow(Builder(), number), target) - saved(x)
        for number, x in enumerate(inst.operands)
        if saved(x)
    }
    if not costs or min(costs.values()) >= tiled_cycles(inst, target):
        return None
    mixed = reading_narrow(b, min(costs, key=costs.__getitem__))
    return (transposed_operand(b, mixed) if inst.opcode == "dot" else None) or b.add(mixed)


def tiled_cycles(product: Instruction, target: Target) -> float:
    return choose_tiling(contraction_of(product)[0], target)[0]
