"""The lengths of LAPACK's work arrays.

LAPACK works out lengths and offsets in 32 bits, both when it is asked what it wants and when it
runs. The bounds here are exact integers, so they show where that would wrap around.
"""

from __future__ import annotations

from typing import NamedTuple

from insitu.hlo.lapack import LapackCall

MAX_LENGTH = 2**31 - 1
_BLOCK = 64  # the most reflectors that a routine applies at once


class Bounds(NamedTuple):
    least: int  # that the routine runs with
    most: int  # that it can put to use


def work_bounds(call: LapackCall) -> dict[str, Bounds]:
    """For each work array that the routine may have."""
    n, is_complex = call.sizes["n"], call.dtype.kind == "complex"
    m = call.sizes.get("m", n)
    k, has_vectors = min(m, n), call.letters.get("mode") != "N"

    def blocked(least: int, width: int, reflectors: int = k) -> Bounds:
        """With a panel of that width and its triangular factor."""
        return Bounds(least, least + width * min(reflectors, _BLOCK) + _BLOCK * (_BLOCK + 1))

    real = integers = 0
    match call.routine:
        case "geqrf" | "orgqr":
            work = blocked(n, n)
        case "geqp3":
            work, real = blocked(3 * n + 1, n + 1), 2 * n
        case "ormqr":
            width = n if call.numbers["left"] else m
            work = blocked(width, width, call.sizes["r"])
        case "syevd":
            least = 2 * n + 1
            real, integers = (2 * n * n + 5 * n + 1, 5 * n + 3) if has_vectors else (n, 1)
            if has_vectors:
                least = n * n + 2 * n if is_complex else real + n
            work = Bounds(least, max(least, blocked(2 * n, n).most))
        case "gesdd" | "gesvd":
            # A very oblong matrix is made square first. In some modes its long side still counts.
            side, modes = min(max(m, n), 2 * k), "A" if call.routine == "gesdd" else "AS"
            long = max(m, n) if call.letters["mode"] in modes else side
            if call.routine == "gesdd":
                squares = has_vectors * (1 if is_complex else 4) * k * k
                work, integers = blocked(squares + 9 * k + long, k + long), 8 * k
                real = k * (2 * side + 3 * k + 5) if has_vectors else 7 * k
            else:
                least, most = blocked(4 * k + long, k + long)
                work, real = Bounds(least, most + has_vectors * m * k), 5 * k
        case _:  # What these ask for is a few hundred times the order, which is at most 2²².
            work, real = Bounds(4 * n, MAX_LENGTH), 2 * n
    real *= is_complex
    return {"work": work, "rwork": Bounds(real, real), "iwork": Bounds(integers, integers)}


def fits_32_bits(call: LapackCall) -> bool:
    return all(bounds.most <= MAX_LENGTH for bounds in work_bounds(call).values())
