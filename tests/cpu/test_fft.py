from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches_jax, plan_of, random_arguments

import insitu
from insitu.codegen.unit import Unit
from insitu.cpu.backend import CpuBackend
from insitu.cpu.native import host_target
from insitu.cpu.recorder import Recording
from insitu.executable import Executable, compile_source
from insitu.hlo import parse

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]


def transform(kind, dims, rank=1, bits=32):
    def shape(dtype, sizes):
        return f"{dtype}[{','.join(map(str, sizes))}]"

    signal = shape(f"f{bits}" if "R" in kind else f"c{2 * bits}", dims)
    last = dims[-1] and dims[-1] // 2 + 1 if "R" in kind else dims[-1]
    spectrum = shape(f"c{2 * bits}", (*dims[:-1], last))
    given, result = (spectrum, signal) if kind[0] == "I" else (signal, spectrum)
    lengths = ",".join(map(str, dims[-rank:]))
    return f"""HloModule m
    ENTRY e {{
      x = {given} parameter(0)
      ROOT y = {result} fft(x), fft_type={kind}, fft_length={{{lengths}}}
    }}"""


def check(kind, dims, rank=1, bits=32, backend=None):
    hlo = transform(kind, dims, rank, bits)
    (x,) = random_arguments(hlo)
    (got,) = Executable(parse(hlo), backend or CpuBackend())(x)
    wide = x.astype(np.result_type(x.dtype, float))
    want = getattr(np.fft, f"{kind.lower()}n")(wide, dims[-rank:], range(-rank, 0))
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 8 * np.finfo(got.dtype).eps * np.abs(want).max()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dims",
    [
        *((1,), (3, 2), (4,), (9, 6), (21, 15)),  # shorter than a vector, or little longer
        *((64,), (3, 1000), (19, 128), (1, 2 * 7 * 11 * 13)),  # few rows and many
        *((17,), (10, 2 * 101), (9, 17 * 19), (2 * 23 * 29,), (9, 2 * 257)),  # large prime factors
        *((203, 256), (2 * 260 * 330,)),  # across threads
    ],
    ids=str,
)
def test_one_dimension(kind, dims):
    check(kind, dims)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dims", "rank", "bits"),
    [
        ((2, 12, 20), 2, 64),
        ((19, 3), 2, 32),
        ((6, 1), 2, 32),
        ((3, 20, 45), 2, 32),
        ((3, 2 * 331), 2, 32),
        ((2, 8, 1, 10), 3, 32),
        ((16, 6, 32), 3, 64),
        ((5120, 4), 2, 32),
        ((128, 270), 2, 64),
        ((4099,), 1, 64),
        ((4 * 37, 3 * 43), 2, 64),
    ],
    ids=str,
)
def test_more_dimensions_and_double_precision(kind, dims, rank, bits):
    check(kind, dims, rank, bits)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize(("kind", "dims", "rank"), [("RFFT", (40, 96), 2), ("IRFFT", (1200,), 1)])
def test_other_vector_widths(vector_bytes, kind, dims, rank):
    check(kind, dims, rank, backend=CpuBackend(replace(host_target(), vector_bytes=vector_bytes)))


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(kind):
    hlo = transform(kind, (0, 8))
    assert insitu.compile(hlo)(*random_arguments(hlo))[0].size == 0


def test_a_nan_stays_in_its_row():
    x = np.ones((16, 32), np.float32)
    x[5, 3] = np.nan
    (got,) = insitu.compile(transform("RFFT", x.shape))(x)
    assert np.flatnonzero(np.isnan(got).any(axis=1)).tolist() == [5]


def test_the_result_does_not_depend_on_the_threads():
    hlo = transform("FFT", (3**10,))
    results = []
    for threads in (1, host_target().threads):
        backend = CpuBackend(replace(host_target(), threads=threads))
        results += compile_source(hlo, backend)(*random_arguments(hlo))
    np.testing.assert_array_equal(*results)


def test_transforms_of_different_lengths_share_their_code():
    def butterflies(dims):
        text = Recording(plan_of(transform("FFT", dims, 3)), Unit(host_target())).unit.text()
        return text.count("fsub")

    assert butterflies((16, 64, 256)) == butterflies((16, 16, 16))


def test_a_spectral_step_in_a_loop():
    import jax
    import jax.numpy as jnp

    def smooth(x):
        damping = jnp.exp(-0.01 * jnp.arange(25.0))
        return jax.lax.fori_loop(0, 5, lambda _, v: jnp.fft.irfft(jnp.fft.rfft(v) * damping), x)

    assert_matches_jax(smooth, np.random.default_rng(0).standard_normal((3, 48), np.float32))


@pytest.mark.parametrize("target", ["insitu.fft.step", "insitu.fft.real"])
def test_the_internal_steps_cannot_be_called(target):
    hlo = f"""HloModule m
    ENTRY e {{
      x = f32[64] parameter(0)
      ROOT y = f32[64] custom-call(x), custom_call_target="{target}", step=1
    }}"""
    with pytest.raises(insitu.Error, match="own use"):
        insitu.compile(hlo)
