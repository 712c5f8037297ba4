"""Library calls: which are made, their results, and their results again once every array moves."""

import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from simulator import simulated_device
from simulator.libraries.dnn import Cudnn, Engine
from support import assert_same, hlo_of, plan_of, random_arguments

import insitu
from insitu.cuda import commands
from insitu.cuda.arrays import DeviceArray
from insitu.cuda.backend import CudaBackend
from insitu.cuda.device import Allocation, open_library
from insitu.cuda.libraries import Tracer, convolutions, cusolver, dots, library_call
from insitu.cuda.libraries.calls import Addresses
from insitu.executable import Executable
from insitu.hlo import parse
from insitu.reference import interpret
from insitu.runtime.graph import execution_graph
from insitu.runtime.thunks import walk


@pytest.fixture(autouse=True)
def on_small_arrays(monkeypatch):
    """Small problems go to the libraries too, and JAX lowers for the CPU."""
    monkeypatch.setattr(dots, "MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(convolutions, "MIN_MULTIPLY_ADDS", 0)
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        yield


def arrays(*shapes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def check(device, hlo, tolerance=None):
    """Returns the name of each command, with `kernel` for those that are generated."""
    executable, kept = Executable(parse(hlo), CudaBackend(device)), []
    for seed in range(2):
        arguments = random_arguments(hlo, seed)
        placed = [DeviceArray.of(device, array) for array in arguments]
        kept.append((placed, executable(*placed)))
        assert_same(kept[-1][1], interpret(parse(hlo), *arguments), tolerance)
        assert_same(placed, arguments, 0)
    leaves = [x for x in walk(executable.commands.recording.commands) if not x.sequences]
    return [x.call.name if isinstance(x, commands.Traced) else "kernel" for x in leaves]


def calls_in(hlo):
    module = plan_of(hlo, CudaBackend()).module
    found = (library_call(i) for each in module.computations for i in each.instructions)
    return [call for call in found if call]


GEMM, MATMUL = "cublas.gemm", "cublasLt.matmul"
READ_IN_PLACE = {
    "plain": (jnp.matmul, (20, 24), (24, 18)),
    "left transposed": (lambda x, y: x.T @ y, (24, 20), (24, 18)),
    "right transposed": (lambda x, y: x @ y.T, (20, 24), (18, 24)),
    "result transposed": (lambda x, y: (x @ y).T, (20, 24), (24, 18)),
    "batched": (jnp.matmul, (3, 2, 20, 24), (3, 2, 24, 18)),
    "batched, transposed": (lambda x, y: (x @ y).mT, (3, 20, 24), (3, 24, 18)),
    "batch in the middle": (partial(jnp.einsum, "mbk,nbk->bmn"), (20, 3, 24), (18, 3, 24)),
    "shared by a batch": (lambda x, y: jnp.broadcast_to(x, (3, 20, 24)) @ y, (20, 24), (3, 24, 18)),
    "several free axes": (partial(jnp.tensordot, axes=2), (4, 5, 4, 6), (4, 6, 3, 6)),
    "sliced": (lambda x, y: x[3:43:2, 5:29] @ y[1].T[:24], (50, 31), (2, 18, 25)),
    "sliced after a reshape": (lambda x, y: x.reshape(20, 3, 24)[:, 1] @ y, (20, 72), (24, 18)),
}


@pytest.mark.parametrize("name", READ_IN_PLACE)
def test_gemm_needs_no_other_kernel(device, name):
    fn, *shapes = READ_IN_PLACE[name]
    assert check(device, hlo_of(fn, *arrays(*shapes))) == [GEMM]


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (partial(jnp.einsum, "bqhd,bkhd->bhqk"), [(2, 20, 3, 8), (2, 18, 3, 8)]),
        (partial(jnp.einsum, "mkb,nkb->bmn"), [(20, 24, 3), (18, 24, 3)]),
        (partial(jnp.einsum, "mkl,lkn->mn"), [(20, 4, 6), (6, 4, 18)]),
        (lambda x, y: x[::2, ::2] @ y, [(40, 48), (24, 18)]),
        (lambda x, y: jnp.tensordot(x[:, :5], y, 1), [(4, 6, 24), (24, 18)]),
        (lambda x, y: jnp.tensordot(x, y, 1).transpose(1, 0, 2), [(4, 5, 24), (24, 18)]),
        (lambda x, y: (x @ y).transpose(2, 0, 1), [(3, 20, 24), (3, 24, 18)]),
    ],
)
def test_layout_that_cublas_cannot_describe_gets_a_kernel(device, fn, shapes):
    assert set(check(device, hlo_of(fn, *arrays(*shapes)))) == {GEMM, "kernel"}


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", None), ("f2", 1e-3), (jnp.bfloat16, 8e-3)])
def test_gemm_in_other_types(device, dtype, tolerance):
    hlo = hlo_of(lambda x, y: x.T @ y[1:], *arrays((24, 20), (25, 18), dtype=dtype))
    assert check(device, hlo, tolerance) == [GEMM]


