"""Operations that are shorthand for a few others."""

from __future__ import annotations

import math

from insitu.hlo import Builder, Instruction
from insitu.hlo.shape import F32, F64, S32, array_shape, other_axes
from insitu.passes.expand.terms import Term
from insitu.passes.rewrite import Rewriter, Rules


class _Features:
    """Moves between a batch and one value for each of its features, in f32 or f64."""

    def __init__(self, b: Builder, inst: Instruction) -> None:
        self.b, self.inst, self.axis = b, inst, inst.attrs["feature_index"]
        self.dims, dtype = inst.operands[0].shape.dims, inst.operands[0].shape.dtype
        self.given = [Term(b, x).convert(F64 if dtype is F64 else F32) for x in inst.operands]

    def each(self, x: Term) -> Term:
        return Term(self.b, self.b.broadcast(x.inst, self.dims, [self.axis]))

    def total(self, x: Term) -> Term:
        return Term(
            self.b, self.b.reduce("add", x.inst, other_axes(len(self.dims), [self.axis]), 0)
        )

    def mean(self, total: Term) -> Term:
        return total / math.prod(self.dims[: self.axis] + self.dims[self.axis + 1 :])

    def scale_for(self, variance: Term) -> Term:
        return (variance + float(self.inst.attrs["epsilon"])).apply("rsqrt")

    def normalized(self, mean: Term, variance: Term) -> Term:
        x, scale, offset = self.given[:3]
        factor = scale * self.scale_for(variance)
        return (x - self.each(mean)) * self.each(factor) + self.each(offset)

    def result(self, *values: Term) -> Instruction:
        dtype = self.inst.operands[0].shape.dtype
        return self.b.result(self.inst, [x.convert(dtype).inst for x in values])


def batch_norm_inference(b: Rewriter, inst: Instruction) -> Instruction:
    f = _Features(b, inst)
    return f.result(f.normalized(*f.given[3:]))


def batch_norm_training(b: Rewriter, inst: Instruction) -> Instruction:
    f = _Features(b, inst)
    mean = f.mean(f.total(f.given[0]))
    centred = f.given[0] - f.each(mean)
    variance = f.mean(f.total(centred * centred))
    return f.result(f.normalized(mean, variance), mean, variance)


def batch_norm_grad(b: Rewriter, inst: Instruction) -> Instruction:
    f = _Features(b, inst)
    x, scale, mean, variance, slope = f.given
    unit = (x - f.each(mean)) * f.each(f.scale_for(variance))
    by_scale, by_offset = f.total(slope * unit), f.total(slope)
    rest = slope - f.each(f.mean(by_offset)) - unit * f.each(f.mean(by_scale))
    return f.result(rest * f.each(scale * f.scale_for(variance)), by_scale, by_offset)


def stochastic_convert(b: Rewriter, inst: Instruction) -> Instruction:
    """Away from zero if the random bits, as a fraction of their range, are below the fraction."""
    x, bits = (Term(b, operand) for operand in inst.operands)
    x = x.convert(F64 if x.dtype is F64 else F32)
    whole = abs(x).apply("floor")
    threshold = ((abs(x) - whole) * 2.0**bits.dtype.bits).convert(bits.dtype)
    size = whole + (bits < threshold).convert(x.dtype)
    return (x < 0).select(-size, size).convert(inst.shape.dtype).inst


def dimension_size(b: Rewriter, inst: Instruction) -> Instruction:
    return b.full(array_shape(S32), inst.operands[0].shape.dims[inst.attrs["dimensions"][0]])


RULES: Rules = {
    "batch-norm-inference": [batch_norm_inference],
    "batch-norm-training": [batch_norm_training],
    "batch-norm-grad": [batch_norm_grad],
    "stochastic-convert": [stochastic_convert],
    "get-dimension-size": [dimension_size],
}
