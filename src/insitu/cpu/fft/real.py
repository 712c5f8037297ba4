"""Between the spectrum of 2 h real numbers, and the transform of them as h complex ones.

Either way, with x from place k and y the conjugate from place h - k, result k is
(x + y) / 2 - i exp(-pi i k / h) (x - y) / 2. Going back, x and y change places: that reverses the
result, so that a forward transform of it is the inverse that is wanted.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from insitu.codegen.function import Function
from insitu.codegen.values import Operand, Value, power_below
from insitu.cpu.fft.butterflies import Complex
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.hlo import DType, HloError

TARGET = "insitu.fft.real"
_BLOCK = 4096  # places in a unit of work
_SHARED_PLACES = 1 << 15


@dataclass(frozen=True)
class Untangling:
    """The operands are the two parts of the rows, and the twiddles."""

    rows: int
    half: int
    inverse: bool
    scale: float  # of the result; the twiddles carry half of it

    @property
    def blocks(self) -> int:
        return max(self.half // _BLOCK, 1)

    @property
    def is_shared(self) -> bool:
        """Only if the steps around it are: otherwise it would drag their data between cores."""
        return self.rows * self.half >= _SHARED_PLACES


def _emit(site: Site) -> None:
    inst = site.instruction
    if not isinstance(step := inst.attrs.get("step"), Untangling):
        raise HloError(inst, f"{TARGET} is for insitu's own use")
    kernel = partial(_kernel, step, inst.operands[0].shape.dtype)
    launch(site.f, [*site.results, *site.operands], step.rows * step.blocks, kernel, step.is_shared)


def _kernel(step: Untangling, dtype: DType, share: Share) -> None:
    f, half, (*arrays, twiddles) = share.f, step.half, share.arguments
    lanes = min(f.target.lanes(dtype), power_below(half - 1))
    vectors = -(-(half - 1) // lanes)
    with f.loop(share.begin, share.end, trips=share.units) as unit:
        row, block = unit.index / step.blocks, unit.index % step.blocks
        targets = [p.offset(row * (half + 1 - step.inverse), dtype) for p in arrays[:2]]
        sources = [p.offset(row * (half + step.inverse), dtype) for p in arrays[2:]]
        rows = _Rows(f, dtype, sources, targets)
        f.when(block.equals(0), partial(_ends, step, rows))
        first, last = (n * vectors / step.blocks for n in (block, block + 1))
        with f.loop(first, last, trips=vectors / step.blocks) as loop:
            k = (loop.index * lanes + 1).minimum(half - lanes)
            ahead, behind = rows.load(k, lanes), rows.load((half - lanes + 1) - k, lanes)
            behind = Complex(*(v.shuffle(range(lanes)[::-1]) for v in (behind.re, behind.im)))
            x, y = (behind, ahead) if step.inverse else (ahead, behind)
            total, difference = Complex(x.re + y.re, x.im - y.im), Complex(x.re - y.re, x.im + y.im)
            parts = (twiddles.offset(k + start, dtype) for start in (0, half))
            twiddle = Complex(*(f.load(part, dtype, lanes) for part in parts))
            rows.store(k, total.scaled(step.scale / 2) + difference * twiddle)


def _ends(step: Untangling, rows: _Rows) -> None:
    """The spectrum's two ends are real, and share place 0 of the complex transform."""
    first = rows.load(0, 1)
    if step.inverse:
        last = rows.load(step.half, 1)
        rows.store(0, Complex(first.re + last.re, first.re - last.re).scaled(step.scale / 2))
    else:
        for k, value in ((0, first.re + first.im), (step.half, first.re - first.im)):
            rows.store(k, Complex(value * step.scale, value.like(0)))


@dataclass(frozen=True)
class _Rows:
    f: Function
    dtype: DType
    sources: list[Value]
    targets: list[Value]

    def load(self, k: Operand, lanes: int) -> Complex:
        pointers = (source.offset(k, self.dtype) for source in self.sources)
        return Complex(*(self.f.load(pointer, self.dtype, lanes) for pointer in pointers))

    def store(self, k: Operand, x: Complex) -> None:
        for target, part in zip(self.targets, (x.re, x.im), strict=True):
            self.f.store(target.offset(k, self.dtype), part)


ROUTINE = Routine(_emit)
