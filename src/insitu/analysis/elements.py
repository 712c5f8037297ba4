"""What elementwise operations do to expressions: integer arithmetic, constants and identities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from insitu import reference
from insitu.analysis.combiners import neutral_number, right_neutral_number
from insitu.analysis.ranges import wrapped_index
from insitu.hlo import Builder, DType, Instruction
from insitu.hlo.algebra import (
    UNBOUNDED,
    Expr,
    any_index,
    both,
    either,
    holds,
    is_indexed,
    is_predicate,
    loads_in,
    maximum,
    number,
    select,
    substituted,
    wrapped,
)
from insitu.hlo.index_rules import Integers
from insitu.hlo.indexing import is_total_order
from insitu.hlo.shape import DTYPE_OF_NUMPY, F32, F64, PRED, Array

MAX_BRANCHES = 12
MAX_TABLE_SIZE = 100


def _is_whole(dtype: DType) -> bool:
    return dtype.is_integer or dtype is PRED


def constant(value: Array) -> Expr:
    """Both zeros are one, since x + 0 is x."""
    dtype = DTYPE_OF_NUMPY[value.dtype]
    return number(int(value.item())) if _is_whole(dtype) else _float(value.item() + 0.0)


def _float(value: float) -> Expr:
    return Expr(_float, (value,), UNBOUNDED)


def rounded(x: Expr, dtype: DType) -> Expr:
    """An integer as a float. Rounding keeps the order of two, if one of them is exact."""
    return Expr(rounded, (x, dtype), UNBOUNDED) if x.variables or x.arrays else _as_float(x, dtype)


def _as_float(x: Expr, dtype: DType) -> Expr:
    return constant(np.array(x.number).astype(dtype.numpy))


def _as_integers(x: Expr, y: Expr) -> tuple[Expr, Expr] | None:
    """Two integers that compare as these floats do."""
    if x.build is not rounded:
        found = _as_integers(y, x) if y.build is rounded else None
        return found and (found[1], found[0])
    (whole, dtype), value = x.args, value_of(y)
    if y.build is not rounded and (value is None or not float(value).is_integer()):
        return None
    other = y.args[0] if y.build is rounded else number(int(value))
    exact = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    return (
        (whole, other) if any(-exact < z.low and z.high < exact for z in (whole, other)) else None
    )


def value_of(x: Expr) -> Any:
    """The number that it is, or None."""
    return x.args[0] if x.build is _float else x.number


def is_zero(x: Expr) -> bool:
    return bool(value_of(x) == 0)


def element_of(inst: Instruction, given: Sequence[Expr], integers: Integers) -> Expr | None:
    """None if nothing is known of it that could be of use."""
    rest = wrapped_index(inst)
    if rest and rest.opcode == "remainder" and rest.operands[1] is inst.operands[1].operands[1]:
        x, divisor = (integers(each, any_index(each.shape.dims)) for each in rest.operands)
        if (
            divisor.number
            and divisor.number > 0
            and given[2] == integers(rest, any_index(rest.shape.dims))
        ):
            return x % divisor.number  # as Python's % is spelled
    operation = Operation.of(inst)
    result = operation(*given)
    if result.build != operation:
        return result
    shared = [x for x in _selectors(given[0]) if x in _selectors(given[-1])]
    if inst.opcode == "add" and shared:  # as in the gradient of a select
        x = shared[0]
        cases = (
            {x: number(n), ~x: number(1 - n)} if is_predicate(x) else {x: number(n)}
            for n in range(x.low, x.high + 1)
        )
        first, *others = (substituted(result, case) for case in cases)
        return first if all(other == first for other in others) else result
    is_shared_out = inst.opcode == "add" and all(map(_selectors, given))
    return result if is_shared_out or inst.opcode in _INVERTIBLE else None


def _selectors(x: Expr) -> list[Expr]:
    """What it chooses by: elements that have few values, or else whole tests."""
    if x.build is not select:
        return (
            [y for part in x.parts for y in _selectors(part)]
            if isinstance(x.build, Operation)
            else []
        )
    few = [y for y in loads_in(x.args[0]) if y.count <= MAX_BRANCHES]
    return [*(few or [x.args[0], ~x.args[0]]), *_selectors(x.args[1]), *_selectors(x.args[2])]


@dataclass(frozen=True)
class Operation:
    """Builds the element that an instruction makes of its operands'."""

    opcode: str
    dtype: DType
    given: DType  # of the last operand
    direction: str | None
    like: Instruction = field(compare=False)

    @staticmethod
    def of(inst: Instruction) -> Operation:
        dtypes = inst.shape.dtype, inst.operands[-1].shape.dtype
        return Operation(inst.opcode, *dtypes, inst.attrs.get("direction"), inst)

    @property
    def is_arithmetic(self) -> bool:
        rules = _ON_PREDICATES if self.given is PRED else _ON_INTEGERS
        return _is_whole(self.given) and self.opcode in (*rules, "compare", "convert", "select")

    def __call__(self, *xs: Expr) -> Expr:
        if self.opcode == "select":
            return select(*xs)
        values = list(map(value_of, xs))
        if None not in values and reference.can_evaluate(self.like):
            return self._evaluated(values)
        for n, x in enumerate(xs):  # A mask of numbers stays one.
            if x.build is select and is_indexed(x.args[0]) and all(map(_is_table, xs)):
                return select(
                    x.args[0], *(self(*xs[:n], side, *xs[n + 1 :]) for side in x.args[1:])
                )
        is_plain = self.opcode == "compare" and not is_total_order(self.like)
        if is_plain and (pair := _as_integers(*xs)):
            return _COMPARISONS[str(self.direction)](pair[0] - pair[1])
        found = self._arithmetic(*xs) if self.is_arithmetic else None
        bounds = self.dtype.limits if _is_whole(self.dtype) else UNBOUNDED
        return found or self._identity(*xs) or Expr(self, xs, bounds)

    def _evaluated(self, values: Sequence[Any]) -> Expr:
        b, like = Builder(), self.like
        arrays = [
            np.array(v, x.shape.dtype.numpy) for v, x in zip(values, like.operands, strict=True)
        ]
        scalar = b.op(
            like.opcode, *map(b.constant, arrays), shape=like.shape.with_dims(()), **like.attrs
        )
        return constant(np.asarray(reference.evaluate(scalar, arrays)))

    def _arithmetic(self, *xs: Expr) -> Expr | None:
        if self.opcode == "compare":
            return _COMPARISONS[str(self.direction)](xs[0] - xs[1])
        if self.opcode == "convert" and not _is_whole(self.dtype):
            if is_predicate(xs[0]):
                return select(xs[0], _float(1.0), _float(0.0))
            return rounded(xs[0], self.dtype) if self.dtype in (F32, F64) else None
        if self.opcode == "convert":
            return _COMPARISONS["NE"](xs[0]) if self.dtype is PRED else wrapped(xs[0], self.dtype)
        if self.dtype is PRED:
            return _ON_PREDICATES[self.opcode](*xs)
        is_natural = self.opcode.endswith("arithmetic") == (self.dtype.kind == "signed")
        if self.opcode.startswith("shift-right") and not is_natural:
            half = 2 ** (self.dtype.bits - 1)
            if xs[0].low < 0 or xs[0].high >= half:
                return None
        ideal = _ON_INTEGERS[self.opcode](*xs)
        return ideal and wrapped(ideal, self.dtype)

    def _identity(self, *xs: Expr) -> Expr | None:
        x, y = xs[0], xs[-1]
        if len(xs) == 1:
            inner = x.build
            is_undone = isinstance(inner, Operation) and (inner.opcode, inner.given) == (
                self.opcode,
                self.dtype,
            )
            is_kept = self.opcode != "convert" or _can_hold(self.given, self.dtype)
            return x.args[0] if is_undone and is_kept and self.opcode in _INVERTIBLE else None
        if len(xs) > 2 or self.opcode == "compare":
            return None
        if x == y and self.opcode in ("maximum", "minimum", "and", "or", "xor"):
            return number(0) if self.opcode == "xor" else x
        for known, other, neutral in ((y, x, right_neutral_number), (x, y, neutral_number)):
            if value_of(known) is not None and value_of(known) == neutral(self.opcode, self.dtype):
                return other
        return None


