"""Matrix products: through cuBLAS, or through cuBLASLt when they have an epilogue.

The libraries are column-major, so they are asked for the transposed product, right operand first.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.errors import Error
from insitu.hlo.shape import DTYPES

WORKSPACE_BYTES = 4 << 20

_DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}  # as cudaDataType_t numbers them
_SCALES = {name: np.array([1, 0], DTYPES[name].numpy) for name in ("f32", "f64", "c64", "c128")}


class Matrix(NamedTuple):
    """Where the matrices lie in an operand, in elements."""

    offset: int
    batch_stride: int
    leading: int  # the stride between rows, or between columns if it is transposed
    transposed: bool


def cublas_handle(session: Session, workspace: int, offered: int) -> int:
    """Without a workspace of the caller's, cuBLAS would capture allocations."""
    handle, size = session.handle("cublas"), offered - WORKSPACE_ALIGNMENT
    cublas = session.library("cublas")
    cublas.set_math_mode(handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
    cublas.set_workspace(handle, session.workspace(workspace, offered, size), size)
    return handle


def one_and_zero(dtype: str) -> tuple[int, int]:
    """Their addresses on the host, in the type that cuBLAS scales such results in."""
    scales = _SCALES.get(dtype, _SCALES["f32"])
    return scales.ctypes.data, scales.ctypes.data + scales.itemsize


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
        session.handle("cublas")
        return partial(self._enqueue, session)

    def compute_type(self, session: Session) -> Any:
        kinds = session.library("cublas").ComputeType
        if self.result_type == "f64":
            return kinds.COMPUTE_64F
        is_tf32 = self.tf32 and self.operand_type == "f32"
        return kinds.COMPUTE_32F_FAST_TF32 if is_tf32 else kinds.COMPUTE_32F

    def starts(self, at: Addresses) -> tuple[int, int]:
        """The first elements of the right operand and of the left."""
        size = DTYPES[self.operand_type].bytes
        return at.operands[1] + size * self.rhs.offset, at.operands[0] + size * self.lhs.offset

    def _enqueue(self, session: Session, at: Addresses) -> None:
        cublas, (one, zero) = session.library("cublas"), one_and_zero(self.result_type)
        first, second = (
            (start, _DATA_TYPES[self.operand_type], matrix.leading, matrix.batch_stride)
            for start, matrix in zip(self.starts(at), (self.rhs, self.lhs), strict=True)
        )
        cublas.gemm_strided_batched_ex(
            cublas_handle(session, at.workspace, self.workspace_bytes),
            *(self.rhs.transposed, self.lhs.transposed, self.n, self.m, self.k),
            *(one, *first, *second, zero),
            *(at.results[0], _DATA_TYPES[self.result_type], self.n, self.m * self.n),
            *(self.batch, self.compute_type(session), cublas.GemmAlgo.DEFAULT),
        )


class _Matmul:
    """The cuBLASLt descriptors of a product with no batch."""

    def __init__(self, gemm: Gemm, session: Session) -> None:
        lt = self.lt = session.library("cublasLt")
        self.gemm, self.session, self.handle = gemm, session, session.handle("cublasLt")
        operation = lt.matmul_desc_create(gemm.compute_type(session), _DATA_TYPES["f32"])
        self.operation = session.own(operation, lt.matmul_desc_destroy)
        self.describe("TRANSA", gemm.rhs.transposed)
        self.describe("TRANSB", gemm.lhs.transposed)
        steps = filter(None, [gemm.activation, "bias" * gemm.bias])
        self.describe("EPILOGUE", lt.Epilogue["_".join(steps).upper()])
        self.preference = session.own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        self.prefer("MAX_WORKSPACE_BYTES", WORKSPACE_BYTES)
        self.prefer("REDUCTION_SCHEME_MASK", lt.ReductionScheme.COMPUTE_TYPE)
        first = self.layout(gemm.operand_type, gemm.k, gemm.n, gemm.rhs)
        second = self.layout(gemm.operand_type, gemm.m, gemm.k, gemm.lhs)
        result = self.layout(gemm.result_type, gemm.m, gemm.n, Matrix(0, 0, gemm.n, False))
        self.layouts = first, second, result, result

    def describe(self, name: str, value: int) -> None:
        self.set("matmul_desc", self.operation, self.lt.MatmulDescAttribute[name], value)

    def prefer(self, name: str, value: int) -> None:
        which = self.lt.MatmulPreferenceAttribute[name]
        self.set("matmul_preference", self.preference, which, value)

    def set(self, kind: str, owner: int, which: int, value: int) -> None:
        data = np.array(value, getattr(self.lt, f"get_{kind}_attribute_dtype")(which))
        getattr(self.lt, f"{kind}_set_attribute")(owner, which, data.ctypes.data, data.nbytes)

    def layout(self, dtype: str, rows: int, columns: int, matrix: Matrix) -> int:
        stored = (rows, columns) if matrix.transposed else (columns, rows)
        made = self.lt.matrix_layout_create(_DATA_TYPES[dtype], *stored, matrix.leading)
        return self.session.own(made, self.lt.matrix_layout_destroy)

    def enqueue(self, at: Addresses) -> None:
        gemm, lt, (one, zero) = self.gemm, self.lt, one_and_zero("f32")
        if gemm.bias:
            self.describe("BIAS_POINTER", at.operands[2])
        addresses = *gemm.starts(at), at.results[0], at.results[0]
        for letter, address in zip("ABCD", addresses, strict=True):
            # No kernel needs more than 16, and so a move does not change the choice.
            self.prefer(f"MIN_ALIGNMENT_{letter}_BYTES", min(address & -address, 16))
        best, found = lt.MatmulHeuristicResult(), np.zeros((), np.int32)
        problem = self.handle, self.operation, *self.layouts, self.preference
        lt.matmul_algo_get_heuristic(*problem, 1, best.ptr, found.ctypes.data)
        if not found:
            raise Error(f"cuBLASLt has no algorithm for {gemm!r}")
        a, b, c, d = zip(addresses, self.layouts, strict=True)
        workspace = self.session.workspace(at.workspace, gemm.workspace_bytes, WORKSPACE_BYTES)
        lt.matmul(
            *(self.handle, self.operation, one, *a, *b, zero, *c, *d),
            best.ptr,  # It starts with the algorithm.
            *(workspace, WORKSPACE_BYTES, self.session.stream),
        )
