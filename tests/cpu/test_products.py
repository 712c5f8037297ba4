import math
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from support import (
    assembly_of,
    assert_matches_interpreter,
    assert_matches_jax,
    hlo_of,
    plan_of,
)

import insitu
from insitu.cpu import native
from insitu.cpu.backend import CpuBackend
from insitu.runtime.thunks import DotThunk, KernelThunk, walk

# LLVM splits or widens vectors that the host lacks, so every shape of tile runs anywhere.
REGISTER_FILES = {"avx2": (32, 16), "avx512": (64, 32), "neon": (16, 32)}
SIZES = [1, 2, 3, 5, 8, 13, 16, 33, 64, 130, 257, 1100]


def backend_like(name):
    width, count = REGISTER_FILES[name]
    return CpuBackend(replace(native.host_target(), vector_bytes=width, vector_registers=count))


def backend_without_dot_instructions():
    host = native.host_target()
    features = re.sub(r"\+(\w*(vnni|bf16))\b", r"-\1", host.features)
    return CpuBackend(replace(host, features=features))


def normal(*dims, dtype="float32"):
    return np.random.default_rng(dims).standard_normal(dims).astype(dtype)


def dot_hlo(sizes, left, right, dtype="f32", epilogue=None):
    """Each axis is a letter. Those of both operands are summed over, but a and b are the batch."""

    def shape(letters):
        return f"{dtype}[{','.join(str(sizes[x]) for x in letters)}]"

    shared = [x for x in left if x in right]
    kinds = {
        "batch": [x for x in shared if x in "ab"],
        "contracting": [x for x in shared if x > "b"],
    }
    out = kinds["batch"] + [x for x in left + right if x not in shared]
    attrs = ", ".join(
        f"{side}_{kind}_dims={{{','.join(str(letters.index(x)) for x in chosen)}}}"
        for side, letters in (("lhs", left), ("rhs", right))
        for kind, chosen in kinds.items()
    )
    lines = [f"x = {shape(left)} parameter(0)", f"y = {shape(right)} parameter(1)"]
    lines.append(f"product = {shape(out)} dot(x, y), {attrs}")
    if epilogue is not None:
        axes = [n for n in range(len(out)) if epilogue >> n & 1]
        lines += [
            f"z = {shape(out[n] for n in axes)} parameter(2)",
            f"wide = {shape(out)} broadcast(z), dimensions={{{','.join(map(str, axes))}}}",
            f"result = {shape(out)} subtract(wide, product)",
        ]
    return "ENTRY main {\n" + "\n".join(lines[:-1]) + f"\nROOT {lines[-1]}\n}}"


def random_dot(rng):
    counts = {"ab": (0, 0, 1, 2), "mp": (0, 1, 1, 2), "nq": (0, 1, 1, 2), "kl": (1, 1, 2)}
    batch, rows, columns, depth = (letters[: rng.choice(n)] for letters, n in counts.items())
    while (
        math.prod(
            (sizes := {x: rng.choice(SIZES) for x in batch + rows + columns + depth}).values()
        )
        > 3e6
    ):
        pass
    left, right = (
        "".join(rng.sample(x, len(x))) for x in (batch + rows + depth, batch + columns + depth)
    )
    dtype = rng.choice(["f32", "f32", "f64", "s32", "s8"])
    return dot_hlo(sizes, left, right, dtype, rng.choice([None, rng.randrange(64), 63]))


@pytest.mark.parametrize("seed", range(45))
def test_random_dots(seed):
    rng = random.Random(seed)
    assert_matches_interpreter(
        random_dot(rng), backend=backend_like(list(REGISTER_FILES)[seed % 3])
    )


@pytest.mark.parametrize("registers", REGISTER_FILES)
@pytest.mark.parametrize(
    ("m", "k", "n", "left", "right"),
    [(131, 1031, 275, "km", "nk"), (2, 301, 2100, "mk", "kn"), (37, 9001, 3, "mk", "kn")],
    ids=["packed", "streamed", "along the depth"],
)
def test_ragged_blocks(registers, m, k, n, left, right):
    hlo = dot_hlo({"m": m, "k": k, "n": n}, left, right, epilogue=3)
    assert_matches_interpreter(hlo, backend=backend_like(registers))