def test_narrow_operands_can_give_a_wide_result(device):
    fn = partial(jnp.matmul, preferred_element_type=jnp.float32)
    assert check(device, hlo_of(fn, *arrays((20, 24), (24, 18), dtype=jnp.bfloat16))) == [GEMM]


@pytest.mark.parametrize(
    ("precision", "tf32"), [(None, False), ("highest", False), ("tensorfloat32", True)]
)
def test_tf32_is_used_only_on_request(device, precision, tf32):
    hlo = hlo_of(partial(jnp.matmul, precision=precision), *arrays((64, 64), (64, 64)))
    assert [call.tf32 for call in calls_in(hlo)] == [tf32]
    check(device, hlo, 2e-3 if tf32 else None)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [([(99, 99), (99,)], "f4"), ([(999, 3, 3), (999, 3, 3)], "f4"), ([(32, 32), (32, 32)], "i4")],
)
def test_other_products_are_generated(shapes, dtype):
    assert calls_in(hlo_of(jnp.matmul, *arrays(*shapes, dtype=dtype))) == []


def test_slice_is_not_read_past_an_update_of_its_array(device):
    def fn(x, y):
        before = x[:20]
        x = x.at[3].set(1.0)
        return x, before @ (y + x[:24, :18])

    hlo = hlo_of(fn, *arrays((400, 24), (24, 18)), donate_argnums=0)
    assert Executable(parse(hlo), CudaBackend(device)).report.copies == []


LAYER = (20, 24), (24, 16), (16,)


def gelu(x, cubic=0.044715):
    return 0.5 * x * (jnp.tanh(0.7978845608 * x * (1 + cubic * x * x)) + 1)


def layer(fn, dtype=jnp.bfloat16):
    return hlo_of(fn, *arrays(*LAYER, dtype=dtype))


@pytest.mark.parametrize(
    ("fn", "bias", "activation"),
    [
        (lambda x, w, b: x @ w + b, True, None),
        (lambda x, w, b: (w.T @ x.T).T + b, True, None),
        (lambda x, w, b: jax.nn.relu(b + x @ w), True, "relu"),
        (lambda x, w, b: jax.nn.relu(x[1:, 1:] @ w[1:]), False, "relu"),
        (lambda x, w, b: jax.nn.gelu(x @ w + b), True, "gelu"),
        (lambda x, w, b: gelu(x @ w), False, "gelu"),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float16, 2e-3), (jnp.bfloat16, 2e-2)])
def test_epilogues(device, fn, bias, activation, dtype, tolerance):
    hlo = layer(fn, dtype)
    assert [(call.bias, call.activation) for call in calls_in(hlo)] == [(bias, activation)]
    assert check(device, hlo, tolerance) == [MATMUL]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, b: x[:16] @ w + b[:, None],
        lambda x, w, b: jnp.maximum(x @ w, 1),
        lambda x, w, b: (x @ w + b, x @ w),
        lambda x, w, b: gelu(x @ w, cubic=0.05),
        lambda x, w, b: (gelu(x @ w), x @ w),
        lambda x, w, b: jnp.tanh(x @ w) * (x @ w),
    ],
)
def test_near_misses_have_no_epilogue(fn):
    assert [call.name for call in calls_in(layer(fn))] == [GEMM]


