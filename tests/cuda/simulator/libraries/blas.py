"""cuBLAS and cuBLASLt."""

import numpy as np
import scipy.linalg

from simulator.errors import require
from simulator.libraries.base import DATA_TYPES, Library, exported, read, write

TYPE_OF_LETTER = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
_COMPUTE_TYPES = {68: np.float32, 70: np.float64, 77: np.float32}
_TF32 = 77


def for_each_type(*routines, letters="sdcz"):
    return exported(*(letter + routine for routine in routines for letter in letters))


def tf32(x):
    return (x.astype(np.float32).view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)


def _product(a, b, transpose_a, transpose_b, compute):
    a, b = (x.swapaxes(1, 2) if flip else x for x, flip in ((a, transpose_a), (b, transpose_b)))
    if compute == _TF32:
        return tf32(a) @ tf32(b)
    return a.astype(_COMPUTE_TYPES[compute]) @ b.astype(_COMPUTE_TYPES[compute])


def _check_types(a, b, c, compute):
    is_double = _COMPUTE_TYPES[compute] is np.float64
    fits = a == b and (c == a or (c == 0 and a != 1)) and is_double == (a == 1)
    require(fits and (compute != _TF32 or a == 0), "an unsupported combination of types")


class OnMatrices(Library):
    def element_type(self):
        return TYPE_OF_LETTER[self.name[0]]

    def pointers(self, table, count):
        return self.array(table, np.int64, (count,)).tolist()

    def factor_lu(self, a, pivots, info):
        a[...], found, info[...] = scipy.linalg.get_lapack_funcs("getrf", (a,))(a)
        pivots[...] = found + 1

    def factor_qr(self, a, tau):
        scales = self.array(tau, a.dtype, (min(a.shape),))
        a[...], scales[...] = scipy.linalg.get_lapack_funcs("geqrf", (a,))(a)[:2]