RUN_AND_HASH = """
import hashlib, sys, insitu, numpy as np
for hlo in sys.argv[1:]:
    run, rng = insitu.compile(hlo), np.random.default_rng(0)
    given = [rng.random(x.dims, np.float32) for x in insitu.hlo.parse(hlo).argument_shapes]
    print({hashlib.sha256(run(*given)[0]).hexdigest() for _ in range(20)})
"""


def test_results_do_not_depend_on_the_threads():
    """The smaller products use fewer threads than there are."""
    shapes = (67, 1500, 90), (70, 60, 80), (100, 70, 90)
    programs = [dot_hlo(dict(zip("mkn", x, strict=True)), "mk", "nk", epilogue=3) for x in shapes]

    def hashes(threads):
        environment = os.environ | {
            "INSITU_THREADS": threads,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        return subprocess.check_output(
            [sys.executable, "-c", RUN_AND_HASH, *programs], env=environment
        )

    assert hashes("1") == hashes("7")


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "haswell", "+avx2,+fma", r"vfmadd\w+ps\s+%ymm"),
        ("x86_64-linux-gnu", "znver4", "+avx512f,+avx512vl,+avx512dq,+fma", r"vfmadd\w+ps\s+%zmm"),
        ("aarch64-linux-gnu", "neoverse-n1", "", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_tile_fills_the_registers_of_each_target(triple, cpu, features, instruction):
    target = native.describe_target(triple, cpu, features)
    hlo = dot_hlo(dict.fromkeys("mkn", 384), "mk", "kn")
    functions = assembly_of(hlo, target).split(".Lfunc_end")
    kernel = max(functions, key=lambda text: len(re.findall(instruction, text)))
    assert len(re.findall(instruction, kernel)) >= 0.75 * target.vector_registers
    assert not re.search(r"mm\d+, .*%rsp|q\d+, \[sp", kernel), "a vector was spilled"


VIEWS = {
    "transposed": lambda x, w, _: x.transpose(2, 0, 1).reshape(48, -1).T @ w[0],
    "heads": lambda x, w, _: (
        x.reshape(6, 20, 4, 12).transpose(1, 2, 0, 3).reshape(20, -1) @ jnp.tile(w[0], (6, 1))
    ),
    "strided": lambda x, w, _: x[1::2, 3:, ::2] @ w[1, 24:],
    "reversed": lambda x, w, _: x[0, ::-1] @ w[0, ::-1, ::-1],
    "dynamic": lambda x, w, at: lax.dynamic_slice_in_dim(x, at, 3, 1) @ w[at],
    "broadcast": lambda x, w, _: (
        jnp.broadcast_to(x[0, 0], (9, 48)) @ w[0] + jnp.ones((9, 48)) @ w[1]
    ),
    "not strided": lambda x, w, _: x[0].T.reshape(32, 30) @ w[0, :30],
    "uneven runs": lambda x, w, _: x[:, :6, :4].reshape(6, 24) @ w[:4, :6].reshape(24, 40),
}


@pytest.mark.parametrize("name", VIEWS)
def test_operands_are_read_through_views(name):
    assert_matches_jax(VIEWS[name], normal(6, 20, 48), normal(4, 48, 40), np.int32(99))


def kernels_of(fn, *arguments):
    thunks = walk(plan_of(hlo_of(fn, *arguments)).thunks)
    return [type(thunk) for thunk in thunks if isinstance(thunk, DotThunk | KernelThunk)]


@pytest.mark.parametrize("name", ["transposed", "strided", "reversed", "dynamic"])
def test_a_view_is_not_copied(name):
    assert kernels_of(VIEWS[name], normal(6, 20, 48), normal(4, 48, 40), np.int32(1)) == [DotThunk]


def test_a_weight_update_is_one_kernel():
    def step(w, x):
        return w - 0.1 * jax.vjp(lambda w: x @ w, w)[1](x)[0]

    assert kernels_of(step, normal(40, 40), normal(30, 40)) == [DotThunk]


@pytest.mark.parametrize("depth", [4, 1300])
def test_products_add_into_a_carried_array_in_place(depth):
    def fn(total, xs):
        return lax.scan(lambda total, x: (total + x.T @ x, None), total, xs)[0]

    assert not any(
        copy.in_loop
        for copy in assert_matches_jax(fn, normal(50, 50), normal(9, depth, 50)).report.copies
    )


def test_epilogues_change_type_and_shape():
    def fn(x, w, scale):
        return (x @ w).reshape(30, 4, 10) * scale[:, None] > 0.5, (x @ (w + 1)).astype("bfloat16")

    whole = [np.round(3 * array) for array in (normal(30, 600), normal(600, 40), normal(4))]
    assert_matches_jax(fn, *whole)


@pytest.mark.parametrize(
    ("given", "made"), [("int8", "int32"), ("bfloat16", "float32"), ("bool", "bool")]
)
def test_mixed_precision(given, made):
    x, w = (np.round(array).astype(given) for array in (normal(33, 70), normal(70, 21)))
    assert_matches_jax(partial(lax.dot, preferred_element_type=made), x, w)


@pytest.mark.parametrize("subscripts", ["mk,kn", "mk,nk", "km,nk"])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_narrow_weights_are_widened_as_they_are_packed(subscripts, dtype):
    def fn(x, layers, at):
        return jnp.einsum(subscripts, x, layers[at].astype("float32"))

    x = normal(*({"m": 7, "k": 301}[axis] for axis in subscripts[:2]))
    layers = (normal(3, 301, 301) * 9).astype(dtype)
    entry = assert_matches_jax(fn, x, layers, np.int32(1)).program.module.entry
    made = [inst for inst in entry.instructions if inst.opcode != "parameter"]
    assert max(leaf.size for inst in made for _, leaf in inst.shape.leaves()) == 7 * 301


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("subscripts", ["k,kn", "k,nk", "mk,kn", "mk,nk"])
def test_a_loop_reads_narrow_weights_in_place(subscripts, dtype):
    def fn(xs, w):
        def twice(x):
            wide = w.astype("bfloat16").T.astype("float32")
            return jnp.einsum(subscripts, x, wide) * jnp.einsum(subscripts, x + 1, wide)

        return lax.map(twice, xs)

    sizes = {"m": 2, "k": 301, "n": 333}
    x, w = ([sizes[axis] for axis in side] for side in subscripts.split(","))
    weights = (normal(*w[::-1]) * 9).astype(dtype)
    assert assert_matches_jax(fn, normal(9, *x), weights).report.temp_bytes < weights.size / 2


def extremes(dims, dtype):
    info = np.iinfo(dtype)
    return (
        np.random.default_rng(dims)
        .choice([info.min, info.max, info.max - 1, 3], dims)
        .astype(dtype)
    )


@pytest.mark.parametrize("seed", range(24))
def test_products_of_narrow_integers(seed):
    rng = random.Random(seed)
    sizes = {x: rng.choice([1, 2, 6, 13, 34, 130]) for x in "mn"} | {
        "a": 3,
        "l": rng.choice([2, 3]),
    }
    sizes["k"] = rng.choice([2, 14, 33, 262, 1100])
    left, right = rng.choice(["mk,kn", "mk,nk", "km,nk", "km,kn", "amk,kan", "mlk,knl"]).split(",")
    x, y = (
        extremes([sizes[axis] for axis in side], rng.choice(["int8", "uint8", "int16", "uint16"]))
        for side in (left, right)
    )

    def fn(x, y):
        return jnp.einsum(
            f"{left},{right}->{'a' * ('a' in left)}mn", x.astype("int32"), y.astype("int32")
        )

    backend = backend_like(list(REGISTER_FILES)[seed % 3])
    assert_matches_interpreter(hlo_of(fn, x, y), x, y, backend=backend)


def narrow_values(dims, dtype):
    """No sum of their products rounds."""
    if dtype != "bfloat16":
        return extremes(dims, dtype)
    return np.random.default_rng(dims).integers(-60, 60, dims).astype(jnp.bfloat16)


NARROW_PAIRS = [("bfloat16", "bfloat16"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")]


@pytest.mark.parametrize("seed", range(48))
def test_products_that_take_several_terms_at_once(seed):
    rng = random.Random(seed)
    sizes = {x: rng.choice([1, 3, 6, 13, 34, 130, 200]) for x in "mn"} | {"a": 3, "l": 2}
    sizes["k"] = rng.choice([4, 12, 34, 36, 264, 2100])
    left, right = rng.choice(["mk,kn", "mk,nk", "km,nk", "km,kn", "mak,kna", "mlk,knl"]).split(",")
    dtypes = NARROW_PAIRS[seed % 4]
    x, y = (
        narrow_values([sizes[axis] for axis in side], dtype)
        for side, dtype in zip((left, right), dtypes, strict=True)
    )
    wide = "float32" if "bfloat16" in dtypes else "int32"

    def fn(x, y):
        subscripts = f"{left},{right}->{'a' * ('a' in left)}mn"
        return jnp.einsum(subscripts, x.astype(wide), y.astype(wide))

    backend = backend_without_dot_instructions() if seed >= 40 else None
    assert_matches_interpreter(hlo_of(fn, x, y), x, y, backend=backend)


AVX512 = "+avx512f,+avx512vl,+avx512dq,+avx512bw,+fma"


@pytest.mark.parametrize(
    ("cpu", "features", "dtype", "wanted", "unwanted"),
    [
        ("haswell", "+avx2,+fma", "int8", "vpmaddwd", "vpmulld"),
        ("alderlake", "+avx2,+fma,+avxvnni", "int8", "vpdpbusd", "vpmaddwd"),
        ("znver4", f"{AVX512},+avx512vnni", "int8", "vpdpbusd", "vpmaddwd"),
        ("znver4", f"{AVX512},+avx512bf16", "bfloat16", "vdpbf16ps", "vfmadd"),
        ("sapphirerapids", f"{AVX512},+avx512bf16", "bfloat16", "vfmadd", "vdpbf16ps"),
    ],
)
def test_x86_multiplies_narrow_types_by_its_best_instruction(
    cpu, features, dtype, wanted, unwanted
):
    target = native.describe_target("x86_64-linux-gnu", cpu, features)
    x, wide = narrow_values((192, 192), dtype), "int32" if dtype == "int8" else "float32"
    assembly = assembly_of(hlo_of(partial(lax.dot, preferred_element_type=wide), x, x), target)
    assert wanted in assembly and unwanted not in assembly


@pytest.mark.parametrize("depth", [1023, 1024, 1101])
def test_products_of_bytes_are_exact(depth):
    x = np.random.default_rng(0).choice(np.array([-128, -127], np.int8), (20, depth))
    assert_matches_jax(lambda x, y: lax.dot(x, y.T, preferred_element_type="int32"), x, x)


@pytest.mark.parametrize(
    ("width", "dtype"), [((), "float32"), ((150,), "float32"), ((3,), "complex64")]
)
def test_sparse_matrices(width, dtype):
    phase = 1 + 2j if "complex" in dtype else 1
    matrix = sparse.BCSR.fromdense(
        (normal(300, 70) * (normal(300, 70) > 1.5) * phase).astype(dtype)
    )
    assert_matches_jax(lambda m, x: m @ x, matrix, (normal(70, *width) * phase).astype(dtype))


def test_a_sparse_matrix_with_bad_indices_stays_inside_its_arrays():
    hlo = """ENTRY main {
      entries = f64[25] parameter(0)
      starts = s32[31] parameter(1)
      columns = s32[25] parameter(2)
      dense = f64[20,2] parameter(3)
      ROOT y = f64[30,2] custom-call(entries, starts, columns, dense),
        custom_call_target="cpu_csr_sparse_dense_ffi"
    }"""
    assert_matches_interpreter(hlo)
    with pytest.raises(insitu.Error, match="that fit its result"):
        insitu.compile(hlo.replace("s32[31]", "s32[30]"))


def test_weights_are_laid_out_once_before_a_loop():
    def fn(w, h):
        return lax.fori_loop(0, 20, lambda _, h: jnp.tanh(h @ w.T), h)

    arguments = normal(24, 24) / 5, normal(8, 24)
    assert_matches_jax(fn, *arguments)
    assert KernelThunk in map(type, plan_of(hlo_of(fn, *arguments)).thunks)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("subscripts", ["d,kdf->kf", "td,tkdf->tkf", "tkf,tkdf->td", "mf,kdf->kdm"])
def test_chosen_matrices_are_not_copied(subscripts, dtype):
    sizes = {"t": 2, "k": 3, "m": 5, "d": 130, "f": 257}
    left, right = subscripts.split("->")[0].split(",")

    def fn(x, stack, chosen):
        return jnp.einsum(subscripts, x, stack[chosen].astype("float32"))

    x, stack = normal(*map(sizes.get, left)), normal(4, 130, 257).astype(dtype)
    chosen = np.int32([[3, -2, 9], [0, 1, 1]])[0 if "t" not in right else ...]
    assert assert_matches_jax(fn, x, stack, chosen).report.temp_bytes < stack[0].nbytes


def test_batched_products_of_vectors():
    assert_matches_jax(partial(jnp.einsum, "akb,bka->ab"), normal(5, 100, 7), normal(7, 100, 5))


NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
CONVOLUTIONS = {
    "same": ((3, 13, 14, 5), (3, 3, 5, 19), NHWC, {}),
    "deep": ((2, 7, 7, 200), (3, 3, 200, 40), NHWC, {}),
    "strided": ((2, 15, 12, 8), (3, 2, 8, 16), NHWC, {"window_strides": (2, 3)}),
    "dilated": ((2, 11, 9, 3), (2, 3, 3, 4), NHWC, {"rhs_dilation": (3, 2), "padding": "VALID"}),
    "cropped": (
        (1, 9, 9, 4),
        (3, 3, 4, 4),
        NHWC,
        {"lhs_dilation": (2, 1), "padding": [(-1, 2), (4, -2)]},
    ),
    "transposed": (
        (2, 5, 6, 7),
        (4, 5, 7, 9),
        NHWC,
        {"lhs_dilation": (2, 3), "padding": [(2, 2), (0, 5)]},
    ),
    "planar": ((2, 6, 10, 21), (7, 6, 3, 3), NCHW, {}),
    "planar strided": ((2, 16, 9, 9), (32, 16, 3, 3), NCHW, {"window_strides": (2, 2)}),
    "grouped": ((2, 8, 8, 12), (3, 3, 4, 18), NHWC, {"feature_group_count": 3}),
    "depthwise": ((2, 9, 9, 21), (3, 3, 1, 21), NHWC, {"feature_group_count": 21}),
    "planar depthwise": ((2, 5, 9, 30), (10, 1, 3, 3), NCHW, {"feature_group_count": 5}),
    "one axis": ((1, 1, 700), (1, 1, 33), ("NCH", "OIH", "NCH"), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name):
    image, kernel, layouts, options = CONVOLUTIONS[name]
    options = {"window_strides": (1,) * (len(image) - 2), "padding": "SAME"} | options

    def fn(x, w):
        y, pull = jax.vjp(
            partial(lax.conv_general_dilated, dimension_numbers=layouts, **options), x, w
        )
        return y, pull(y + 1)

    assert_matches_interpreter(hlo_of(fn, normal(*image), normal(*kernel)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["same", "deep", "strided", "cropped", "grouped", "planar", "depthwise"]
)
def test_convolutions_of_narrow_types(name, dtype):
    image, kernel, layouts, options = CONVOLUTIONS[name]
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": layouts} | options
    wide = "float32" if dtype == "bfloat16" else "int32"
    fn = partial(lax.conv_general_dilated, preferred_element_type=wide, **options)
    arguments = narrow_values(image, dtype), narrow_values(kernel, dtype)
    assert_matches_interpreter(hlo_of(fn, *arguments), *arguments)


@pytest.mark.parametrize(("dilation", "length"), [(1, 10), (3, 32)])
def test_a_reversed_window(dilation, length):
    assert_matches_interpreter(f"""ENTRY main {{
      x = f64[2,12,9] parameter(0)
      w = f64[4,9,10] parameter(1)
      ROOT y = f64[2,{length},10] convolution(x, w), dim_labels=b0f_0io->b0f,
        window={{size=4 pad=1_0 rhs_reversal=1 lhs_dilate={dilation}}}
    }}""")


def pooled(x, w, bias, layouts, window, **options):
    y = lax.conv_general_dilated(x, w, dimension_numbers=layouts, padding="SAME", **options)
    return lax.reduce_window(jnp.tanh(y + bias), -jnp.inf, lax.max, window, window, "VALID")


@pytest.mark.parametrize(
    ("layouts", "window", "bias", "is_folded"),
    [
        (NHWC, (1, 2, 3, 1), (1, 1, 1, 27), True),
        (NCHW, (1, 1, 2, 2), (4, 1, 1, 1), True),
        (NHWC, (1, 2, 2, 1), (1, 1, 27, 1), False),
        (NHWC, (1, 2, 2, 3), (), False),
    ],
)
def test_pooling_folds_into_a_convolution(layouts, window, bias, is_folded):
    options = {"window_strides": (2, 1), "rhs_dilation": (1, 2)}
    fn = partial(pooled, layouts=layouts, window=window, **options)
    kernel = (3, 3, 27, 27) if layouts is NHWC else (27, 27, 3, 3)
    arguments = normal(4, 27, 27, 27), normal(*kernel) / 30, normal(*bias)
    assert_matches_jax(fn, *arguments)
    assert (kernels_of(fn, *arguments)[-1] is DotThunk) == is_folded


def test_a_product_stores_its_own_transpose():
    def fn(x, y, z):
        return jnp.einsum("hqk,khd->qhd", x, y) + z

    arguments = normal(3, 20, 30), normal(30, 3, 24), normal(20, 1, 24)
    assert_matches_jax(fn, *arguments)
    assert kernels_of(fn, *arguments) == [DotThunk]


@pytest.mark.parametrize("depth", [(12_000,), (10_007,), (6, 1000)], ids=str)
def test_a_deep_product_with_a_small_result(depth):
    axes = range(len(depth))
    fn = partial(jnp.tensordot, axes=([*axes], [n + 1 for n in axes]))
    assert_matches_jax(fn, normal(*depth, 5), normal(7, *depth))


@pytest.mark.parametrize("subscripts", ["bmk,bk->bm", "bkm,bk->bm", "mbk,bk->bm"])
def test_a_matrix_that_is_made_for_one_vector_is_not_stored(subscripts):
    def fn(x, v):
        return jnp.einsum(subscripts, jnp.tanh(x), v)

    x = normal(*({"b": 2, "m": 200, "k": 100}[axis] for axis in subscripts[:3]))
    assert assert_matches_jax(fn, x, normal(2, 100)).report.temp_bytes < x.nbytes / 10


def test_the_bf16_algorithm_rounds_the_operands():
    x, y = normal(40, 64), normal(64, 50)
    got = insitu.jit(partial(jnp.dot, precision="BF16_BF16_F32"))(x, y)
    x, y = (z.astype(jnp.bfloat16).astype(float) for z in (x, y))
    np.testing.assert_allclose(got, x @ y, atol=1e-4)


def test_a_loop_does_not_transpose_narrow_weights():
    def fn(xs, table):
        return lax.map(lambda x: x @ table.T, xs)

    arguments = normal(3, 256, dtype=jnp.bfloat16), normal(4096, 256, dtype=jnp.bfloat16)
    assert insitu.explain(fn, *arguments).temp_bytes < arguments[1].nbytes / 8


@pytest.mark.parametrize(
    ("dtype", "turned"), [("float32", False), ("float32", True), ("bfloat16", False)]
)
def test_a_product_stores_inside_its_padding(dtype, turned):
    def fn(x, w, bias, filler):
        y = (x @ w).swapaxes(1, 2) if turned else x @ w
        return lax.pad(jnp.maximum(y + bias, 0), filler, [(0, 1, 0), (2, 3, 0), (0, 0, 0)])

    dims = [(3, 37, 20), (20, 37), (37,), ()]
    arguments = [(narrow_values(each, "bfloat16") // 16).astype(dtype) for each in dims]
    assert_matches_interpreter(hlo_of(fn, *arguments), *arguments, tolerance=0)
    entry = plan_of(hlo_of(fn, *arguments)).module.entry
    assert entry.root.operands[0].attrs["kind"] == "kOutput"
