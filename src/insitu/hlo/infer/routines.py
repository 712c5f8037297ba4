"""Shape rules of operations on whole arrays."""

from __future__ import annotations

from dataclasses import replace

from insitu.hlo.infer.checks import (
    check_call,
    check_equal,
    declared_array,
    one_axis,
    one_or_tuple,
    require,
    same_dims,
    same_shapes,
    shapes_of,
)
from insitu.hlo.ir import Instruction
from insitu.hlo.shape import DTYPES, PRED, S32, Shape, array_shape, tuple_shape


def sort(inst: Instruction) -> Shape:
    one_axis(inst, len(same_dims(inst, inst.operands)))
    pairs = [operand.shape.with_dims(()) for operand in inst.operands for _ in range(2)]
    result = check_call(inst, inst.attrs["to_apply"], pairs)
    check_equal(inst, "the comparison's result", result, array_shape(PRED))
    return one_or_tuple(shapes_of(inst.operands))


def top_k(inst: Instruction) -> Shape:
    operand, k = inst.operands[0].shape, inst.attrs["k"]
    require(inst, operand.rank and 0 <= k <= operand.dims[-1], f"{operand} has no top {k}")
    require(inst, operand.dtype.kind != "complex", f"is not defined for {operand.dtype}")
    values = operand.with_dims((*operand.dims[:-1], k))
    return tuple_shape([values, values.with_dtype(S32)])


def fft(inst: Instruction) -> Shape:
    operand = inst.operands[0].shape
    kind, lengths = inst.attrs["fft_type"], inst.attrs["fft_length"]
    require(inst, kind in ("FFT", "IFFT", "RFFT", "IRFFT"), f"unknown fft_type {kind}")
    require(inst, 1 <= len(lengths) <= min(3, operand.rank), "fft_length needs 1 to 3 dimensions")
    require(inst, operand.dtype.real.name in ("f32", "f64"), f"is not defined for {operand.dtype}")
    whole = (*operand.dims[: -len(lengths)], *lengths)
    half = (*whole[:-1], whole[-1] and whole[-1] // 2 + 1)
    real, complex_ = operand.dtype.real, DTYPES[f"c{2 * operand.dtype.real.bits}"]
    signal = array_shape(real if "R" in kind else complex_, whole)
    spectrum = array_shape(complex_, half if "R" in kind else whole)
    given, result = (spectrum, signal) if kind.startswith("I") else (signal, spectrum)
    check_equal(inst, "the operand", operand, given)
    return result


def split_fft(inst: Instruction) -> Shape:
    part = same_shapes(inst, inst.operands)
    is_real = inst.attrs["fft_type"] == "RFFT"
    check_equal(inst, "the number of operands", len(inst.operands), 1 if is_real else 2)
    whole = part if is_real else part.with_dtype(DTYPES[f"c{2 * part.dtype.bits}"])
    result = fft(replace(inst, operands=[replace(inst.operands[0], shape=whole)]))
    parts = 2 if result.dtype.kind == "complex" else 1
    return one_or_tuple([result.with_dtype(part.dtype)] * parts)


def _square(inst: Instruction, shape: Shape) -> Shape:
    require(inst, shape.rank >= 2 and shape.dims[-1] == shape.dims[-2], f"{shape} is not square")
    require(inst, shape.dtype.real.is_float, f"is not defined for {shape.dtype}")
    return shape


def cholesky(inst: Instruction) -> Shape:
    return _square(inst, inst.operands[0].shape)


def triangular_solve(inst: Instruction) -> Shape:
    a, b = _square(inst, inst.operands[0].shape), inst.operands[1].shape
    check_equal(inst, "the right-hand side's rank", b.rank, a.rank)
    size = b.dims[-2 if inst.attrs["left_side"] else -1]
    check_equal(inst, "the matrix", a, b.with_dims((*b.dims[:-2], size, size)))
    return b


def bit_generator(inst: Instruction) -> Shape:
    state, algorithm = inst.operands[0].shape, inst.attrs["algorithm"]
    known = ("rng_default", "rng_philox", "rng_three_fry")
    require(inst, algorithm in known, f"unknown algorithm {algorithm}")
    require(inst, str(state) in ("u64[2]", "u64[3]"), "the state must be u64[2] or u64[3]")
    check_equal(inst, "the number of results", len(inst.shape.elements), 2)
    bits = declared_array(inst, inst.shape.elements[1], ["signed", "unsigned", "float"])
    require(inst, bits.dtype.bits >= 8, f"cannot give {bits}")
    return tuple_shape([state, bits])


def rng(inst: Instruction) -> Shape:
    kinds = {"rng_uniform": ["signed", "unsigned", "float"], "rng_normal": ["float"]}
    distribution = inst.attrs["distribution"]
    require(inst, distribution in kinds, f"unknown distribution {distribution}")
    shape = declared_array(inst, inst.shape, kinds[distribution])
    check_equal(inst, "its bounds", shapes_of(inst.operands), [shape.with_dims(())] * 2)
    return shape
