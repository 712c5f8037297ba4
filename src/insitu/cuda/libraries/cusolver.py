"""Factorisations and triangular solves of column-major matrices, through cuSOLVER and cuBLAS.

The first result of each call is the matrix that it works on in place. The batched routines are
plain kernels, which a graph can hold. The others take one matrix at a time, between graphs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from insitu.cuda.libraries.calls import Addresses, Enqueue, LibraryCall
from insitu.cuda.libraries.cublas import WORKSPACE_BYTES, bind_cublas
from insitu.cuda.libraries.session import WORKSPACE_ALIGNMENT, Session
from insitu.hlo.shape import DTYPES, DType

LETTERS = {"f32": "S", "f64": "D", "c64": "C", "c128": "Z"}
# The orders up to which a batched routine is as fast as the other, for a single matrix.
MAX_BATCHED_CHOLESKY, MAX_BATCHED_LU = 256, 128
MAX_JACOBI_ORDER = 32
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

    def each(self, *arrays: tuple[int, int]) -> Iterator[list[c_void_p]]:
        """For each matrix, its place in arrays that are given as an address and a step in bytes."""
        return ([c_void_p(first + n * step) for first, step in arrays] for n in range(self.batch))


class _Solver:
    """What the calls on matrices have in common."""

    def __init__(self, call: _OnMatrices, session: Session) -> None:
        self.call, self.session, self.letter = call, session, LETTERS[call.dtype_name]
        session.library(call.name.partition(".")[0])
        if call.is_batched:
            device = session.device
            module = device.call("cuModuleLoadData", _TABLE_PTX.encode() + b"\0")
            device.release_with(session, "cuModuleUnload", module)
            self.kernel = device.call("cuModuleGetFunction", module, b"point_at_matrices")
        self.parameters: dict[str, c_void_p] = {}

    def table(self, at: Addresses, number: int, first: int, step: int) -> c_void_p:
        """A table on the device with the address of each matrix."""
        count = self.call.batch
        table, blocks = at.workspace + 8 * count * number, -(-count // _TABLE_THREADS)
        arguments = (table, first, step, count), (c_uint64,) * 4
        dimensions = blocks, 1, 1, _TABLE_THREADS, 1, 1
        self.session.device.call(
            "cuLaunchKernel", self.kernel, *dimensions, 0, self.session.stream, arguments, 0
        )
        return c_void_p(table)

    def rest(self, at: Addresses) -> tuple[int, int]:
        """The address and the size of the workspace after the tables."""
        skipped = self.call.table_bytes
        return at.workspace + skipped, self.call.workspace_bytes - skipped

    def cublas(self, at: Addresses, routine: str, *arguments: Any) -> None:
        bind_cublas(self.session, *self.rest(at))(f"cublas{self.letter}{routine}", *arguments)

    def cusolver(self, routine: str, *arguments: Any) -> None:
        self.session.bound("cusolver")(f"cusolverDn{self.letter}{routine}", *arguments)

    def work(
        self, at: Addresses, routine: str, *arguments: Any, last: Sequence[Any] = ()
    ) -> tuple[c_void_p, int]:
        """A workspace for the routine, and its size in elements."""
        count = c_int()
        self.cusolver(f"{routine}_bufferSize", *arguments, byref(count), *last)
        needed = count.value * self.call.dtype.bytes
        return self.session.workspace(*self.rest(at), needed), count.value

    def run(
        self, at: Addresses, routine: str, info: c_void_p, *arguments: Any, last: Sequence[Any] = ()
    ) -> None:
        """For the routines whose workspace query takes the same arguments as they do."""
        self.cusolver(
            routine, *arguments, *self.work(at, routine, *arguments, last=last), info, *last
        )

    def jacobi(self, kind: str) -> c_void_p:
        """The default settings of an iterative routine."""
        if kind not in self.parameters:
            library = self.session.library("cusolver")
            made = library.create(f"cusolverDnCreate{kind}Info")
            self.parameters[kind] = self.session.own(library, f"cusolverDnDestroy{kind}Info", made)
        return self.parameters[kind]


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
            return solver.cusolver(
                "potrfBatched", triangle, n, table, n, c_void_p(info), self.batch
            )
        for matrix, status in self.each((a, self.matrix_bytes), (info, 4)):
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
        order, one = self.rows if self.left else self.columns, np.ones(1, self.dtype.numpy)
        a, b, routine, last = c_void_p(at.operands[0]), c_void_p(at.results[0]), "trsm_v2", []
        if self.is_batched:
            a = solver.table(at, 0, at.operands[0], order * order * self.dtype.bytes)
            b = solver.table(at, 1, at.results[0], self.matrix_bytes)
            routine, last = "trsmBatched", [self.batch]
        solver.cublas(
            *(at, routine, not self.left, _LOWER if self.lower else _UPPER),
            *("NTC".index(self.operation), self.unit_diagonal, self.rows, self.columns),
            *(c_void_p(one.ctypes.data), a, order, b, self.rows, *last),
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
            outputs = c_void_p(pivots), c_void_p(info)
            return solver.cublas(at, "getrfBatched", n, table, n, *outputs, self.batch)
        for matrix, *rest in self.each((a, self.matrix_bytes), (pivots, 4 * min(m, n)), (info, 4)):
            workspace, _ = solver.work(at, "getrf", m, n, matrix, m)
            solver.cusolver("getrf", m, n, matrix, m, workspace, *rest)


@dataclass(frozen=True)
class Qr(_OnMatrices):
    """Results: R with the reflectors below it, their scales."""

    name = "cusolver.geqrf"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        (a, scales), m, n = at.results, self.rows, self.columns
        for matrix, tau in self.each(
            (a, self.matrix_bytes), (scales, min(m, n) * self.dtype.bytes)
        ):
            work = solver.work(at, "geqrf", m, n, matrix, m)
            solver.cusolver("geqrf", m, n, matrix, m, tau, *work, c_void_p(at.workspace))


@dataclass(frozen=True)
class Reflections(_OnMatrices):
    """Operands: the results of `Qr`. The first becomes Q."""

    count: int
    name = "cusolver.orgqr"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        routine, m = "ungqr" if self.dtype.kind == "complex" else "orgqr", self.rows
        arrays = (at.results[0], self.matrix_bytes), (at.operands[1], self.count * self.dtype.bytes)
        for matrix, tau in self.each(*arrays):
            solver.run(
                at, routine, c_void_p(at.workspace), m, self.columns, self.count, matrix, m, tau
            )


@dataclass(frozen=True)
class Eigh(_OnMatrices):
    """Results: vectors, values, info."""

    lower: bool
    vectors: bool
    name = "cusolver.syevd"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        prefix, n = "he" if self.dtype.kind == "complex" else "sy", self.rows
        options = self.vectors, _LOWER if self.lower else _UPPER, n
        places = self.each(
            *zip(at.results, (self.matrix_bytes, n * self.dtype.real.bytes, 4), strict=True)
        )
        if self.batch > 1 and n <= MAX_JACOBI_ORDER:
            (a, values, info), last = next(places), (solver.jacobi("Syevj"), self.batch)
            return solver.run(at, f"{prefix}evjBatched", info, *options, a, n, values, last=last)
        for a, values, info in places:
            solver.run(at, f"{prefix}evd", info, *options, a, n, values)


@dataclass(frozen=True)
class Svd(_OnMatrices):
    """Results: the spent matrix, values, U, V, info."""

    vectors: bool
    full: bool
    name = "cusolver.gesvdj"

    def enqueue(self, solver: _Solver, at: Addresses) -> None:
        m, n, k, size = self.rows, self.columns, min(self.rows, self.columns), self.dtype.bytes
        u_step, v_step = (size * side * (side if self.full else k) for side in (m, n))
        steps = self.matrix_bytes, k * self.dtype.real.bytes, u_step, v_step, 4
        for a, values, u, v, info in self.each(*zip(at.results, steps, strict=True)):
            arguments = self.vectors, not self.full, m, n, a, m, values, u, m, v, n
            solver.run(at, "gesvdj", info, *arguments, last=[solver.jacobi("Gesvdj")])
