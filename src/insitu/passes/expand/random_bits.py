"""Random numbers. `rng-bit-generator` gives the same bits as XLA's, from Threefry or Philox."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.random_constants import (
    PHILOX_KEY_STEPS,
    PHILOX_MULTIPLIERS,
    PHILOX_ROUNDS,
    THREEFRY_PARITY,
    THREEFRY_ROTATIONS,
    paired_axis,
)
from insitu.hlo.shape import DTYPES, F32, F64, U32, U64, Dims, array_shape
from insitu.passes.expand.terms import Term
from insitu.passes.rewrite import Rewriter, Rules


def _scalars(b: Builder, state: Instruction) -> list[Term]:
    return [
        Term(b, b.reshape(b.slice_axis(state, 0, n, n + 1), ())) for n in range(state.shape.size)
    ]


def _words(x: Term) -> list[Term]:
    return [x.convert(U32), (x >> 32).convert(U32)]


def _joined(low: Term, high: Term) -> Term:
    return low.convert(U64) | high.convert(U64) << 32


def _threefry(key: Sequence[Term], counter: Sequence[Term]) -> list[Term]:
    keys = [*key, key[0] ^ key[1] ^ THREEFRY_PARITY]
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for group, rotations in enumerate(THREEFRY_ROTATIONS, 1):
        for distance in rotations:
            x += y
            y = (y << distance | y >> 32 - distance) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return [x, y]


def _philox(key: Sequence[Term], x: list[Term]) -> list[Term]:
    first, second = PHILOX_MULTIPLIERS
    for _ in range(PHILOX_ROUNDS):
        x = [
            *(x[2].apply("mulhi", second) ^ x[1] ^ key[0], x[2] * second),
            *(x[0].apply("mulhi", first) ^ x[3] ^ key[1], x[0] * first),
        ]
        key = [word + step for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return x


def _interleave(b: Builder, words: Sequence[Term], dims: Dims, axis: int) -> Instruction:
    """An array of `dims` whose slices along `axis` come from each of `words` in turn."""
    outer, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
    groups = -(-dims[axis] // len(words))
    joined = b.concatenate([b.reshape(w.inst, (outer, groups, 1, inner)) for w in words], 2)
    rows = b.reshape(joined, (outer, groups * len(words), inner))
    return b.reshape(b.slice_axis(rows, 1, 0, dims[axis]), dims)


def _counters(start: Term, count: int) -> Term:
    return start.spread((count,)) + Term(start.b, start.b.iota(array_shape(U64, (count,)), 0))


def _threefry_bits(b: Builder, state: list[Term], shape: Shape) -> tuple[list[Term], Instruction]:
    key, start = state[:2]
    dims, is_wide = shape.dims or (1,), shape.dtype.bits == 64
    axis = paired_axis(dims)
    pairs = math.prod(dims[:axis] + dims[axis + 1 :]) * -(-dims[axis] // 2)
    count = shape.size if is_wide else pairs
    words = _threefry(_words(key.spread((count,))), _words(_counters(start, count)))
    bits = _joined(*words).inst if is_wide else _interleave(b, words, dims, axis)
    return [key, start + count, *state[2:]], bits


def _philox_bits(b: Builder, state: list[Term], shape: Shape) -> tuple[list[Term], Instruction]:
    """The counter has 128 bits. A state of two words lends it the key as its high half."""
    key, low, high = [*state, state[0]][:3]
    count = -(-shape.size // (2 if shape.dtype.bits == 64 else 4))
    lows = _counters(low, count)
    highs = high.spread((count,)) + (lows < low.spread((count,))).convert(U64)
    words = _philox(_words(key.spread((count,))), _words(lows) + _words(highs))
    if shape.dtype.bits == 64:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    following = [key, low + count, high + (low + count < low).convert(U64)]
    return following[: len(state)], _interleave(b, words, (shape.size,), 0)


def bit_generator(b: Rewriter, inst: Instruction) -> Instruction:
    (given,), shape = inst.operands, inst.shape.elements[1]
    state = _scalars(b, given)
    generate = _threefry_bits if inst.attrs["algorithm"] == "rng_three_fry" else _philox_bits
    state, bits = generate(b, state, shape)
    typed = Term(b, b.reshape(bits, shape.dims)).convert(DTYPES[f"u{shape.dtype.bits}"])
    following = b.concatenate([b.reshape(word.inst, [1]) for word in state], 0)
    return b.op("tuple", following, typed.bitcast(shape.dtype).inst)


def _draw(b: Builder, shape: Shape) -> Term:
    """Fresh bits. The state that they come from persists from one call to the next."""
    counter = b.op("rng-get-and-update-state", shape=array_shape(U64, (2,)), delta=shape.size)
    state = _scalars(b, counter)
    bits = _philox_bits(b, [state[0].like(0), *state], shape)[1]
    return Term(b, b.reshape(bits, shape.dims))


def _fraction(b: Builder, shape: Shape, digits: int) -> Term:
    """A multiple of 2**-digits, from 0 up to but not 1."""
    bits = _draw(b, shape.with_dtype(U64 if shape.dtype is F64 else U32))
    return (bits >> bits.dtype.bits - digits).convert(shape.dtype) * 2.0**-digits


def rng(b: Rewriter, inst: Instruction) -> Instruction:
    shape, dtype = inst.shape, inst.shape.dtype
    first, second = (Term(b, x).spread(shape.dims) for x in inst.operands)
    if not dtype.is_float:
        span = second.convert(U64) - first.convert(U64)
        offset = _draw(b, span.inst.shape).apply("mulhi", span)
        return (first.convert(U64) + offset).convert(dtype).inst
    wide = shape if dtype is F64 else shape.with_dtype(F32)
    x, y = first.convert(wide.dtype), second.convert(wide.dtype)
    digits = ml_dtypes.finfo(wide.dtype.numpy).nmant
    if inst.attrs["distribution"] == "rng_uniform":
        drawn = (x + (y - x) * _fraction(b, wide, digits)).convert(dtype)
        return drawn.equals(second).select(first, drawn).inst  # Rounding may reach the open end.
    radius = ((-_fraction(b, wide, digits)).apply("log-plus-one") * -2).apply("sqrt")
    angle = _fraction(b, wide, digits) * math.tau
    return (x + y * radius * angle.apply("cosine")).convert(dtype).inst


RULES: Rules = {"rng-bit-generator": [bit_generator], "rng": [rng]}
