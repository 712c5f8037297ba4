"""Floating-point functions of f32 and f64 values at any lane count, by opcode.

Each lane's result depends on that lane alone, and is the same at every lane count, inline or not.
Subnormal operands and results may count as zero.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from insitu.codegen.function import Function
from insitu.codegen.math import circular, exponential, hyperbolic, logarithm, powers, special
from insitu.codegen.math.library import library_call
from insitu.codegen.values import Value, intrinsic_suffix, same_lanes

MAX_INLINED = 40  # vectors in one function. Past that, a call costs less than compiling the code.


@dataclass(frozen=True)
class _MathFunction:
    name: str  # in the C library
    write: Callable[..., Value]
    inline: bool = True  # whether it is so short that a call's spills would show

    def __call__(self, *operands: Value) -> Value:
        f = operands[0].f
        if f.target.math_prefix or not f.target.has_fma:
            return library_call(self.name, *operands)
        return f.once(self.name, operands, lambda: [self._inline_or_call(operands)])[0]

    def _inline_or_call(self, operands: tuple[Value, ...]) -> Value:
        f, dtype, lanes = operands[0].f, operands[0].dtype, max(x.lanes for x in operands)
        if self.inline and f.inlined < MAX_INLINED:
            f.inlined += -(-lanes // f.target.lanes(dtype))
            with f.exact():
                return self.write(*operands)

        def build() -> Function:
            g = Function(f.unit, [dtype] * len(operands), dtype, lanes)
            with g.exact():
                g.returns(self.write(*g.parameters))
            return g

        name = f.helper(f"math.{self.name}.{intrinsic_suffix(dtype, lanes)}", build)
        return f.call_for(dtype, name, *same_lanes(*operands), lanes=lanes)


_exp = _MathFunction("exp", exponential.exp)

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exponential": _exp,
    "exponential-minus-one": _MathFunction("expm1", exponential.expm1),
    "exp2": _MathFunction("exp2", exponential.exp2),
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "log": _MathFunction("log", logarithm.log),
    "log-plus-one": _MathFunction("log1p", logarithm.log1p),
    "log2": _MathFunction("log2", logarithm.log2),
    "sine": _MathFunction("sin", circular.sin),
    "cosine": _MathFunction("cos", circular.cos),
    "tan": _MathFunction("tan", circular.tan),
    "asin": _MathFunction("asin", circular.asin),
    "acos": _MathFunction("acos", circular.acos),
    "atan2": _MathFunction("atan2", circular.atan2),
    "tanh": _MathFunction("tanh", hyperbolic.tanh),
    "sinh": _MathFunction("sinh", hyperbolic.sinh),
    "cosh": _MathFunction("cosh", hyperbolic.cosh),
    "asinh": _MathFunction("asinh", hyperbolic.asinh, inline=False),
    "acosh": _MathFunction("acosh", hyperbolic.acosh, inline=False),
    "atanh": _MathFunction("atanh", hyperbolic.atanh, inline=False),
    "power": _MathFunction("pow", powers.power, inline=False),
    "cbrt": _MathFunction("cbrt", powers.cbrt, inline=False),
    "erf": _MathFunction("erf", special.erf),
    "lgamma": _MathFunction("lgamma", special.lgamma, inline=False),
    "remainder": _MathFunction("fmod", special.remainder),
}
