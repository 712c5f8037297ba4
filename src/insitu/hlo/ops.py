"""The one table that says what each opcode is.

Beside XLA's opcodes it has some that passes create:

- `loop(state..., invariant...)` is `while` without tuples. The condition and the body take every
  operand as a parameter, and the body returns the next state.
- `case(selector, operand...)` is `conditional` without tuples. Every branch takes every operand.
- `split-fft(real, imaginary)` is `fft` with each complex array, result too, as its two parts.
- `lgamma(x)` is JAX's custom call of that name, as an operation that can be fused.
- `multiply-add(x, y, z)` is `±x * y ± z`, rounded once on a target that can do that.
- `cumulate(input..., initial...)` is a `reduce` along one axis that keeps each running total.
- `post-send`, `post-recv`, `await-send` and `await-recv` are `send`, `recv` and their dones, with a
  request in place of tokens.
- `undefined()` is an array whose contents do not matter.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from insitu.hlo import collectives, index_rules, window_rules
from insitu.hlo.attributes import Attributes
from insitu.hlo.index_rules import IndexRule
from insitu.hlo.infer import among_devices, checks, elements, folds, movement, routines, structure
from insitu.hlo.ir import Instruction
from insitu.hlo.shape import PRED, DType, Shape, ShapeIndex


class Kind(enum.Enum):
    STRUCTURE = enum.auto()  # names or groups values, and does no work
    ELEMENTWISE = enum.auto()
    MOVEMENT = enum.auto()  # each element is an operand's, from a place known in advance
    LOOKUP = enum.auto()  # each element is an operand's, from a place computed at run time
    GENERATOR = enum.auto()  # each element follows from its index
    UPDATE = enum.auto()  # the first operand, with some elements changed
    REDUCTION = enum.auto()  # each element folds many of the operands'
    CONTROL = enum.auto()
    WHOLE = enum.auto()  # works on whole arrays: a back end has a routine, or a pass expands it


MANY = 1 << 62
DIVISION_CYCLES, FUNCTION_CYCLES = 4, 16


@dataclass(frozen=True)
class Op:
    kind: Kind
    arity: range
    infer: checks.Rule
    required: tuple[str, ...] = ()
    defaults: Attributes = field(default_factory=lambda: Attributes())
    cycles: int = 1  # for one vector of elements
    commutative: bool = False
    effect: bool = False  # runs even if nothing uses it, and in order with other effects
    reads: IndexRule | None = None  # which elements of its operands an element reads
    is_strided: bool = False  # That rule has one read, at a place that is linear in the index.
    arrays_only: bool = True  # takes no tuples and no tokens


def exactly(count: int) -> range:
    return range(count, count + 1)


def at_least(count: int) -> range:
    return range(count, MANY)


INTEGER = ("signed", "unsigned")
BITS = ("pred", *INTEGER)
INEXACT = ("float", "complex")
NUMBER = (*INTEGER, *INEXACT)
ANY = ("pred", *NUMBER)


def elementwise(
    arity: int,
    kinds: Collection[str],
    result: Callable[[DType], DType] | None = None,
    **facts: Any,
) -> Op:
    return Op(Kind.ELEMENTWISE, exactly(arity), elements.elementwise(kinds, result), **facts)


def structured(kind: Kind, arity: range, rule: checks.Rule, *required: str, **facts: Any) -> Op:
    return Op(kind, arity, rule, required, arrays_only=False, **facts)


def _each(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


_FUNCTIONS = """
    exponential exponential-minus-one exp2 log log-plus-one log2 logistic cbrt
    sine cosine tan tanh sinh cosh asin acos asinh acosh atanh