_INVERTIBLE = ("convert", "bitcast-convert", "negate", "not")


def _is_table(x: Expr) -> bool:
    """Whether it only chooses between a few numbers."""
    is_choice = x.build is select and x.size < MAX_TABLE_SIZE and all(map(_is_table, x.args[1:]))
    return is_choice or value_of(x) is not None


def _can_hold(wide: DType, narrow: DType) -> bool:
    is_plain = wide.name in ("f32", "f64")
    return is_plain and narrow.is_float and narrow.bits < wide.bits


def _product(x: Expr, y: Expr) -> Expr | None:
    for first, second in ((x, y), (y, x)):
        if first.number is not None:
            return second * first.number
    for first, second in ((x, y), (y, x)):
        if is_predicate(first):
            return select(first, second, number(0))
    return None


def _truncated(x: Expr, y: Expr) -> Expr | None:
    divisor = y.number or 0
    return select(holds(x), x // divisor, -(-x // divisor)) if 0 < divisor < 2**47 else None


def _shifted(x: Expr, y: Expr, by: Callable[[Expr, int], Expr]) -> Expr | None:
    return by(x, 2**y.number) if y.number is not None and 0 <= y.number < 32 else None


def _low_bits(x: Expr, y: Expr) -> Expr | None:
    if 0 in (x.number, y.number):
        return number(0)
    if is_predicate(x) and is_predicate(y):
        return both(x, y)
    is_mask = y.number is not None and y.number >= 0 and (y.number + 1).bit_count() == 1
    return x % (y.high + 1) if is_mask else None


_ON_INTEGERS: dict[str, Callable[..., Expr | None]] = {
    "add": Expr.__add__,
    "subtract": Expr.__sub__,
    "negate": Expr.__neg__,
    "multiply": _product,
    "divide": _truncated,
    "remainder": lambda x, y: (whole := _truncated(x, y)) and x - whole * y.high,
    "maximum": maximum,
    "minimum": lambda x, y: -maximum(-x, -y),
    "sign": lambda x: holds(x - 1) - holds(-1 - x),
    "abs": lambda x: maximum(x, -x),
    "and": _low_bits,
    "shift-left": lambda x, y: _shifted(x, y, Expr.__mul__),
    "shift-right-logical": lambda x, y: _shifted(x, y, Expr.__floordiv__),
    "shift-right-arithmetic": lambda x, y: _shifted(x, y, Expr.__floordiv__),
}
_ON_PREDICATES: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(["and", "multiply", "minimum"], both),
    **dict.fromkeys(["or", "add", "maximum"], either),
    "not": Expr.__invert__,
    "xor": lambda x, y: select(x, ~y, y),
}
_COMPARISONS: dict[str, Callable[[Expr], Expr]] = {
    "GE": holds,
    "GT": lambda gap: holds(gap - 1),
    "LE": lambda gap: holds(-gap),
    "LT": lambda gap: holds(-1 - gap),
    "EQ": lambda gap: both(holds(gap), holds(-gap)),
    "NE": lambda gap: ~both(holds(gap), holds(-gap)),
}
