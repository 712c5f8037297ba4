"""Gathers from a table that fits in a few registers, by the permutations of x86."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.codegen.index import Affine
from insitu.codegen.values import Value, integer_like, power_above, power_below
from insitu.hlo.shape import U32, U64, Shape

MAX_PERMUTATIONS = 8
MIN_LANES_TO_WAIT = 16
# By the 32-bit words in a register: the feature that has the permutation, and its name.
_PERMUTATIONS = {8: ("avx2", "avx2.permd"), 16: ("avx512f", "avx512.permvar.si.512")}


@dataclass(frozen=True)
class Table:
    """An array as 32-bit words. A narrow element is widened to one, and a wide one takes two."""

    pointer: Value
    shape: Shape
    fixed: bool

    @property
    def words_each(self) -> int:
        return -(-self.shape.dtype.bytes // 4)

    @property
    def words(self) -> int:
        return self.shape.size * self.words_each

    def look_up(self, at: Affine) -> Value | None:
        """The elements, unless loading them one by one is quicker."""
        f, dtype, lanes = self.pointer.f, self.shape.dtype, power_above(at.lanes)
        wanted = lanes * self.words_each
        widths = [n for n, (feature, _) in _PERMUTATIONS.items() if f.target.has(feature)]
        widths = [n for n in widths if n <= f.target.lanes(U32)]
        if not widths or lanes < 4 or dtype.bytes > 8:
            return None
        # A load that spans two recent stores has to wait for them, which a few lanes do not repay.
        if not self.fixed and at.lanes < MIN_LANES_TO_WAIT:
            return None
        width = widths[-1 if max(wanted, self.words) > widths[0] else 0]
        answers = -(-wanted // width)
        step = 2 * width if width == 16 else width  # AVX-512 can take from two registers at once.
        if not 0 < -(-self.words // step) <= min(MAX_PERMUTATIONS, lanes // (2 * answers)):
            return None

        def answer(places: Value) -> Value:
            found = None
            for start in range(0, self.words, step):
                firsts = range(start, min(start + step, self.words), width)
                here = _permute(places, *(self._register(n, width) for n in firsts))
                found = here if found is None else (places >= start).select(here, found)
            assert found
            return found

        places = self._places(at)
        parts = [
            answer(places.shuffle([min(start + n, wanted - 1) for n in range(width)]))
            for start in range(0, wanted, width)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
        found = parts[0].first_lanes(at.lanes * self.words_each)
        if self.words_each == 2:
            return found.regrouped(dtype, at.lanes)
        return found.resize(integer_like(dtype, signed=False)).bitcast(dtype)

    def _places(self, at: Affine) -> Value:
        if self.words_each == 1:
            return at.value(self.pointer.f, U32).padded()
        low = at.value(self.pointer.f, U64).padded() << 1
        return (low | (low | 1) << 32).regrouped(U32, 2 * low.lanes)

    def _register(self, start: int, width: int) -> Value:
        """Two loads that may overlap cover any count, and do not reach past the table."""
        count = min(width, self.words - start)
        each = power_below(count)
        unit = U32 if self.words_each == 2 else integer_like(self.shape.dtype, signed=False)
        first, last = (
            self.pointer.f.load(self.pointer.offset(n, unit), unit, each, self.fixed).resize(U32)
            for n in (start, start + count - each)
        )
        picks = [min(n, count - 1) for n in range(width)]
        picks = [n if n < each else n + 2 * each - count for n in picks]
        return first.shuffle(picks, last if count > each else None)


def _permute(places: Value, words: Value, more: Value | None = None) -> Value:
    f, lanes = words.f, words.lanes
    if more:
        return f.call_pure("llvm.x86.avx512.vpermi2var.d.512", U32, lanes, words, places, more)
    return f.call_pure(f"llvm.x86.{_PERMUTATIONS[lanes][1]}", U32, lanes, words, places)


def permuted(window: Value, at: Affine) -> Value:
    """The lanes of a short vector at these places."""
    f, places = window.f, at.value(window.f, U32)
    feature, name = _PERMUTATIONS.get(at.lanes, ("", ""))
    if window.lanes > 2 and window.dtype.bytes == 4 and name and f.target.has(feature):
        words = window.bitcast(U32).shuffle([n % window.lanes for n in range(at.lanes)])
        return _permute(places, words).bitcast(window.dtype)
    found = window.shuffle([0] * at.lanes)
    for n in range(1, at.bounds[1] + 1):
        found = places.equals(n).select(window.shuffle([n] * at.lanes), found)
    return found