class Cublas(OnMatrices):
    BINDINGS = "nvmath.bindings.cublas"

    @exported("create")
    def _create(self):
        return self.make(workspace=None)

    @exported("set_stream")
    def _set_stream(self, handle, stream):
        vars(self.things[handle]).update(stream=stream, workspace=None)

    @exported("set_workspace")
    def _set_workspace(self, handle, address, size):
        require(address % 256 == 0, "a workspace is not aligned")
        self.things[handle].workspace = address, size

    @exported("set_math_mode")
    def _set_math_mode(self, handle, mode):
        require(mode in (0, 16), "this mode is not simulated")

    def launch(self, handle, run):
        handle = self.things[handle]
        require(handle.workspace, "with no workspace, a captured call would allocate")
        self.submit(handle.stream, run, *handle.workspace)

    @exported("gemm_strided_batched_ex")
    def gemm(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        _check_types(a[1], b[1], c[1], compute)
        scales = [read(at, _COMPUTE_TYPES[compute]) for at in (alpha, beta)]
        require(scales == [1, 0], "only a plain product is simulated")

        def matrices(operand, dims, flip):
            address, dtype, leading, stride = operand
            dims = dims[::-1] if flip else dims
            return self.matrices(address, DATA_TYPES[dtype], *dims, leading, stride, batch)

        def run():
            x, y = matrices(a, (m, k), flip_a), matrices(b, (k, n), flip_b)
            self.store(matrices(c, (m, n), 0), _product(x, y, flip_a, flip_b, compute), x, y)

        self.launch(handle, run)

    @for_each_type("trsm", "trsm_batched")
    def trsm(self, handle, right, upper, operation, unit, m, n, alpha, a, lda, b, ldb, batch=None):
        dtype, order = self.element_type(), n if right else m
        options = {"side": right, "lower": not upper, "trans_a": operation, "diag": unit}
        scale, solve = read(alpha, dtype), scipy.linalg.get_blas_funcs("trsm", dtype=dtype)

        def run():
            places = [self.pointers(table, batch) if batch else [table] for table in (a, b)]
            for first, second in zip(*places, strict=True):
                triangle = self.matrices(first, dtype, order, order, lda)[0]
                sides = self.matrices(second, dtype, m, n, ldb)[0]
                self.store(sides, solve(scale, triangle, sides, **options), triangle)

        self.launch(handle, run)

    @for_each_type("getrf_batched")
    def getrf(self, handle, n, table, leading, pivots, info, batch):
        dtype = self.element_type()

        def run():
            outputs = (
                self.array(pivots, np.int32, (batch, n)),
                self.array(info, np.int32, (batch, 1)),
            )
            for address, *mine in zip(self.pointers(table, batch), *outputs, strict=True):
                self.factor_lu(self.matrices(address, dtype, n, n, leading)[0], *mine)

        self.launch(handle, run)

    @for_each_type("geqrf_batched")
    def geqrf(self, handle, m, n, table, leading, scales, info, batch):
        dtype = self.element_type()
        require(not self.driver.memory.start_of(info), "the status is in the GPU's memory")
        write(info, np.int32, 0)

        def run():
            for a, tau in zip(*(self.pointers(x, batch) for x in (table, scales)), strict=True):
                self.factor_qr(self.matrices(a, dtype, m, n, leading)[0], tau)

        self.launch(handle, run)


def _gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


class CublasLt(Library):
    BINDINGS = "nvmath.bindings.cublasLt"
    _ACTIVATIONS = ((2, lambda x: np.maximum(x, 0)), (32, _gelu))

    @exported("create", "matmul_preference_create", "matmul_desc_create")
    def create_settings(self, compute=None, scale=None):
        return self.make(compute=compute, settings={})

    @exported("matrix_layout_create")
    def create_layout(self, dtype, *sizes):
        return self.make(dtype=dtype, sizes=sizes)

    @exported("matmul_preference_destroy", "matmul_desc_destroy", "matrix_layout_destroy")
    def _destroy(self, thing):
        self.forget(thing)

    @exported("matmul_desc_set_attribute", "matmul_preference_set_attribute")
    def set_attribute(self, thing, attribute, value, size):
        wide = 8 if "desc" in self.name else 1  # the bias's address, or the workspace's size
        require(size == (8 if attribute == wide else 4), "an attribute of the wrong size")
        self.things[thing].settings[attribute] = read(value, f"i{size}")

    @exported("matmul_algo_get_heuristic")
    def choose(self, *arguments):
        """An algorithm is the alignment that it needs of each matrix, then its workspace."""
        preference, _, results, count = arguments[6:]
        settings = self.things[preference].settings
        write(results, np.int64, [*(settings.get(n, 256) for n in range(5, 9)), settings.get(1, 0)])
        write(count, np.int32, 1)

    @exported("matmul")
    def _matmul(self, handle, operation, alpha, *rest):
        a, b, beta, d = rest[0:2], rest[2:4], rest[4], rest[7:9]
        algorithm, workspace, size, stream = rest[9:]
        compute, settings = self.things[operation].compute, dict(self.things[operation].settings)
        layouts = [(address, self.things[layout]) for address, layout in (a, b, d)]
        _check_types(*(layout.dtype for _, layout in layouts), compute)
        *alignments, needed = read(algorithm, np.int64, 5)
        is_aligned = all(at % n == 0 for (at, _), n in zip(layouts, alignments, strict=False))
        require(is_aligned and size >= needed and workspace % 256 == 0, "the algorithm is unfit")
        require(
            [read(at, np.float32) for at in (alpha, beta)] == [1, 0], "scales are not simulated"
        )

        def run():
            x, y, z = (self.matrices(at, DATA_TYPES[of.dtype], *of.sizes) for at, of in layouts)
            result, epilogue = (
                _product(x, y, settings.get(3), settings.get(4), compute),
                settings[7],
            )
            if epilogue & 4:
                result += self.array(settings[8], z.dtype, (z.shape[1], 1)).astype(np.float32)
            for bit, activation in self._ACTIVATIONS:
                result = activation(result) if epilogue & bit else result
            self.store(z, result, x, y)

        self.submit(stream, run, workspace, size)
