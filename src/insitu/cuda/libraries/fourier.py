"""Rewrites `split-fft` into a call to cuFFT, on interleaved complex numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall, add_call
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.hlo import Builder, Instruction
from insitu.hlo.shape import DTYPES, S32, Dims, tuple_shape
from insitu.passes.expand.terms import Term
from insitu.passes.rewrite import Rewriter, Rules

_TRANSFORMS = {
    "f32": {"FFT": "C2C", "IFFT": "C2C", "RFFT": "R2C", "IRFFT": "C2R"},
    "f64": {"FFT": "Z2Z", "IFFT": "Z2Z", "RFFT": "D2Z", "IRFFT": "Z2D"},
}
_FORWARD, _INVERSE = -1, 1


@dataclass(frozen=True)
class Fft(LibraryCall):
    """No inverse is scaled. IRFFT destroys its operand, which is also its first result."""

    fft_type: str
    lengths: Dims
    batch: int
    dtype: str  # of a real part

    @property
    def name(self) -> str:
        return f"cufft.{self.fft_type.lower()}"

    @property
    def workspace_bytes(self) -> int:
        """What cuFFT asks for unless a length has a large prime factor."""
        *leading, last = self.lengths
        last = last // 2 + 1 if "R" in self.fft_type else last
        size = 2 * DTYPES[self.dtype].bytes * self.batch * math.prod(leading) * last
        return size + WORKSPACE_ALIGNMENT

    def plan(self, session: Session) -> Enqueue:
        cufft = session.library("cufft")
        plan = session.own(cufft.create(), cufft.destroy)
        cufft.set_auto_allocation(plan, False)
        transform, packed = cufft.Type[_TRANSFORMS[self.dtype][self.fft_type]], (0, 1, 0)
        size = cufft.make_plan_many64(
            plan, len(self.lengths), self.lengths, *packed, *packed, transform, self.batch
        )

        def enqueue(at: Addresses) -> None:
            cufft.set_work_area(plan, session.workspace(at.workspace, self.workspace_bytes, size))
            cufft.set_stream(plan, session.stream)
            source = at.results[0] if self.fft_type == "IRFFT" else at.operands[0]
            direction = _INVERSE if self.fft_type.startswith("I") else _FORWARD
            cufft.xt_exec(plan, source, at.results[-1], direction)

        return enqueue


def split_fft(b: Rewriter, inst: Instruction) -> Instruction:
    kind, lengths, given = inst.attrs["fft_type"], inst.attrs["fft_length"], inst.operands
    made = inst.shape.leaves()[0][1]
    if not (given[0].shape.size and made.size):
        parts = [b.full(made, 0)] * len(inst.shape.leaves())
    elif math.prod(lengths) == 1:
        parts = [*given, b.full(made, 0)][: len(inst.shape.leaves())]
    else:
        parts = _transform(b, inst)
    if kind.startswith("I") and math.prod(lengths) > 1:
        parts = [(Term(b, part) * (1 / math.prod(lengths))).inst for part in parts]
    return b.op("tuple", *parts) if inst.shape.is_tuple else parts[0]


def _transform(b: Builder, inst: Instruction) -> list[Instruction]:
    kind, lengths, given = inst.attrs["fft_type"], inst.attrs["fft_length"], inst.operands
    made = inst.shape.leaves()[0][1]
    fft = Fft(kind, lengths, math.prod(made.dims[: -len(lengths)]), made.dtype.name)
    if kind == "IRFFT":
        spectrum = b.op("complex", *_hermitian(b, given, lengths))
        call = add_call(b, fft, [spectrum], tuple_shape([spectrum.shape, made]), overwrites=0)
        return b.elements(call)[1:]
    x = given[0] if kind == "RFFT" else b.op("complex", *given)
    result = add_call(b, fft, [x], made.with_dtype(DTYPES[f"c{2 * made.dtype.bits}"]))
    return [b.op("real", result), b.op("imag", result)]


def _hermitian(b: Builder, parts: Sequence[Instruction], lengths: Dims) -> list[Instruction]:
    """Gives the first and the Nyquist column the symmetry of a real array's transform.

    HLO ignores the part that lacks it, whereas what cuFFT makes of that depends on the lengths.
    """
    shape, last = parts[0].shape, parts[0].shape.rank - 1
    position, results = Term(b, b.iota(shape.with_dtype(S32), last)), []
    for x, combine in zip(parts, ("add", "subtract"), strict=True):
        result = Term(b, x)
        for n in (0,) if lengths[-1] % 2 else (0, lengths[-1] // 2):
            if len(lengths) > 1:
                mirror = column = b.reshape(b.slice_axis(x, last, n, n + 1), shape.dims[:-1])
                for axis in range(shape.rank - len(lengths), last):
                    mirror = _at_negated_index(b, mirror, axis)
                mean = Term(b, b.op(combine, column, mirror)) * 0.5
                even = Term(b, b.broadcast(mean.inst, shape.dims, range(last)))
                result = position.equals(n).select(even, result)
            elif combine == "subtract":
                result = position.equals(n).select(0, result)
        results.append(result.inst)
    return results


def _at_negated_index(b: Builder, x: Instruction, axis: int) -> Instruction:
    size = x.shape.dims[axis]
    if size <= 2:
        return x
    rest = b.op("reverse", b.slice_axis(x, axis, 1, size), dimensions=(axis,))
    return b.concatenate([b.slice_axis(x, axis, 0, 1), rest], axis)


def rejoined(_: Rewriter, inst: Instruction) -> Instruction | None:
    """The two parts of an interleaved array are that array."""
    re, im = inst.operands
    if (re.opcode, im.opcode) == ("real", "imag") and re.operands == im.operands:
        return re.operands[0] if re.operands[0].shape == inst.shape else None
    return None


RULES: Rules = {"split-fft": [split_fft], "complex": [rejoined]}
