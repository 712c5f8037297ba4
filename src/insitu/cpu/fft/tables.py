"""How a length is factored, and the roots of unity that its transform needs.

Equal tables are one object, so a program holds each once.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from insitu.codegen.values import power_above
from insitu.hlo.shape import Array, DType

MAX_UNROLLED_RADIX = 13  # The butterfly of a larger prime is a loop.
LOOPED_RESULTS = 4  # the pairs of results that such a loop makes at once
_kept = lru_cache(maxsize=16)


def radices(length: int) -> list[int]:
    """The passes of a transform.

    Radix 8 runs out of registers, except in the last pass, which has no twiddles.
    """
    odd, factor, twos = [], 3, length & -length
    length //= twos
    while length > 1:
        factor = length if factor * factor > length else factor
        while length % factor == 0:
            odd.append(factor)
            length //= factor
        factor += 2
    fours = []
    while twos % 4 == 0 and twos != 8:
        fours.append(4)
        twos //= 4
    return odd[::-1] + fours + [twos] * (twos > 1)


def looped_terms(length: int) -> int:
    """How many terms the looped butterflies sum for each point."""
    return sum(radix for radix in radices(length) if radix > MAX_UNROLLED_RADIX)


def convolution_length(least: int) -> int:
    """The first length from `least` that is quick to transform."""
    return min(odd * power_above(-(-least // odd)) for odd in (1, 3, 5))


def two_factors(length: int, lanes: int) -> tuple[int, int]:
    """The split that wastes the fewest lanes, and of those the most even."""

    def waste(factor: int) -> float:
        sides = factor, length // factor
        return sum(-(-side // lanes) * lanes / side for side in sides) + sides[1] / factor / 64

    first = min((n for n in range(1, math.isqrt(length) + 1) if length % n == 0), key=waste)
    return first, length // first


def _roots(steps: Array, length: int) -> Array:
    """exp(-2 pi i steps / length), exact at the quarters of the circle."""
    quarters = (8 * steps + length) // (2 * length)
    rest = (4 * steps - quarters * length) * (np.pi / 2 / length)
    return np.asarray((np.cos(rest) - 1j * np.sin(rest)) * np.array([1, -1j, -1, 1j])[quarters % 4])


def _parts(values: Array, dtype: DType, axis: int) -> Array:
    return np.stack([values.real, values.imag], axis).astype(dtype.numpy)


@_kept
def pass_twiddles(length: int, dtype: DType) -> Array:
    """Each pass's in turn, as [place in the sequence, output but the first, part].

    Those of a looped butterfly follow its coefficients.
    """
    tables = []
    for radix in radices(length):
        twiddles = _roots(np.outer(range(length // radix), range(1, radix)), length)
        tables += [_coefficients(radix), _parts(twiddles, dtype, -1)]
        length //= radix
    return np.concatenate([table.ravel() for table in tables]).astype(dtype.numpy)


def _coefficients(radix: int) -> Array:
    """[block of results, cosines or sines, term, result]. The last block may overlap another."""
    half = radix // 2 * (radix > MAX_UNROLLED_RADIX)
    firsts = np.minimum(np.arange(0, half, LOOPED_RESULTS), half - LOOPED_RESULTS)
    results = firsts[:, None, None] + np.arange(1, LOOPED_RESULTS + 1)
    roots = _roots(results * np.arange(1, half + 1)[:, None] % radix, radix)
    return np.stack([roots.real, -roots.imag], 1)


def coefficient_count(radix: int) -> int:
    return _coefficients(radix).size


@_kept
def cross_twiddles(
    points: int, columns: int, lanes: int, width: int, dtype: DType
) -> tuple[Array, Array]:
    """The factors between the two steps of a long transform, as the product of two small tables.

    One is [tile, point, part] and the other [point, part, lane].
    """
    panels = np.minimum(np.arange(0, columns, width), columns - width)
    starts = np.add.outer(panels, np.arange(0, width, lanes)).ravel()
    by_tile = _roots(np.outer(starts, np.arange(points)), points * columns)
    by_lane = _roots(np.outer(np.arange(points), np.arange(lanes)), points * columns)
    return _parts(by_tile, dtype, -1), _parts(by_lane, dtype, 1)


@_kept
def real_twiddles(half: int, scale: float, dtype: DType) -> Array:
    """[part, k] of -i exp(-pi i k / half), scaled."""
    return _parts(-1j * scale * _roots(np.arange(half), 2 * half), dtype, 0)


@_kept
def chirps(length: int, padded: int, dtype: DType) -> tuple[Array, Array]:
    """[part, k] of Bluestein's chirp, and of the spectrum that convolves with its conjugate."""
    chirp = _roots(np.arange(length) ** 2 % (2 * length), 2 * length)
    wrapped = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    return _parts(chirp, dtype, 0), _parts(np.fft.fft(wrapped) / padded, dtype, 0)
