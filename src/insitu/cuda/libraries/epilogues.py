"""Folds into a GEMM what is done to its result: a transpose, a rounding, a bias, an activation."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from insitu.analysis.views import Run, joined, view_of
from insitu.cuda.libraries.calls import add_call, library_call
from insitu.cuda.libraries.cublas import Gemm
from insitu.hlo import Instruction
from insitu.passes.patterns import splat_value
from insitu.passes.rewrite import Rewriter, Rules

MAX_GELU_INSTRUCTIONS = 12
_ROOT = math.sqrt(2 / math.pi)

# Coefficients, by the powers of x and of the one tanh in the formula.
Polynomial = dict[tuple[int, int], float]
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_INSIDE_TANH: Polynomial = {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}


def _gemm_of(x: Instruction) -> Gemm | None:
    call = library_call(x)
    return call if isinstance(call, Gemm) and not call.activation else None


def _bare_gemm(b: Rewriter, x: Instruction) -> Gemm | None:
    """The product that makes `x`, if it has no epilogue and nothing else wants its result."""
    gemm = _gemm_of(x)
    return gemm if gemm and not gemm.bias and b.has_one_use(x) else None


def transposed_result(b: Rewriter, inst: Instruction) -> Instruction | None:
    (x,) = inst.operands
    if not (gemm := _bare_gemm(b, x)):
        return None
    runs = (run for axis in view_of(inst).axes for run in axis)
    if joined(runs) != joined(
        [Run(gemm.batch, gemm.m * gemm.n), Run(gemm.n, 1), Run(gemm.m, gemm.n)]
    ):
        return None
    lhs, rhs = (side._replace(transposed=not side.transposed) for side in (gemm.rhs, gemm.lhs))
    gemm = replace(gemm, m=gemm.n, n=gemm.m, lhs=lhs, rhs=rhs)
    return add_call(b, gemm, x.operands[::-1], inst.shape)


def narrowed_result(b: Rewriter, inst: Instruction) -> Instruction | None:
    (x,), name = inst.operands, inst.shape.dtype.name
    if not (gemm := _bare_gemm(b, x)) or gemm.operand_type != name:
        return None
    return add_call(b, replace(gemm, result_type=name), x.operands, inst.shape)


def bias(b: Rewriter, inst: Instruction) -> Instruction | None:
    for x, other in (inst.operands, inst.operands[::-1]):
        gemm = _bare_gemm(b, x)
        if gemm and gemm.takes_bias and other.opcode == "broadcast":
            row, axes, rank = other.operands[0], other.attrs["dimensions"], inst.shape.rank
            if row.shape.size == gemm.n and axes == tuple(range(rank - len(axes), rank)):
                return add_call(b, replace(gemm, bias=True), [*x.operands, row], inst.shape)
    return None


def _activated(b: Rewriter, x: Instruction, activation: str) -> Instruction | None:
    if not (gemm := _gemm_of(x)) or not gemm.takes_activation:
        return None
    return add_call(b, replace(gemm, activation=activation), x.operands, x.shape)


def relu(b: Rewriter, inst: Instruction) -> Instruction | None:
    for x, other in (inst.operands, inst.operands[::-1]):
        if splat_value(other) == 0 and b.has_one_use(x):
            return _activated(b, x, "relu")
    return None


def gelu(b: Rewriter, inst: Instruction) -> Instruction | None:
    """GELU's tanh form, however its sums and products are grouped."""
    members, inputs = [inst], list[Instruction]()
    for member in members:
        for x in member.operands:
            if splat_value(x) is None and x not in members + inputs:
                (members if x.opcode in ("add", "multiply", "tanh") else inputs).append(x)
        if len(members) > MAX_GELU_INSTRUCTIONS or len(inputs) > 1:
            return None
    tanhs = [member for member in members if member.opcode == "tanh"]
    if len(tanhs) != 1 or not inputs or not _gemm_of(inputs[0]):
        return None
    uses = Counter(x for member in members for x in member.operands)
    if any(b.context.uses[x] > uses[x] for x in members[1:] + inputs):
        return None  # The product would be made twice.
    tolerance = 2 * float(np.spacing(np.ones((), inst.shape.dtype.numpy)))
    for x, wanted in ((inst, _GELU), (tanhs[0].operands[0], _INSIDE_TANH)):
        found = _expanded(x)
        if found.keys() != wanted.keys():
            return None
        if not all(math.isclose(found[term], wanted[term], rel_tol=tolerance) for term in found):
            return None
    return _activated(b, inputs[0], "gelu")


def _expanded(x: Instruction) -> Polynomial:
    if (value := splat_value(x)) is not None:
        return {(0, 0): value}
    if x.opcode not in ("add", "multiply"):
        return {(0, 1) if x.opcode == "tanh" else (1, 0): 1.0}
    left, right = (_expanded(operand).items() for operand in x.operands)
    terms = [*left, *right]
    if x.opcode == "multiply":
        terms = [((i + k, j + m), c * d) for (i, j), c in left for (k, m), d in right]
    total: Polynomial = {}
    for powers, coefficient in terms:
        total[powers] = total.get(powers, 0) + coefficient
    return total


RULES: Rules = {
    "transpose": [transposed_result],
    "convert": [narrowed_result],
    "add": [bias],
    "maximum": [relu],
    "multiply": [gelu],
}