"""
_ONE, _TWO = exactly(1), exactly(2)
_ALONG_AXIS, _BATCH_NORM = ("dimensions", "to_apply"), ("epsilon", "feature_index")
_DOT_DEFAULTS = Attributes(
    lhs_batch_dims=(), lhs_contracting_dims=(), rhs_batch_dims=(), rhs_contracting_dims=()
)
_LOOP = structured(Kind.CONTROL, _ONE, structure.while_loop, "condition", "body")
SPARSE_PRODUCT_TARGET = "cpu_csr_sparse_dense_ffi"  # (entries, row starts, columns, dense)


def _collective(*required: str) -> Op:
    return Op(Kind.WHOLE, at_least(1), among_devices.collective, required, effect=True)


def _infer_start(start: Instruction) -> Shape:
    whole = collectives.finished(start)
    op = OPS[whole.opcode]
    fits = len(whole.operands) in op.arity and whole.attrs.keys() >= set(op.required)
    fits &= not op.arrays_only or all(x.shape.dtype.bits for x in whole.operands)
    checks.require(start, fits and op.infer(whole) == whole.shape, f"is no valid {whole.opcode}")
    return start.shape


def _asynchronous(name: str) -> dict[str, Op]:
    required = ["calls"] * (name == "async")
    return {
        f"{name}-start": structured(Kind.WHOLE, at_least(0), _infer_start, *required),
        f"{name}-update": structured(Kind.WHOLE, _ONE, structure.like_operand),
        f"{name}-done": structured(Kind.WHOLE, _ONE, among_devices.done),
    }


_TRANSFER = structured(
    Kind.WHOLE, _ONE, among_devices.transfer, defaults={"channel_id": 0}, effect=True
)
_ASYNCHRONOUS = (
    *("async", "call", "copy", "custom-call", "fusion"),
    *(*collectives.COLLECTIVES, collectives.RAGGED),
)
# With the asynchronous stages of any operation, which the same pass removes.
AMONG_DEVICES: dict[str, Op] = {
    **_each("replica-id partition-id", Op(Kind.WHOLE, exactly(0), structure.device_number)),
    **_each("all-to-all collective-broadcast", _collective()),
    "all-reduce": _collective("to_apply"),
    "all-gather": _collective("dimensions"),
    "reduce-scatter": _collective(*_ALONG_AXIS),
    "collective-permute": _collective("source_target_pairs"),
    collectives.RAGGED: Op(Kind.WHOLE, exactly(6), among_devices.ragged, effect=True),
    "send": replace(_TRANSFER, arity=_TWO),
    "recv": _TRANSFER,
    **_each(
        "send-done recv-done",
        structured(Kind.WHOLE, _ONE, among_devices.transfer_done, effect=True),
    ),
    **dict.fromkeys(
        collectives.POSTED, Op(Kind.WHOLE, range(3), among_devices.posted, effect=True)
    ),
    **{opcode: op for name in _ASYNCHRONOUS for opcode, op in _asynchronous(name).items()},
}

OPS: dict[str, Op] = {
    "parameter": structured(Kind.STRUCTURE, exactly(0), structure.declared),
    "constant": structured(Kind.STRUCTURE, exactly(0), structure.declared),
    "undefined": Op(Kind.STRUCTURE, exactly(0), structure.declared),
    "tuple": structured(Kind.STRUCTURE, at_least(0), structure.make_tuple),
    "get-tuple-element": structured(Kind.STRUCTURE, _ONE, structure.tuple_element, "index"),
    **_each("opt-barrier domain", structured(Kind.STRUCTURE, _ONE, structure.like_operand)),
    "add-dependency": structured(Kind.STRUCTURE, _TWO, structure.like_operand),
    "bitcast": Op(Kind.WHOLE, _ONE, movement.bitcast),
    "after-all": structured(Kind.STRUCTURE, at_least(0), structure.token),
    "copy": structured(Kind.WHOLE, _ONE, structure.like_operand),
    **_each("add multiply maximum minimum", elementwise(2, ANY, commutative=True)),
    **_each("and or xor", elementwise(2, BITS, commutative=True)),
    **_each("shift-left shift-right-logical shift-right-arithmetic", elementwise(2, INTEGER)),
    **_each("popcnt count-leading-zeros", elementwise(1, INTEGER)),
    **_each("negate sign", elementwise(1, NUMBER)),
    **_each("floor ceil round-nearest-even round-nearest-afz", elementwise(1, ["float"])),
    **_each("abs real imag", elementwise(1, NUMBER, lambda dtype: dtype.real)),
    **_each("sqrt rsqrt", elementwise(1, INEXACT, cycles=DIVISION_CYCLES)),
    **_each(_FUNCTIONS, elementwise(1, INEXACT, cycles=FUNCTION_CYCLES)),
    "subtract": elementwise(2, NUMBER),
    "divide": elementwise(2, NUMBER, cycles=DIVISION_CYCLES),
    "remainder": elementwise(2, (*INTEGER, "float"), cycles=FUNCTION_CYCLES),
    "power": elementwise(2, NUMBER, cycles=2 * FUNCTION_CYCLES),
    "atan2": elementwise(2, INEXACT, cycles=FUNCTION_CYCLES),
    "erf": elementwise(1, ["float"], cycles=FUNCTION_CYCLES),
    "lgamma": elementwise(1, ["float"], cycles=2 * FUNCTION_CYCLES),
    "mulhi": elementwise(2, INTEGER, commutative=True),
    "fma": elementwise(3, INEXACT),
    "multiply-add": elementwise(3, ["float"], defaults={"signs": (1, 1)}),
    "not": elementwise(1, BITS),
    "is-finite": elementwise(1, ["float"], lambda _: PRED),
    "reduce-precision": Op(
        Kind.ELEMENTWISE, _ONE, elements.reduce_precision, ("exponent_bits", "mantissa_bits")
    ),
    "complex": Op(Kind.ELEMENTWISE, _TWO, elements.complex_of_parts),
    "compare": Op(Kind.ELEMENTWISE, _TWO, elements.compare, ("direction",)),
    "select": structured(Kind.ELEMENTWISE, exactly(3), elements.select),
    "clamp": Op(Kind.ELEMENTWISE, exactly(3), elements.clamp),
    "convert": Op(Kind.ELEMENTWISE, _ONE, elements.convert),
    "bitcast-convert": Op(Kind.ELEMENTWISE, _ONE, elements.bitcast_convert),
    "iota": Op(Kind.GENERATOR, exactly(0), movement.iota, ("iota_dimension",)),
    "broadcast": Op(Kind.MOVEMENT, _ONE, movement.broadcast, defaults=Attributes(dimensions=())),
    "reshape": Op(Kind.MOVEMENT, _ONE, movement.reshape),
    "transpose": Op(Kind.MOVEMENT, _ONE, movement.transpose, ("dimensions",)),
    "reverse": Op(Kind.MOVEMENT, _ONE, movement.reverse, ("dimensions",)),
    "slice": Op(Kind.MOVEMENT, _ONE, movement.static_slice, ("slice",)),
    "concatenate": Op(Kind.MOVEMENT, at_least(1), movement.concatenate, ("dimensions",)),
    "pad": Op(Kind.MOVEMENT, _TWO, movement.pad, defaults=Attributes(padding=())),
    "dynamic-slice": Op(Kind.LOOKUP, at_least(1), movement.dynamic_slice, ("dynamic_slice_sizes",)),
    "gather": Op(
        Kind.LOOKUP,
        _TWO,
        movement.gather,
        (
            "offset_dims",
            "collapsed_slice_dims",
            "start_index_map",
            "index_vector_dim",
            "slice_sizes",
        ),
        Attributes(operand_batching_dims=(), start_indices_batching_dims=()),
    ),
    "dynamic-update-slice": Op(Kind.UPDATE, at_least(2), movement.dynamic_update_slice),
    "scatter": Op(
        Kind.UPDATE,
        at_least(3),
        movement.scatter,
        (
            *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
            *("index_vector_dim", "to_apply"),
        ),
        Attributes(input_batching_dims=(), scatter_indices_batching_dims=()),
    ),
    "reduce": Op(Kind.REDUCTION, at_least(2), folds.reduce, ("dimensions", "to_apply")),
    "reduce-window": Op(
        Kind.REDUCTION, at_least(2), folds.reduce_window, ("to_apply",), Attributes(window=())
    ),
    "dot": Op(Kind.REDUCTION, _TWO, folds.dot, defaults=_DOT_DEFAULTS),
    "convolution": Op(
        Kind.REDUCTION,
        _TWO,
        folds.convolution,
        ("dim_labels",),
        {"window": (), "feature_group_count": 1, "batch_group_count": 1},
    ),
    "select-and-scatter": Op(
        Kind.WHOLE,
        exactly(3),
        folds.select_and_scatter,
        ("select", "scatter"),
        Attributes(window=()),
    ),
    "sort": Op(Kind.WHOLE, at_least(1), routines.sort, ("dimensions", "to_apply")),
    "topk": Op(Kind.WHOLE, _ONE, routines.top_k, ("k",), {"largest": True}),
    "fft": Op(Kind.WHOLE, _ONE, routines.fft, ("fft_type", "fft_length")),
    "split-fft": Op(Kind.WHOLE, range(1, 3), routines.split_fft, ("fft_type", "fft_length")),
    "cholesky": Op(Kind.WHOLE, _ONE, routines.cholesky, defaults={"lower": False}),
    "triangular-solve": Op(
        Kind.WHOLE,
        _TWO,
        routines.triangular_solve,
        defaults={
            "left_side": False,
            "lower": False,
            "unit_diagonal": False,
            "transpose_a": "NO_TRANSPOSE",
        },
    ),
    "cumulate": Op(Kind.WHOLE, at_least(2), folds.cumulate, _ALONG_AXIS, {"is_reverse": False}),
    "scan": Op(
        Kind.CONTROL,
        at_least(1),
        structure.scan,
        _ALONG_AXIS,
        {"num_carries": 0, "is_reverse": False},
    ),
    "map": Op(Kind.CONTROL, at_least(1), structure.map_elements, ("to_apply",)),
    "batch-norm-training": Op(Kind.WHOLE, exactly(3), folds.batch_norm, _BATCH_NORM),
    **_each(
        "batch-norm-inference batch-norm-grad",
        Op(Kind.WHOLE, exactly(5), folds.batch_norm, _BATCH_NORM),
    ),
    "stochastic-convert": Op(Kind.WHOLE, _TWO, elements.stochastic_convert),
    "ragged-dot": Op(
        Kind.WHOLE,
        exactly(3),
        folds.ragged_dot,
        ("lhs_ragged_dims",),
        _DOT_DEFAULTS | Attributes(rhs_group_dims=()),
    ),
    "rng-bit-generator": Op(Kind.WHOLE, _ONE, routines.bit_generator, ("algorithm",)),
    "get-dimension-size": Op(Kind.WHOLE, _ONE, structure.dimension_size, ("dimensions",)),
    **AMONG_DEVICES,
    "custom-call": structured(Kind.WHOLE, at_least(0), structure.declared, "custom_call_target"),
    "infeed": structured(Kind.WHOLE, _ONE, structure.declared, effect=True),
    "outfeed": structured(Kind.WHOLE, _TWO, structure.token, effect=True),
    "rng": Op(Kind.WHOLE, _TWO, routines.rng, ("distribution",), effect=True),
    "rng-get-and-update-state": Op(
        Kind.WHOLE, exactly(0), structure.declared, ("delta",), effect=True
    ),
    "call": structured(Kind.CONTROL, at_least(0), structure.call, "to_apply"),
    "fusion": structured(Kind.CONTROL, at_least(0), structure.call, "calls"),
    "while": _LOOP,
    "loop": replace(_LOOP, arity=at_least(0)),
    **_each("conditional case", structured(Kind.CONTROL, at_least(1), structure.conditional)),
}
_STRIDED: dict[str, IndexRule] = {
    "broadcast": index_rules.broadcast,
    "reshape": index_rules.reshape,
    "transpose": index_rules.transpose,
    "reverse": index_rules.reverse,
    "slice": index_rules.static_slice,
    "dynamic-slice": index_rules.dynamic_slice,
}
_INDEX_RULES: dict[str, IndexRule] = {
    **{name: index_rules.in_step for name, op in OPS.items() if op.kind is Kind.ELEMENTWISE},
    **_STRIDED,
    "concatenate": index_rules.concatenate,
    "pad": index_rules.pad,
    "gather": index_rules.gather,
    "dynamic-update-slice": index_rules.dynamic_update_slice,
    "scatter": index_rules.scatter,
    "reduce": index_rules.reduce,
    "dot": index_rules.dot,
    "reduce-window": window_rules.reduce_window,
    "convolution": window_rules.convolution,
    **dict.fromkeys(["sort", "topk", "cumulate"], window_rules.whole_rows),
}
OPS |= {
    name: replace(OPS[name], reads=rule, is_strided=name in _STRIDED)
    for name, rule in _INDEX_RULES.items()
}


# XLA's other opcodes, and what each is a part of.
LEFT_OUT = {
    **dict.fromkeys(["dynamic-reshape", "set-dimension-size"], "dynamic shapes"),
    "scaled-dot": "block-scaled products",
}


# These give an array whose type or dimensions only the text can say.
TAKE_DECLARED_SHAPE = frozenset(
    {"broadcast", "reshape", "iota", "undefined", "convert", "bitcast-convert"}
    | {"dot", "ragged-dot", "convolution"}
)

PRODUCTS = ("dot", "convolution")
READS = ("slice", "dynamic-slice", "gather")  # touch only a part of their first operand
UPDATES = tuple(opcode for opcode, op in OPS.items() if op.kind is Kind.UPDATE)
FILLS = ("constant", "undefined", "iota", "broadcast")  # made from nothing, or from less
WITH_BODIES = ("loop", "case")  # all the control flow that `flatten` leaves


def kind_of(inst: Instruction) -> Kind:
    return OPS[inst.opcode].kind


def writes_slice(inst: Instruction) -> bool:
    """Whether it is its first operand, with its second in one box that starts at the others."""
    return inst.opcode == "dynamic-update-slice"


def has_effect(inst: Instruction) -> bool:
    """Whether the instruction, or anything that it calls, does more than give a result."""
    op = OPS[inst.opcode]
    if op.kind is Kind.CONTROL:
        return any(has_effect(inner) for callee in inst.called for inner in callee.instructions)
    return op.effect or bool(inst.attrs.get("custom_call_has_side_effect"))


def overwritten_operands(inst: Instruction) -> dict[ShapeIndex, tuple[int, ShapeIndex]]:
    """For each part of the result that takes over an operand's memory, that operand."""
    if kind_of(inst) is not Kind.UPDATE:
        return dict(inst.attrs.get("output_to_operand_aliasing", ()))
    return {index: (n, ()) for n, (index, _) in enumerate(inst.shape.leaves())}
