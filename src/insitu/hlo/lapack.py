"""The custom calls with which JAX reaches LAPACK: their shapes and their options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from insitu.hlo.ir import HloError, Instruction
from insitu.hlo.shape import DTYPES, S32, Dims, DType, Shape

# Set on a call whose matrices are the transposes of the ones it means, as LAPACK stores them.
LETTERS = {"s": DTYPES["f32"], "d": DTYPES["f64"], "c": DTYPES["c64"], "z": DTYPES["c128"]}
COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}


class Signature(NamedTuple):
    """An array is its type (T, its Real or Complex form, or Integer), then a letter for each axis.

    The batch axes come before those. k is the lesser of m and n, and p is n - 1.
    """

    operands: str
    results: str
    options: Mapping[str, str] = {}  # the letters that each may be, or "" for a number
    complex_results: str = ""
    overwrites: Mapping[int, int] = {0: 0}  # the operand that each of these results starts as


_UPLO, _SVD = {"uplo": "LU"}, Signature("Tmn", "Tmn Rk Tmu Tvn I", {"mode": "ASN"})
SIGNATURES = {
    "potrf": Signature("Tnn", "Tnn I", _UPLO),
    "getrf": Signature("Tmn", "Tmn Ik I"),
    "geqrf": Signature("Tmn", "Tmn Tk"),
    "geqp3": Signature("Tmn In", "Tmn In Tk", overwrites={0: 0, 1: 1}),
    "orgqr": Signature("Tmn Tr", "Tmn"),
    "ormqr": Signature("Taw Tr Tmn", "Tmn", {"left": "", "transpose": ""}, overwrites={0: 2}),
    "syevd": Signature("Tnn", "Tnn Rn I", {"mode": "VN", **_UPLO}),
    "gesdd": _SVD,
    "gesvd": _SVD,
    "geev": Signature(
        "Tnn", "Tn Tn Cnn Cnn I", {"compute_left": "VN", "compute_right": "VN"}, "Tn Tnn Tnn I", {}
    ),
    "gees": Signature("Tnn", "Tnn Tnn Tn Tn I I", {"mode": "VN", "sort": "N"}, "Tnn Tnn Tn I I"),
    "gehrd": Signature("Tnn", "Tnn Tp I", {"low": "", "high": ""}),
    "sytrd": Signature("Tnn", "Tnn Rn Rp Tp I", _UPLO),
    "gtsv": Signature("Tm Tm Tm Tmn", "Tm Tm Tm Tmn I"),
    "trsm": Signature(
        "Taa Tmn", "Tmn", {"side": "LR", **_UPLO, "trans_x": "NTC", "diag": "NU"}, "", {0: 1}
    ),
}


def library_name(routine: str, dtype: DType) -> str:
    letter = next(letter for letter, known in LETTERS.items() if known is dtype)
    return letter + (COMPLEX_NAMES.get(routine, routine) if dtype.kind == "complex" else routine)


def target_of(routine: str, dtype: DType) -> str:
    return f"lapack_{library_name(routine, dtype)}_ffi"


TARGETS = {
    target_of(name, dtype): (name, dtype) for name in SIGNATURES for dtype in LETTERS.values()
}


def format_options(options: Mapping[str, str | int]) -> str:
    """Letters are written as ASCII codes."""
    fields = (f"{name} = {ord(x) if isinstance(x, str) else x}" for name, x in options.items())
    return "{" + ", ".join(fields) + "}"


@dataclass(frozen=True)
class LapackCall:
    routine: str  # its name for real numbers
    dtype: DType
    batch: Dims
    sizes: Mapping[str, int]  # by the letters of its signature
    letters: Mapping[str, str]
    numbers: Mapping[str, int]
    is_transposed: bool

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.routine]

    @staticmethod
    def of(inst: Instruction) -> LapackCall | None:
        """None for any other custom call. The checks keep LAPACK inside its arrays."""
        if inst.attrs["custom_call_target"] not in TARGETS:
            return None
        routine, dtype = TARGETS[inst.attrs["custom_call_target"]]
        batch, sizes = _match_shapes(inst, SIGNATURES[routine], dtype)
        options = _parse_options(inst, SIGNATURES[routine])
        call = LapackCall(routine, dtype, batch, sizes, *options, "stored_transposed" in inst.attrs)
        if not call._sizes_agree():
            raise HloError(
                inst, f"the sizes of its arrays do not suit {routine} with these options"
            )
        return call

    def _sizes_agree(self) -> bool:
        s = self.sizes
        m, n = s.get("m", s["n"]), s["n"]
        if max(s.values()) >= 2**31 or s.get("k", min(m, n)) != min(m, n):
            return False
        match self.routine:
            case "orgqr":
                return m >= n >= s["r"]
            case "ormqr":
                order = m if self.numbers["left"] else n
                return s["a"] == order and s["r"] <= min(order, s["w"])
            case "trsm":
                return s["a"] == (m if self.letters["side"] == "L" else n)
            case "gesdd" | "gesvd":
                mode, vectors = self.letters["mode"], (s["u"], s["v"])
                return mode == "N" or vectors == ((m, n) if mode == "A" else (s["k"], s["k"]))
            case "gehrd" if n and not 1 <= self.numbers["low"] <= self.numbers["high"] <= n:
                return False
        return s.get("p", max(n - 1, 0)) == max(n - 1, 0)


def _match_shapes(
    inst: Instruction, signature: Signature, dtype: DType
) -> tuple[Dims, dict[str, int]]:
    is_transposed, is_complex = "stored_transposed" in inst.attrs, dtype.kind == "complex"
    results = (is_complex and signature.complex_results) or signature.results
    patterns = f"{signature.operands} {results}".split()
    shapes = [*(x.shape for x in inst.operands), *(inst.shape.elements or [inst.shape])]
    if (len(inst.operands), len(shapes)) != (len(signature.operands.split()), len(patterns)):
        raise HloError(inst, "has the wrong number of operands or results for this LAPACK routine")
    # LAPACK itself packs complex eigenvectors into a real matrix.
    paired = dtype if is_transposed else DTYPES[f"c{2 * dtype.real.bits}"]
    types = {"T": dtype, "R": dtype.real, "C": paired, "I": S32}
    batch, sizes = shapes[0].dims[: 1 - len(patterns[0])], dict[str, int]()
    for (kind, *axes), shape in zip(map(list, patterns), shapes, strict=True):
        named = axes[::-1] if is_transposed else axes
        for axis, size in zip(named, shape.dims[len(batch) :], strict=False):
            sizes.setdefault(axis, size)
        wanted = Shape(types[kind], (*batch, *(sizes.get(axis, 1) for axis in named)))
        if shape != wanted:
            raise HloError(inst, f"has {shape} where this LAPACK routine needs {wanted}")
    return batch, sizes


def _parse_options(
    inst: Instruction, signature: Signature
) -> tuple[dict[str, str], dict[str, int]]:
    given = dict(
        re.findall(r"(\w+) = (\d{1,10}|true|false)\b", inst.attrs.get("backend_config", ""))
    )
    letters, numbers = {}, {}
    for name, allowed in signature.options.items():
        if name not in given:
            raise HloError(inst, f"its backend_config needs the option {name}")
        number = int(given[name]) if given[name].isdecimal() else int(given[name] == "true")
        if not allowed:
            numbers[name] = number
        elif number in map(ord, allowed):
            letters[name] = chr(number)
        else:
            raise HloError(inst, f"{name} must be the code of one of the letters {allowed}")
    return letters, numbers