def test_bias_after_an_activation_stays_outside(device):
    hlo = layer(lambda x, w, b: jax.nn.relu(x @ w) + b)
    assert check(device, hlo, 2e-2) == [MATMUL, "kernel"]


def test_f32_product_takes_a_bias_but_no_activation(device):
    hlo = hlo_of(lambda x, w, b: jax.nn.relu(x @ w + b), *arrays(*LAYER))
    assert check(device, hlo) == [MATMUL, "kernel"]


def test_gemm_in_a_loop_of_unknown_length(device):
    """The bound is made by the kernel that first tests it, and another kernel tests it again."""

    def fn(x, w):
        def step(state):
            return state[0] + 1, state[1] @ w / 8

        return lax.while_loop(lambda state: state[0] < 3 + w[0, 0], step, (0.0, x))

    assert GEMM in check(device, hlo_of(fn, *arrays((20, 24), (24, 24))))


def test_library_call_waits_for_what_it_reads_and_no_more():
    shapes = arrays((256, 256), (256, 256), (200, 200))
    hlo = hlo_of(lambda x, y, z: (jnp.sin(x) @ y, jnp.cos(z)), *shapes)
    recorded = Executable(parse(hlo), CudaBackend()).commands.recording.commands
    edges = zip(recorded, execution_graph(recorded), strict=True)
    waits = {
        x.name.split()[0]: [recorded[n].name for n in earlier] for x, earlier in edges if earlier
    }
    assert len(recorded) == 3
    assert list(waits) == [GEMM]
    assert ["sin" in name for name in waits[GEMM]] == [True]


def conv(strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    return lambda x, w: lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=layout, **options
    )


