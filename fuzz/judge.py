"""Judges a result by its error against float64, beside that of the program run as written.

One run as written may be lucky, so there are more, which nudge each rounding that a compiler is
free to do otherwise. All the uses of a value still see the same bits. A result passes if, in every
element, it is at most a few times as far from float64 as the worst of those runs.
"""

from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

from insitu.analysis.combiners import plain_opcode
from insitu.hlo import OPS, Kind, kind_of
from insitu.hlo.ops import FUNCTION_CYCLES
from insitu.hlo.shape import F32, F64, PRED
from insitu.passes.patterns import splat_value
from insitu.reference import interpret, interpreter

MARGIN = 3
MAX_RUNS = 40
FUNCTION_ULPS = 3
MAX_CHAIN = 300  # With the margin, a long f32 sum may be off by 1e-5 of its terms' sizes.


def judge(module, arguments, results, is_strict=False):
    """What is wrong with the results, or None."""
    written = _Run().of(module, arguments)
    with np.errstate(all="ignore"):
        results, written = ([np.asarray(x).astype(float) for x in xs] for xs in (results, written))
        if all(np.array_equal(x, y, True) for x, y in zip(results, written, strict=True)):
            return None
        truth = _Run(is_wide=True).of(module, arguments)
        errors = list(map(_distance, results, truth))
        allowed = [MARGIN * x for x in map(_distance, written, truth)]
        for seed in range(MAX_RUNS):
            if all((x <= most).all() for x, most in zip(errors, allowed, strict=True)):
                return None
            nudged = _Run(rng=np.random.default_rng(seed), is_strict=is_strict).of(
                module, arguments
            )
            for most, x, y in zip(allowed, nudged, truth, strict=True):
                np.maximum(most, MARGIN * _distance(x.astype(float), y), out=most)
    for number, (error, most) in enumerate(zip(errors, allowed, strict=True)):
        if len(wrong := np.argwhere(error > most)):
            at = tuple(wrong[0].tolist())
            got, exact, plain = (xs[number][at] for xs in (results, truth, written))
            found = f"{at}: {got}, for {exact} in float64 and {plain} as written"
            return f"inaccurate result: output {number} in {len(wrong)} places; {found}"
    return None


def _distance(x, y):
    is_same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(is_same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


class _Run:
    """The reference interpreter, in float64, or as written, or with `rng` to nudge it."""

    def __init__(self, is_wide=False, rng=None, is_strict=False):
        self.is_wide, self.rng, self.is_strict = is_wide, rng, is_strict
        self.evaluate, self.flushes = interpreter.evaluate, rng and rng.random() < 0.5

    def of(self, module, arguments):
        given = [x.astype(float) if self.is_wide and x.dtype.kind != "i" else x for x in arguments]
        with mock.patch.object(interpreter, "evaluate", self.step), np.errstate(all="ignore"):
            return interpret(module, *given)

    def step(self, inst, operands):
        dtype = inst.shape.dtype
        if inst.opcode == "scatter":
            return self.scatter(*operands)
        if not dtype.is_float or kind_of(inst) not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            result = self.evaluate(inst, operands)
            return result.astype(float) if self.is_wide and dtype.is_float else result
        wide = [x if x.dtype == bool else x.astype(float) for x in operands]
        exact = self.in_float64(inst, wide)
        if self.is_wide:
            return exact
        if self.rng:
            nudge = self.slack(inst, wide, exact) * self.noise(exact)
            exact = np.where(np.isfinite(exact) & (nudge != 0), exact + nudge, exact)
            if self.flushes and dtype.name != "f16":
                exact = np.where(
                    np.abs(exact) < ml_dtypes.finfo(dtype.numpy).tiny, 0 * exact, exact
                )
        return np.asarray(exact).astype(dtype.numpy)

    def in_float64(self, inst, operands):
        x, opcode = operands[0], inst.opcode
        if opcode == "reduce":
            fold = np.sum if plain_opcode(inst.called[0]) == "add" else np.max
            return np.asarray(fold(x.astype(np.longdouble), inst.attrs["dimensions"]), float)
        if opcode == "reduce-window":
            axes = [axis for axis, w in enumerate(inst.attrs["window"]) if w.size > 1]
            return np.cumsum(x, axes[0], np.longdouble).astype(float) if axes else x
        if opcode == "multiply":
            for mask, given, other in zip(inst.operands, operands, operands[::-1], strict=True):
                if mask.opcode == "convert" and mask.operands[0].shape.dtype is PRED:
                    return np.where(given, other, 0)
        return self.evaluate(replace(inst, shape=inst.shape.with_dtype(F64)), operands)

    def slack(self, inst, operands, exact):
        """How far a right result may be from the exact one, before it is rounded."""
        dtype = inst.shape.dtype
        if kind_of(inst) is Kind.REDUCTION:
            if inst.called and plain_opcode(inst.called[0]) != "add":
                return 0
            sizes = self.in_float64(inst, [np.abs(x) for x in operands])
            terms = min(max(x.size for x in operands), MAX_CHAIN)
            summed = dtype if dtype is F64 else F32
            flushed = self.flushes * self.subnormal_parts(inst, operands, summed)
            return sizes * _ulp(summed) * (1 + terms / 12) + flushed
        is_function = OPS[inst.opcode].cycles >= FUNCTION_CYCLES
        if not is_function and (self.is_strict or inst.opcode not in _MAY_DIFFER):
            return 0
        is_by_constant = inst.opcode == "divide" and splat_value(inst.operands[1]) is not None
        rounds = dtype is F64 or is_function or is_by_constant or exact != exact.astype(dtype.numpy)
        return np.abs(exact) * _ulp(dtype) * rounds * (FUNCTION_ULPS if is_function else 1)

    def subnormal_parts(self, inst, operands, dtype):
        """The most that a sum loses if its products and partial sums are flushed, as XLA's are."""
        count = self.in_float64(inst, [(x != 0).astype(float) for x in operands])
        return count * float(ml_dtypes.finfo(dtype.numpy).tiny)

    def noise(self, x):
        """From -1 to 1. Equal values get the same, as they round alike."""
        odd = self.rng.integers(2**63, dtype=np.uint64) | np.uint64(1)
        bits = np.array(x, float, ndmin=1).view(np.uint64)
        mixed = ((bits ^ bits >> np.uint64(29)) + odd) * odd
        return (mixed / 2.0**63 - 1).reshape(np.shape(x))

    def scatter(self, table, rows, values):
        """Adds rows one by one, in any order."""
        order = self.rng.permutation(len(rows)) if self.rng else np.arange(len(rows))
        order, result = order[(rows[order] >= 0) & (rows[order] < len(table))], table.copy()
        np.add.at(result, rows[order], values[order])
        return result


_MAY_DIFFER = ("add", "subtract", "multiply", "divide")


def _ulp(dtype):
    return float(ml_dtypes.finfo(dtype.numpy).eps)
