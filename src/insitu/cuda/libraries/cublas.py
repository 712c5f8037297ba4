"""Matrix products: through cuBLAS, or through cuBLASLt when they have an epilogue.

The libraries are column-major, so they are asked for the transposed product, right operand first.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.errors import Error
from insitu.hlo.shape import DTYPES

WORKSPACE_BYTES = 4 << 20

_DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_NARROW_REDUCTION = 16  # a math mode
_BIAS, _ACTIVATIONS = 4, {None: 0, "relu": 2, "gelu": 32}
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8  # attributes of an operation
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_A = 1, 3, 5  # preferences; B, C and D follow A
_IN_COMPUTE_TYPE = 2  # a reduction scheme


class Matrix(NamedTuple):
    """Where the matrices lie in an operand, in elements."""

    offset: int
    batch_stride: int
    leading: int  # the stride between rows, or between columns if it is transposed
    transposed: bool


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_uint64 * 8), ("rest", ctypes.c_uint64 * 4))


def bind_cublas(session: Session, workspace: int, offered: int) -> Callable[..., None]:
    """Without a workspace of the caller's, cuBLAS would capture allocations."""
    call, size = session.bound("cublas"), offered - WORKSPACE_ALIGNMENT
    call("cublasSetWorkspace_v2", session.workspace(workspace, offered, size), c_size_t(size))
    return call


@dataclass(frozen=True)
class Gemm(LibraryCall):
    """[batch, m, k] by [batch, k, n]. A bias is a third operand, with n elements."""

    batch: int
    m: int
    n: int
    k: int
    lhs: Matrix
    rhs: Matrix
    operand_type: str
    result_type: str
    tf32: bool
    bias: bool = False
    activation: str | None = None

    @property
    def takes_bias(self) -> bool:
        return self.batch == 1 and self.result_type != "f64"

    @property
    def takes_activation(self) -> bool:
        """On f32 operands, cuBLASLt's ReLU can turn a NaN into 0 and its GELU saves no kernel."""
        return self.takes_bias and self.operand_type != "f32"

    @property
    def has_epilogue(self) -> bool:
        return self.bias or self.activation is not None

    @property
    def name(self) -> str:
        return "cublasLt.matmul" if self.has_epilogue else "cublas.gemm"

    @property
    def workspace_bytes(self) -> int:
        return WORKSPACE_BYTES + WORKSPACE_ALIGNMENT

    def plan(self, session: Session) -> Enqueue:
        if self.has_epilogue:
            return _Matmul(self, session).enqueue
        session.bound("cublas")("cublasSetMathMode", _NO_NARROW_REDUCTION)
        return partial(self._enqueue, session)

    @property
    def compute_type(self) -> int:
        if self.result_type == "f64":
            return _COMPUTE_64F
        return _COMPUTE_TF32 if self.tf32 and self.operand_type == "f32" else _COMPUTE_32F

    def scalar(self, value: float) -> Any:
        return byref(c_double(value) if self.result_type == "f64" else c_float(value))

    def starts(self, at: Addresses) -> tuple[int, int]:
        """The first elements of the right operand and of the left."""
        size = DTYPES[self.operand_type].bytes
        return at.operands[1] + size * self.rhs.offset, at.operands[0] + size * self.lhs.offset

    def _enqueue(self, session: Session, at: Addresses) -> None:
        given, made = _DATA_TYPES[self.operand_type], _DATA_TYPES[self.result_type]
        first, second = (
            (c_void_p(start), given, matrix.leading, c_int64(matrix.batch_stride))
            for start, matrix in zip(self.starts(at), (self.rhs, self.lhs), strict=True)
        )
        bind_cublas(session, at.workspace, self.workspace_bytes)(
            "cublasGemmStridedBatchedEx",
            *(self.rhs.transposed, self.lhs.transposed, self.n, self.m, self.k),
            *(self.scalar(1), *first, *second, self.scalar(0)),
            *(c_void_p(at.results[0]), made, self.n, c_int64(self.m * self.n)),
            *(self.batch, self.compute_type, _DEFAULT_ALGORITHM),
        )


class _Matmul:
    """The cuBLASLt descriptors of a product with no batch."""

    def __init__(self, gemm: Gemm, session: Session) -> None:
        self.gemm, self.session, self.lt = gemm, session, session.library("cublasLt")
        self.operation = self.create("MatmulDesc", gemm.compute_type, _DATA_TYPES["f32"])
        self.describe(_TRANSPOSE_A, c_int(gemm.rhs.transposed))
        self.describe(_TRANSPOSE_B, c_int(gemm.lhs.transposed))
        epilogue = _BIAS * gemm.bias | _ACTIVATIONS[gemm.activation]
        self.describe(_EPILOGUE, c_uint32(epilogue))
        self.preference = self.create("MatmulPreference")
        self.prefer(_MAX_WORKSPACE, c_size_t(WORKSPACE_BYTES))
        self.prefer(_REDUCTION_SCHEMES, c_uint32(_IN_COMPUTE_TYPE))
        self.first = self.layout(gemm.operand_type, gemm.k, gemm.n, gemm.rhs)
        self.second = self.layout(gemm.operand_type, gemm.m, gemm.k, gemm.lhs)
        self.result = self.layout(gemm.result_type, gemm.m, gemm.n, Matrix(0, 0, gemm.n, False))

    def create(self, kind: str, *arguments: Any) -> Any:
        made = self.lt.create(f"cublasLt{kind}Create", *arguments)
        return self.session.own(self.lt, f"cublasLt{kind}Destroy", made)

    def describe(self, attribute: int, value: Any) -> None:
        self.set("cublasLtMatmulDescSetAttribute", self.operation, attribute, value)

    def prefer(self, attribute: int, value: Any) -> None:
        self.set("cublasLtMatmulPreferenceSetAttribute", self.preference, attribute, value)

    def set(self, function: str, owner: c_void_p, attribute: int, value: Any) -> None:
        self.lt.call(function, owner, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def layout(self, dtype: str, rows: int, columns: int, matrix: Matrix) -> Any:
        stored = (rows, columns) if matrix.transposed else (columns, rows)
        return self.create(
            "MatrixLayout", _DATA_TYPES[dtype], *map(c_int64, (*stored, matrix.leading))
        )

    def enqueue(self, at: Addresses) -> None:
        gemm, call = self.gemm, self.session.bound("cublasLt")
        if gemm.bias:
            self.describe(_BIAS_POINTER, c_void_p(at.operands[2]))
        addresses = *gemm.starts(at), at.results[0], at.results[0]
        for n, address in enumerate(addresses):
            # No kernel needs more than 16, and so a move does not change the choice.
            self.prefer(_ALIGNMENT_A + n, c_uint32(min(address & -address, 16)))
        layouts = self.first, self.second, self.result, self.result
        best, found = _Heuristic(), c_int()
        call(
            "cublasLtMatmulAlgoGetHeuristic",
            *(self.operation, *layouts, self.preference, 1, byref(best), byref(found)),
        )
        if not found.value:
            raise Error(f"cuBLASLt has no algorithm for {gemm!r}")
        a, b, c, d = zip(map(c_void_p, addresses), layouts, strict=True)
        workspace = self.session.workspace(at.workspace, gemm.workspace_bytes, WORKSPACE_BYTES)
        call(
            "cublasLtMatmul",
            *(self.operation, gemm.scalar(1), *a, *b, gemm.scalar(0), *c, *d, byref(best)),
            *(workspace, c_size_t(WORKSPACE_BYTES), c_void_p(self.session.stream)),
        )
