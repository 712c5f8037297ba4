"""cuSOLVER. Only the batched Cholesky factorisation may be captured."""

import numpy as np
import scipy.linalg

from simulator.errors import require
from simulator.libraries.base import exported
from simulator.libraries.blas import OnMatrices, for_each_type

_WORK_SIZE = 64  # elements
_JACOBI_WORK_SIZE = 1049  # for each matrix, as the real one asks for those of order 4


def _lapack(name, a):
    return scipy.linalg.get_lapack_funcs(name, (a,))


def _for_real_and_complex(real, other):
    return lambda x: for_each_type(real, letters="sd")(for_each_type(other, letters="cz")(x))


class Cusolver(OnMatrices):
    BINDINGS = "nvmath.bindings.cusolverDn"

    @exported("create", "create_syevj_info", "create_gesvdj_info")
    def _create(self):
        return self.make()

    @exported("destroy_syevj_info", "destroy_gesvdj_info")
    def _destroy(self, thing):
        self.forget(thing)

    @exported("set_stream")
    def _set_stream(self, handle, stream):
        self.things[handle].stream = stream

    @for_each_type("potrf_buffer_size", "getrf_buffer_size", "geqrf_buffer_size")
    @_for_real_and_complex("orgqr_buffer_size", "ungqr_buffer_size")
    @_for_real_and_complex("syevd_buffer_size", "heevd_buffer_size")
    def work_size(self, *arguments):
        return _WORK_SIZE

    @_for_real_and_complex("syevj_batched_buffer_size", "heevj_batched_buffer_size")
    @for_each_type("gesvdj_batched_buffer_size")
    def batched_work_size(self, *arguments):
        size = _JACOBI_WORK_SIZE * arguments[-1]
        require(size < 2**31, "the workspace's size does not fit an int")
        return size

    @for_each_type("gesvdj_buffer_size")
    def svd_work_size(self, *arguments):
        """More than the arena sets aside, as it can be."""
        return 2 << 20

    def launch(self, handle, work, count, info, run):
        """`run` takes the type of the elements, and may return a status."""
        stream, dtype = self.things[handle].stream, self.element_type()
        self.forbid_capture(stream)
        require(count >= _WORK_SIZE, "the workspace is too small")

        def report():
            self.array(info, np.int32, (1,))[0] = run(dtype) or 0

        self.submit(stream, report, work, count * np.dtype(dtype).itemsize)

    def cholesky(self, a, upper):
        a[...], status = _lapack("potrf", a)(a, lower=not upper, clean=False)
        return status

    @for_each_type("potrf")
    def potrf(self, handle, upper, n, a, leading, *work):
        self.launch(
            handle, *work, lambda t: self.cholesky(self.matrices(a, t, n, n, leading)[0], upper)
        )

    @for_each_type("potrf_batched")
    def potrf_batched(self, handle, upper, n, table, leading, info, batch):
        dtype = self.element_type()

        def run():
            each = (
                self.matrices(at, dtype, n, n, leading)[0] for at in self.pointers(table, batch)
            )
            self.array(info, np.int32, (batch,))[:] = [self.cholesky(a, upper) for a in each]

        self.submit(self.things[handle].stream, run)

    @for_each_type("getrf")
    def getrf(self, handle, m, n, a, leading, work, pivots, info):
        def run(dtype):
            status, found = np.zeros(1, np.int32), self.array(pivots, np.int32, (min(m, n),))
            self.factor_lu(self.matrices(a, dtype, m, n, leading)[0], found, status)
            return status[0]

        self.launch(handle, work, _WORK_SIZE, info, run)

    @for_each_type("geqrf")
    def geqrf(self, handle, m, n, address, leading, tau, *work):
        self.launch(
            handle,
            *work,
            lambda t: self.factor_qr(self.matrices(address, t, m, n, leading)[0], tau),
        )

    @_for_real_and_complex("orgqr", "ungqr")
    def orgqr(self, handle, m, n, k, address, leading, tau, *work):
        def run(dtype):
            a = self.matrices(address, dtype, m, n, leading)[0]
            a[...] = _lapack("orgqr", a)(a, self.array(tau, dtype, (k,)))[0]

        self.launch(handle, *work, run)

    @_for_real_and_complex("syevd", "heevd")
    @_for_real_and_complex("syevj_batched", "heevj_batched")
    def syevd(self, handle, vectors, upper, n, address, leading, values, *rest):
        work, count, info, _, batch = (*rest, None, 1)[:5]

        def run(dtype):
            a = self.matrices(address, dtype, n, n, leading, leading * n, batch)
            found, basis = np.linalg.eigh(a, "U" if upper else "L")
            self.array(values, found.dtype, (batch, n))[...] = found
            self.array(info, np.int32, (batch,))[...] = 0
            a[...] = basis if vectors else np.nan

        self.launch(handle, work, count, info, run)

    @for_each_type("gesvdj_batched")
    def gesvdj_batched(self, handle, vectors, m, n, *rest):
        require(max(m, n) <= 32, "the matrices are too large for the batched routine")
        require(rest[8] >= _JACOBI_WORK_SIZE * rest[-1], "the workspace is too small")
        self.svd(handle, vectors, False, m, n, *rest)

    @for_each_type("gesvdj")
    def svd(self, handle, vectors, economy, m, n, address, leading, values, *rest):
        work, count, info, _, batch = (*rest[4:], 1)[:5]

        def run(dtype):
            a = self.matrices(address, dtype, m, n, leading, leading * n, batch)
            u, found, vh = np.linalg.svd(a, full_matrices=not economy)
            self.array(values, found.dtype, found.shape)[...] = found
            self.array(info, np.int32, (batch,))[...] = 0
            for basis, (at, step) in ((u, rest[0:2]), (vh.conj().mT, rest[2:4])):
                rows, columns = basis.shape[1:]
                made = self.matrices(at, dtype, rows, columns, step, step * columns, batch)
                made[...] = basis if vectors else np.nan
            a[...] = np.nan

        self.launch(handle, work, count, info, run)
