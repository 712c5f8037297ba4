"""Factorisations and triangular solves of column-major matrices, through cuSOLVER and cuBLAS.

The first result of each call is the matrix that it works on in place. The batched routines are
plain kernels, which a graph can hold. The others run between graphs, on one matrix at a time unless
the matrices are small enough for Jacobi's method.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ctypes import c_uint64
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.cublas import WORKSPACE_BYTES, cublas_handle, one_and_zero
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.hlo.lapack import library_name
from insitu.hlo.shape import DTYPES, DType

# The orders up to which a batched routine is as fast as the other, for a single matrix.
MAX_BATCHED_CHOLESKY, MAX_BATCHED_LU, MAX_BATCHED_QR = 256, 128, 128
MAX_JACOBI_ORDER = 32
# Each matrix takes over 1,000 elements of a workspace whose size is a 32-bit integer.
MAX_JACOBI_BATCH = 1 << 14
_LOWER, _UPPER = 0, 1
_TABLE_THREADS = 128
_TABLE_PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry point_at_matrices(.param .u64 table, .param .u64 first, .param .u64 step,
                                  .param .u64 count) {
  .reg .b32 %r<3>;
  .reg .b64 %n, %rd<4>;
  .reg .pred %inside;
  mov.u32 %r0, %ctaid.x;
  mov.u32 %r1, %ntid.x;
  mov.u32 %r2, %tid.x;
  mad.lo.u32 %r0, %r0, %r1, %r2;
  cvt.u64.u32 %n, %r0;
  ld.param.u64 %rd0, [table];
  ld.param.u64 %rd1, [first];
  ld.param.u64 %rd2, [step];
  ld.param.u64 %rd3, [count];
  mad.lo.u64 %rd0, %n, 8, %rd0;
  mad.lo.u64 %rd1, %n, %rd2, %rd1;
  setp.lt.u64 %inside, %n, %rd3;
  @%inside st.global.u64 [%rd0], %rd1;
  ret;
}
"""


@dataclass(frozen=True)
class _OnMatrices(LibraryCall):
    dtype_name: str
    batch: int
    rows: int
    columns: int

    @property
    def dtype(self) -> DType:
        return DTYPES[self.dtype_name]

    @property
    def matrix_bytes(self) -> int:
        return self.rows * self.columns * self.dtype.bytes

    @property
    def is_batched(self) -> bool:
        return False

    @property
    def suits_jacobi(self) -> bool:
        return self.batch > 1 and max(self.rows, self.columns) <= MAX_JACOBI_ORDER

    @property
    def traceable(self) -> bool:
        return self.is_batched

    @property
    def table_bytes(self) -> int:
        """Room for two tables of pointers, at the start of the workspace."""
        return 16 * self.batch

    @property
    def workspace_bytes(self) -> int:
        return self.table_bytes + WORKSPACE_BYTES + WORKSPACE_ALIGNMENT

    def plan(self, session: Session) -> Enqueue:
        return partial(self.enqueue, _Solver(self, session))

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        raise NotImplementedError

    def parts(self, size: int, *arrays: tuple[int, int]) -> Iterator[list[int]]:
        """For `size` matrices at a time: how many, and their place in each of the arrays.

        An array is given as an address and a step in bytes.
        """
        for n in range(0, self.batch, size):
            yield [min(size, self.batch - n), *(first + n * step for first, step in arrays)]