IMAGE, FILTER = (2, 10, 9, 4), (3, 3, 4, 6)
CONVOLUTIONS = {
    "same": (conv(), IMAGE, FILTER),
    "channels first": (conv(layout=None), (2, 4, 10, 9), (6, 4, 3, 3)),
    "uneven padding": (conv((2, 2)), IMAGE, FILTER),
    "negative padding": (conv((1, 3), [(-1, 2), (4, -2)]), IMAGE, FILTER),
    "dilated": (conv((2, 1), rhs_dilation=(2, 3)), IMAGE, FILTER),
    "grouped": (conv(feature_group_count=2), (2, 10, 9, 8), (3, 3, 4, 8)),
    "one axis": (conv((2,), layout=("NWC", "WIO", "NCW")), (3, 30, 4), (5, 4, 6)),
    "three axes": (conv((1, 2, 1), layout=None), (2, 3, 6, 7, 5), (4, 3, 3, 2, 2)),
    "transposed": (conv((1, 1), [(2, 1), (0, 2)], lhs_dilation=(2, 3)), IMAGE, FILTER),
    "transposed, strided": (conv((2, 1), [(3, 1), (1, 1)], lhs_dilation=(3, 2)), IMAGE, FILTER),
    "transposed, wide padding": (
        conv((1, 1), [(4, 1), (1, 6)], lhs_dilation=(2, 2)),
        IMAGE,
        FILTER,
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients(device, name):
    fn, *shapes = CONVOLUTIONS[name]

    def both_ways(x, w):
        y, pull_back = jax.vjp(fn, x, w)
        return y, pull_back(y)

    names = check(device, hlo_of(both_ways, *arrays(*shapes)))
    assert sum(name.startswith("cudnn") for name in names) == (2 if name == "grouped" else 3)


@pytest.mark.parametrize(
    ("precision", "engines", "chosen"),
    [
        (None, Cudnn.engines, Engine(set())),
        ("tensorfloat32", Cudnn.engines, Engine({"TENSOR_CORE"})),
        (None, Cudnn.engines[:6], Engine(set(), 1 << 26)),
        (None, Cudnn.engines[:3], Engine({"NONDETERMINISTIC"})),
    ],
)
def test_choice_among_cudnn_engines(simulated, precision, engines, chosen):
    cudnn, hlo = (
        simulated.libraries["cudnn"],
        hlo_of(conv(precision=precision), *arrays(IMAGE, FILTER)),
    )
    cudnn.engines = engines
    check(simulated_device(simulated), hlo, 2e-3 if precision else None)
    assert cudnn.last_used == chosen


def test_cudnn_with_only_inexact_engines_is_an_error(simulated):
    simulated.libraries["cudnn"].engines = Cudnn.engines[:2]
    with pytest.raises(insitu.Error, match="cuDNN has no engine for Convolution"):
        check(simulated_device(simulated), hlo_of(conv(), *arrays(IMAGE, FILTER)))


def test_gradients_of_a_strided_convolution_use_their_own_directions():
    fn = jax.value_and_grad(lambda x, w: (conv((2, 2))(x, w) ** 2).sum(), (0, 1))
    directions = sorted(call.direction for call in calls_in(hlo_of(fn, *arrays(IMAGE, FILTER))))
    assert directions == ["BackwardData", "BackwardFilter", "Forward"]


def test_work_between_convolutions_stays_in_their_layout(device):
    def fn(x, first, bias, second):
        window = (1, 2, 3, 1)
        x = jax.nn.relu(conv()(x, first) + bias)
        return conv()(lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"), second)

    hlo = hlo_of(fn, *arrays(IMAGE, FILTER, (6,), (3, 3, 6, 5)))
    check(device, hlo)
    bodies = (each.instructions for each in plan_of(hlo, CudaBackend()).module.computations)
    moved = [inst.shape.size for body in bodies for inst in body if inst.opcode == "transpose"]
    assert sorted(moved) == [150, 216, 270, 720]  # the result, the filters and the image


def test_parts_of_a_product_are_moved_once_and_by_whole_rows(device):
    def fn(x, w):
        q, k = jnp.moveaxis((x @ w).reshape(2, 20, 2, 3, 8), 2, 0)
        return jnp.einsum("bqhd,bkhd->bhqk", q, k)

    hlo = hlo_of(fn, *arrays((40, 16), (16, 48)))
    assert check(device, hlo).count(GEMM) == 2
    bodies = (each.instructions for each in plan_of(hlo, CudaBackend()).module.computations)
    moved = [inst.shape for body in bodies for inst in body if inst.opcode == "transpose"]
    assert {(shape.size, shape.dims[-1]) for shape in moved} == {(960, 8)}


def test_convolution_in_cudnn_layout_needs_no_other_kernel(device):
    first = hlo_of(conv(layout=None), *arrays((2, 4, 10, 9), (6, 4, 3, 3), dtype="f8"))
    assert check(device, first) == ["cudnn.convolutionForward"]
    last = conv(layout=("NHWC", "OHWI", "NHWC"), precision="tensorfloat32")
    assert check(device, hlo_of(last, *arrays(IMAGE, (6, 3, 3, 4))), 2e-3) == [
        "cudnn.convolutionForward"
    ]


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (jnp.fft.fft, (3, 131), "c8"),
        (jnp.fft.ifft2, (2, 8, 12), "c16"),
        (jnp.fft.rfft, (5, 30), "f4"),
        (jnp.fft.rfftn, (4, 6, 7), "f8"),
        (jnp.fft.irfft, (5, 33), "c8"),
        (partial(jnp.fft.irfft, n=9), (5,), "c8"),
        (jnp.fft.irfft2, (2, 16, 9), "c8"),
        (partial(jnp.fft.irfftn, s=(3, 4, 7)), (3, 4, 4), "c16"),
        (partial(jnp.fft.irfft2, s=(6, 1)), (6, 1), "c8"),
    ],
)
def test_fft(device, fn, shape, dtype):
    names = check(device, hlo_of(fn, *arrays(shape, dtype=dtype)))
    assert sum(name.startswith("cufft") for name in names) == 1


def test_complex_argument_goes_straight_to_cufft(device):
    assert check(device, hlo_of(jnp.fft.fft, *arrays((4, 64), dtype="c8"))) == ["cufft.fft"]


def positive(a):
    return a + a.mT.conj() + 4 * a.shape[-1] * jnp.eye(a.shape[-1], dtype=a.dtype)


def solves(a):
    """Both sides, both triangles and each operation."""
    solve = partial(lax.linalg.triangular_solve, positive(a) / a.shape[-1] / 4)
    first = solve(a[..., :5], left_side=True, lower=True, unit_diagonal=True)
    return (
        first,
        solve(a[..., :5, :], transpose_a=True),
        solve(a, conjugate_a=True, transpose_a=True),
    )


def from_eigh(a):
    values, vectors = jnp.linalg.eigh(a, UPLO="U", symmetrize_input=False)
    return values, vectors * values[..., None, :] @ vectors.mT.conj()


def from_svd(a):
    u, values, vh = jnp.linalg.svd(a, full_matrices=False)
    whole = jnp.linalg.svd(a)[0]
    return u * values[..., None, :] @ vh, whole @ whole.mT.conj(), jnp.linalg.svdvals(a)


FACTORISATIONS = {
    "cholesky": (lambda a: jnp.linalg.cholesky(positive(a)), (3, 12, 12), "cusolver.potrf"),
    "solves": (solves, (12, 12), "cublas.trsm"),
    "batched solves": (solves, (2, 12, 12), "cublas.trsm"),
    "solve": (lambda a: jnp.linalg.solve(positive(a), a), (2, 12, 12), "cublas.getrf"),
    "lu": (lambda a: lax.linalg.lu(a.real)[:2], (2, 14, 11), "cusolver.getrf"),
    "qr": (partial(jnp.linalg.qr, mode="complete"), (14, 11), "cusolver.orgqr"),
    "batched qr": (partial(jnp.linalg.qr, mode="complete"), (2, 14, 11), "cublas.geqrf"),
    "batched thin qr": (
        lambda a: (*jnp.linalg.qr(a), *jnp.linalg.qr(a.mT)),
        (3, 9, 4),
        "cublas.trsm",
    ),
    "qr of triangles": (lambda a: jnp.linalg.qr(jnp.triu(a)), (2, 10, 10), "cublas.geqrf"),
    "eigh": (from_eigh, (12, 12), "cusolver.syevd"),
    "batched eigh": (from_eigh, (3, 12, 12), "cusolver.syevd"),
    "svd": (from_svd, (2, 11, 34), "cusolver.gesvdj"),
    "batched svd": (lambda a: (from_svd(a), from_svd(a.mT)), (2, 11, 14), "cusolver.gesvdj"),
}


@pytest.mark.parametrize("name", FACTORISATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("c16", 1e-11)])
def test_factorisations(device, name, dtype, tolerance):
    fn, shape, call = FACTORISATIONS[name]
    assert call in check(device, hlo_of(fn, *arrays(shape, dtype=dtype)), tolerance)


