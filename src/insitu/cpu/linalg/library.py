"""Calls LAPACK."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from insitu.codegen.values import Value
from insitu.cpu.bulk import copy_bytes
from insitu.cpu.lapack_symbols import SYMBOL_PREFIX, lapack_address
from insitu.cpu.linalg.workspace import work_bounds
from insitu.cpu.support import LINE
from insitu.hlo.lapack import LapackCall, library_name
from insitu.hlo.shape import S32, Array

# Each routine's arguments, all of which are pointers. A word is a size or an option of the call,
# an operand (x0) or a result (y0), a private copy of operand 0, or a work array and its length.
# What is in brackets is only for complex numbers, and a bar parts a real form from a complex one.
_ARGUMENTS = {
    "potrf": "uplo n y0 n y1",
    "getrf": "m n y0 m y1 y2",
    "geqrf": "m n y0 m y1 work #work info",
    "geqp3": "m n y0 m y1 y2 work #work [rwork] info",
    "orgqr": "m n r y0 m x1 work #work info",
    "ormqr": "side turn m n r copy a x1 y0 m work #work info",
    "syevd": "mode uplo n y0 n y1 work #work [rwork] [#rwork] iwork #iwork y2",
    "gesdd": "mode m n y0 m y1 y2 m y3 v work #work [rwork] iwork y4",
    "gesvd": "mode mode m n y0 m y1 y2 m y3 v work #work [rwork] y4",
    "geev": "compute_left compute_right n copy n y0 y1 y2 n y3 n work #work y4"
    "| compute_left compute_right n copy n y0 y1 n y2 n work #work rwork y3",
    "gees": "mode sort unused n y0 n y4 y2 y3 y1 n work #work unused y5"
    "| mode sort unused n y0 n y3 y2 y1 n work #work rwork unused y4",
    "gehrd": "n low high y0 n y1 work #work y2",
    "sytrd": "uplo n y0 n y1 y2 y3 work #work y4",
    "trsm": "side uplo trans_x diag m n one x0 a y0 m",
    "trsv": "uplo turn diag n x0 n y0 m",
}


class LibraryCall:
    def __init__(self, call: LapackCall) -> None:
        is_complex = call.dtype.kind == "complex"
        is_vector = call.letters.get("side") == "R" and call.sizes["m"] == 1 and not is_complex
        routine = "trsv" if is_vector else call.routine
        words = _ARGUMENTS[routine].split("|")[-is_complex].split()
        self.call, self.name = call, library_name(routine, call.dtype)
        self.words = [word.strip("[]") for word in words if is_complex or word[0] != "["]
        self.constants = _constants(call)
        self.offsets: dict[str, int] = {}  # into the scratch space
        self.scratch_bytes = 0
        for word, size in self._work_arrays().items():
            self.offsets[word] = self.scratch_bytes
            self.scratch_bytes += -(-size // LINE) * LINE

    def _work_arrays(self) -> dict[str, int]:
        """The bytes of each. Their lengths join the constants."""
        dtype, sizes = self.call.dtype, {}
        types = {"work": dtype, "rwork": dtype.real, "iwork": S32}
        for word, (least, most) in work_bounds(self.call).items():
            if word in self.words:
                length = max(least, min(self._wanted_work(), most)) if least < most else least
                self.constants[f"#{word}"] = np.array(length, np.int32)
                sizes[word] = length * types[word].bytes
        return sizes | ({"copy": self._copy_bytes} if "copy" in self.words else {})

    @property
    def _copy_bytes(self) -> int:
        sizes = self.call.sizes
        return math.prod(sizes.get(axis, sizes["n"]) for axis in "aw") * self.call.dtype.bytes

    def _wanted_work(self) -> int:
        """Given lengths of -1, a routine writes the one that it is fastest with into `work`."""
        arrays = {word: np.zeros(2, self.call.dtype.numpy) for word in self.words} | self.constants
        arrays |= {word: np.array(-1, np.int32) for word in self.words if word[0] == "#"}
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self.words))
        function = signature(lapack_address(self.name))
        function(*(arrays[word].ctypes.data for word in self.words))
        # A length in single precision may have been rounded down.
        return math.ceil(float(arrays["work"][0].real) * (1 + 2**-22)) + 1

    def emit(self, operands: Sequence[Value], results: Sequence[Value], scratch: Value) -> None:
        f = scratch.f
        pointers = {word: scratch.offset(offset) for word, offset in self.offsets.items()}
        pointers |= {f"x{n}": pointer for n, pointer in enumerate(operands)}
        pointers |= {f"y{n}": pointer for n, pointer in enumerate(results)}
        pointers["info"] = pointers["unused"] = f.allocate(S32.bytes)
        if "copy" in pointers:
            copy_bytes(pointers["copy"], operands[0], f.index(self._copy_bytes))
        arguments = (
            pointers.get(x) or f.symbol(f.unit.table(self.constants[x])) for x in self.words
        )
        f.call(SYMBOL_PREFIX + self.name, *arguments)


def _constants(call: LapackCall) -> dict[str, Array]:
    letters = dict(call.letters)
    if call.routine == "ormqr":
        adjoint = "C" if call.dtype.kind == "complex" else "T"
        letters["side"] = "L" if call.numbers["left"] else "R"
        letters["turn"] = adjoint if call.numbers["transpose"] else "N"
    elif call.routine == "trsm":
        letters["turn"] = "T" if letters["trans_x"] == "N" else "N"
    constants = {name: np.frombuffer(x.encode(), np.uint8) for name, x in letters.items()}
    numbers = {name: np.array(x, np.int32) for name, x in {**call.sizes, **call.numbers}.items()}
    return {**constants, **numbers, "one": np.ones((), call.dtype.numpy)}