class _Solver:
    """What the calls on matrices have in common."""

    def __init__(self, call: _OnMatrices, session: Session) -> None:
        self.call, self.session = call, session
        session.handle("cublas" if call.name.startswith("cublas") else "cusolverDn")
        if call.is_batched:
            device = session.device
            module = device.call("cuModuleLoadData", _TABLE_PTX.encode() + b"\0")
            device.release_with(session, "cuModuleUnload", module)
            self.kernel = device.call("cuModuleGetFunction", module, b"point_at_matrices")
        self._work_size: int | None = None
        self._settings: int | None = None

    def table(self, at: Addresses, number: int, first: int, step: int) -> int:
        """A table on the device with the address of each matrix."""
        count = self.call.batch
        table, blocks = at.workspace + 8 * count * number, -(-count // _TABLE_THREADS)
        arguments = (table, first, step, count), (c_uint64,) * 4
        dimensions = blocks, 1, 1, _TABLE_THREADS, 1, 1
        self.session.device.call(
            "cuLaunchKernel", self.kernel, *dimensions, 0, self.session.stream, arguments, 0
        )
        return table

    def rest(self, at: Addresses) -> tuple[int, int]:
        """The address and the size of the workspace after the tables."""
        skipped = self.call.table_bytes
        return at.workspace + skipped, self.call.workspace_bytes - skipped

    def cublas(self, at: Addresses, routine: str, *arguments: Any) -> None:
        function = getattr(self.session.library("cublas"), library_name(routine, self.call.dtype))
        function(cublas_handle(self.session, *self.rest(at)), *arguments)

    def cusolver(self, routine: str, *arguments: Any) -> Any:
        name = library_name(routine, self.call.dtype)
        function = getattr(self.session.library("cusolverDn"), name)
        return function(self.session.handle("cusolverDn"), *arguments)

    def work(self, at: Addresses, routine: str, *arguments: Any) -> tuple[int, int]:
        """A workspace for the routine, and its size in elements. No part outgrows the first."""
        if self._work_size is None:
            self._work_size = int(self.cusolver(f"{routine}_buffer_size", *arguments))
        needed = self._work_size * self.call.dtype.bytes
        return self.session.workspace(*self.rest(at), needed), self._work_size

    def run(
        self, at: Addresses, routine: str, info: int, *arguments: Any, last: Sequence[int] = ()
    ) -> None:
        """For the routines whose workspace query takes the same arguments as they do."""
        self.cusolver(routine, *arguments, *self.work(at, routine, *arguments, *last), info, *last)

    def jacobi(self, kind: str) -> int:
        """The default settings of an iterative routine."""
        if self._settings is None:
            library = self.session.library("cusolverDn")
            create, destroy = (getattr(library, f"{x}_{kind}_info") for x in ("create", "destroy"))
            self._settings = self.session.own(create(), destroy)
        return self._settings


@dataclass(frozen=True)
class Cholesky(_OnMatrices):
    """Results: the factor, info."""

    lower: bool
    name = "cusolver.potrf"

    @property
    def is_batched(self) -> bool:
        return self.rows <= MAX_BATCHED_CHOLESKY * self.batch

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        (a, info), n, triangle = at.results, self.rows, _LOWER if self.lower else _UPPER
        if self.is_batched:
            table = solver.table(at, 0, a, self.matrix_bytes)
            solver.cusolver("potrf_batched", triangle, n, table, n, info, self.batch)
            return
        for _, matrix, status in self.parts(1, (a, self.matrix_bytes), (info, 4)):
            solver.run(at, "potrf", status, triangle, n, matrix, n)


@dataclass(frozen=True)
class TriangularSolve(_OnMatrices):
    """Operands: the triangular matrix, and the right-hand sides that become the result."""

    left: bool
    lower: bool
    operation: str  # N, T or C
    unit_diagonal: bool
    name = "cublas.trsm"
    traceable = True

    @property
    def is_batched(self) -> bool:
        return self.batch > 1

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        order, one = self.rows if self.left else self.columns, one_and_zero(self.dtype_name)[0]
        a, b, routine, last = at.operands[0], at.results[0], "trsm", []
        if self.is_batched:
            a = solver.table(at, 0, a, order * order * self.dtype.bytes)
            b = solver.table(at, 1, b, self.matrix_bytes)
            routine, last = "trsm_batched", [self.batch]
        solver.cublas(
            *(at, routine, not self.left, _LOWER if self.lower else _UPPER),
            *("NTC".index(self.operation), self.unit_diagonal, self.rows, self.columns),
            *(one, a, order, b, self.rows, *last),
        )


@dataclass(frozen=True)
class Lu(_OnMatrices):
    """Results: the factors, pivots, info."""

    @property
    def is_batched(self) -> bool:
        return self.rows == self.columns and self.rows**2 <= MAX_BATCHED_LU**2 * self.batch

    @property
    def name(self) -> str:
        return "cublas.getrf" if self.is_batched else "cusolver.getrf"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        (a, pivots, info), m, n = at.results, self.rows, self.columns
        if self.is_batched:
            table = solver.table(at, 0, a, self.matrix_bytes)
            return solver.cublas(at, "getrf_batched", n, table, n, pivots, info, self.batch)
        arrays = (a, self.matrix_bytes), (pivots, 4 * min(m, n)), (info, 4)
        for _, matrix, *rest in self.parts(1, *arrays):
            workspace, _ = solver.work(at, "getrf", m, n, matrix, m)
            solver.cusolver("getrf", m, n, matrix, m, workspace, *rest)


@dataclass(frozen=True)
class Qr(_OnMatrices):
    """Results: R with the reflectors below it, their scales."""

    @property
    def is_batched(self) -> bool:
        return self.batch > 1 and max(self.rows, self.columns) <= MAX_BATCHED_QR * self.batch

    @property
    def name(self) -> str:
        return "cublas.geqrf" if self.is_batched else "cusolver.geqrf"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        (a, scales), m, n = at.results, self.rows, self.columns
        arrays = (a, self.matrix_bytes), (scales, min(m, n) * self.dtype.bytes)
        if self.is_batched:
            a, scales = (solver.table(at, number, *array) for number, array in enumerate(arrays))
            info = np.zeros((), np.int32)  # on the host, and only about the arguments
            solver.cublas(at, "geqrf_batched", m, n, a, m, scales, info.ctypes.data, self.batch)
            return
        for _, matrix, tau in self.parts(1, *arrays):
            work = solver.work(at, "geqrf", m, n, matrix, m)
            solver.cusolver("geqrf", m, n, matrix, m, tau, *work, at.workspace)


@dataclass(frozen=True)
class Reflections(_OnMatrices):
    """Operands: the results of `Qr`. The first becomes Q."""

    count: int
    name = "cusolver.orgqr"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        routine, m = "ungqr" if self.dtype.kind == "complex" else "orgqr", self.rows
        arrays = (at.results[0], self.matrix_bytes), (at.operands[1], self.count * self.dtype.bytes)
        for _, matrix, tau in self.parts(1, *arrays):
            solver.run(at, routine, at.workspace, m, self.columns, self.count, matrix, m, tau)


@dataclass(frozen=True)
class Eigh(_OnMatrices):
    """Results: vectors, values, info."""

    lower: bool
    vectors: bool
    name = "cusolver.syevd"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        prefix, n = "he" if self.dtype.kind == "complex" else "sy", self.rows
        options = self.vectors, _LOWER if self.lower else _UPPER, n
        arrays = zip(at.results, (self.matrix_bytes, n * self.dtype.real.bytes, 4), strict=True)
        if self.suits_jacobi:
            for count, a, values, info in self.parts(MAX_JACOBI_BATCH, *arrays):
                last = solver.jacobi("syevj"), count
                solver.run(at, f"{prefix}evj_batched", info, *options, a, n, values, last=last)
        else:
            for _, a, values, info in self.parts(1, *arrays):
                solver.run(at, f"{prefix}evd", info, *options, a, n, values)


@dataclass(frozen=True)
class Svd(_OnMatrices):
    """Results: the spent matrix, values, U, V, info."""

    vectors: bool
    full: bool
    name = "cusolver.gesvdj"

    @property
    def widths(self) -> tuple[int, int]:
        """How many columns U and V get. The routine for batches always makes them all."""
        least = min(self.rows, self.columns)
        return (self.rows, self.columns) if self.full or self.suits_jacobi else (least, least)

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        m, n, size, settings = self.rows, self.columns, self.dtype.bytes, solver.jacobi("gesvdj")
        bases = (size * side * width for side, width in zip((m, n), self.widths, strict=True))
        steps = self.matrix_bytes, min(m, n) * self.dtype.real.bytes, *bases, 4
        arrays, most = zip(at.results, steps, strict=True), MAX_JACOBI_BATCH
        for count, a, values, u, v, info in self.parts(most if self.suits_jacobi else 1, *arrays):
            given = m, n, a, m, values, u, m, v, n
            if self.suits_jacobi:
                solver.run(at, "gesvdj_batched", info, self.vectors, *given, last=[settings, count])
            else:
                solver.run(at, "gesvdj", info, self.vectors, not self.full, *given, last=[settings])