@pytest.mark.parametrize("fn", [jnp.linalg.svdvals, jnp.linalg.qr, from_eigh])
def test_batch_of_small_matrices_takes_a_few_calls(simulated, fn):
    check(simulated_device(simulated), hlo_of(fn, *arrays((500, 4, 4))), 1e-4)
    routines = {name for library in simulated.libraries.values() for name in library.exports()}
    assert sum(simulated.calls[name] for name in routines) < 30


@pytest.mark.parametrize("fn", [from_svd, from_eigh])
def test_long_batch_is_cut_into_parts(device, monkeypatch, fn):
    monkeypatch.setattr(cusolver, "MAX_JACOBI_BATCH", 3)
    check(device, hlo_of(fn, *arrays((7, 4, 4))), 1e-4)


@pytest.mark.parametrize(("fn", "results"), [(jnp.linalg.svdvals, 5), (jnp.linalg.eigvalsh, 3)])
def test_workspace_of_millions_of_matrices_fits_32_bits(simulated, fn, results):
    (call,), device = calls_in(hlo_of(fn, *arrays((3_000_000, 4, 4)))), simulated_device(simulated)
    tracer, queue = Tracer(device), simulated.stream(device.stream).queue
    with device.current():  # The work is never run, so it needs no arrays.
        tracer.run(call, Addresses((), (0,) * results, 0), device.stream)
    assert 1 < len(queue) < 200
    queue.clear()


def test_large_factorisations_run_between_graphs(device, monkeypatch):
    monkeypatch.setattr(cusolver, "MAX_BATCHED_CHOLESKY", 4)
    monkeypatch.setattr(cusolver, "MAX_BATCHED_LU", 4)
    hlo = hlo_of(
        lambda a: (jnp.linalg.cholesky(positive(a)), lax.linalg.lu(a)[:2]), *arrays((2, 20, 20))
    )
    assert [call.traceable for call in calls_in(hlo)] == [False, False]
    check(device, hlo, 1e-4)


def test_cholesky_and_solve_opcodes(device):
    hlo = """
    HloModule m
    ENTRY main {
      x = f32[2,12,12] parameter(0)
      rows = s32[2,12,12] iota(), iota_dimension=1
      columns = s32[2,12,12] iota(), iota_dimension=2
      on = pred[2,12,12] compare(rows, columns), direction=EQ
      sizes = f32[2] constant({30, -1})
      diagonal = f32[2,12,12] broadcast(sizes), dimensions={0}
      a = f32[2,12,12] select(on, diagonal, x)
      factor = f32[2,12,12] cholesky(a), lower=true
      solved = f32[2,12,12] triangular-solve(factor, x), lower=true, transpose_a=TRANSPOSE
      ROOT both = (f32[2,12,12], f32[2,12,12]) tuple(factor, solved)
    }"""
    assert {"cusolver.potrf", "cublas.trsm"} <= {*check(device, hlo)}


def test_traces_are_cached_by_address_and_bounded(simulated):
    device, (call,) = simulated_device(simulated), calls_in(hlo_of(jnp.matmul, *arrays(*LAYER[:2])))
    tracer = Tracer(device, capacity=2)
    with device.current():
        memory = Allocation(device, call.workspace_bytes)
        for offset in (0, 256, 0, 512, 0, 256):
            at = memory.address
            tracer.trace(call, Addresses((at, at), (at + offset,), at))
    assert simulated.calls["cuStreamEndCapture"] == 4
    assert len(simulated.live(simulated.CUgraph)) == 2


def test_nothing_is_left_on_the_device(simulated):
    def fn(x, w, b):
        return jnp.fft.fft(x @ w + b, 131), jnp.linalg.cholesky(positive(w[:16]))

    device = simulated_device(simulated)
    check(device, hlo_of(fn, *arrays(*LAYER)))
    gc.collect()
    assert simulated.memory.used == 0
    left = [name for name, library in simulated.libraries.items() for _ in library.things]
    assert left == ["cublasLt", "cusolverDn"]  # the device's handles
    assert {kind for kind, _ in simulated.objects.values()} <= {
        simulated.CUstream,
        simulated.CUevent,
        simulated.CUfunction,
    }


def test_failure_in_a_library_is_an_error_and_ends_the_capture(simulated):
    hlo, device = hlo_of(jnp.matmul, *arrays(*LAYER[:2])), simulated_device(simulated)
    simulated.failures["gemm_strided_batched_ex"] = "UNKNOWN"
    with pytest.raises(insitu.Error, match=r"cublas\.gemm failed: UNKNOWN"):
        check(device, hlo)
    simulated.failures.clear()
    check(device, hlo)


def test_missing_library_names_the_extra(monkeypatch):
    from cuda import pathfinder

    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(insitu.Error, match=r"cudnn was not found.*install '\.\[cuda\]"):
        open_library.__wrapped__("cudnn")
