"""Library calls, sorts and copies use slices of larger arrays where they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from on_device import check, commands_of, floats, kernel_verbs

from insitu.cuda import blocks, placement, recorder
from insitu.cuda import commands as c
from insitu.cuda.libraries import dots

X, WEIGHTS = floats(16, 16), floats(9, 16, 16) / 4


@pytest.fixture(autouse=True)
def on_small_arrays(monkeypatch):
    monkeypatch.setattr(blocks, "NODE_WORK", -1)
    monkeypatch.setattr(dots, "MIN_MULTIPLY_ADDS", 0)


def slice_copies(executable):
    return [x for x in commands_of(executable, c.Launch) if x.name.startswith("copy custom-call")]


def sliced(executable):
    return [command.name.split()[0] for command in commands_of(executable, c.Sliced)]


def layers(x, weights, reverse=False):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), h.T @ h), x, weights, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_unrolled_scan_reads_and_writes_its_slices_in_place(device, reverse):
    executable = check(device, lambda x, w: layers(x, w, reverse), X, WEIGHTS)
    assert sliced(executable) == ["cublas.gemm"] * 2 and not slice_copies(executable)
    assert "on other slices in each trip" in str(executable.commands)


def test_counted_loop_is_unrolled_inside_one_that_is_not(device):
    def fn(x, weights, steps):
        return lax.fori_loop(0, steps, lambda _, x: layers(x, weights)[0], x)

    executable = check(device, fn, X, WEIGHTS, np.int32(2))
    assert [type(x) for x in commands_of(executable, c.Nested)] == [c.While, c.Repeat, c.Sliced]


def test_loop_that_is_not_unrolled_copies_small_slices(device, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_UNROLLED_STEPS", 0)
    assert len(slice_copies(check(device, layers, X, WEIGHTS))) == 2


def test_large_slices_in_a_while_node_get_a_body_for_each_offset(device, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_UNROLLED_STEPS", 0)
    monkeypatch.setattr(placement, "MIN_SWITCHED_BYTES", X.nbytes)
    executable = check(device, layers, X, WEIGHTS)
    assert [len(x.bodies) for x in commands_of(executable, c.Switch)] == [9, 9]
    assert not slice_copies(executable)


@pytest.mark.parametrize("start", [-3, 4, 99])
@pytest.mark.parametrize("most_offsets", [2, 64])
def test_start_from_the_data_is_clamped(device, monkeypatch, start, most_offsets):
    monkeypatch.setattr(placement, "MIN_SWITCHED_BYTES", 1)
    monkeypatch.setattr(placement, "MAX_SWITCHED_OFFSETS", most_offsets)

    def fn(x, weights, n):
        return x @ lax.dynamic_slice(weights, (n, 0, 0), (1, 16, 16), allow_negative_indices=False)

    executable = check(device, fn, X, WEIGHTS, np.int64(start))
    assert len(slice_copies(executable)) == (most_offsets == 2)


@pytest.mark.parametrize(("length", "copies"), [(96, 0), (95, 1)])
def test_fft_reads_rows_in_place_if_they_are_aligned(device, length, copies):
    def fn(rows):
        def step(total, row):
            return total / 2 + jnp.abs(jnp.fft.rfft(row)), None

        return lax.scan(step, jnp.zeros(length // 2 + 1, np.float32), rows)[0]

    assert len(slice_copies(check(device, fn, floats(9, length)))) == copies


def test_slice_that_is_not_contiguous_is_made_by_a_kernel(device):
    def fn(x, w):
        def step(n, x):
            return jnp.tanh(x @ lax.dynamic_slice_in_dim(w, n, 16, axis=1))

        return lax.fori_loop(0, 9, step, x)

    assert not sliced(check(device, fn, X, floats(16, 40) / 4))


def test_slices_are_copied_for_a_loop_that_the_host_drives(device):
    def fn(x, weights):
        def step(h, w):
            return jnp.tanh(h @ w) + jnp.linalg.svdvals(h).sum() / 99, None

        return lax.scan(step, x, weights)[0]

    executable = check(device, fn, X, WEIGHTS, tolerance=1e-3)
    assert commands_of(executable, c.Repeat) and not sliced(executable)


def test_sort_finds_its_slices_on_the_gpu(device):
    def fn(rows, steps):
        def step(n, out):
            return lax.dynamic_update_index_in_dim(
                out, lax.sort(rows[n + 1], is_stable=False), n, 0
            )

        return lax.fori_loop(0, steps, step, -rows)

    (loop,) = commands_of(check(device, fn, floats(5, 99), np.int32(3)), c.While)
    assert [x.name.split()[0] for x in loop.bodies[0] if x.block != (1, 1, 1)] == ["sort"]


@pytest.mark.parametrize(
    ("fn", "verbs"),
    [(lambda x: x[2:5], []), (lambda x: x[:, 2:5], ["loop"]), (lambda x: x[::2], ["loop"])],
)
def test_only_a_contiguous_slice_is_a_memcpy(device, monkeypatch, fn, verbs):
    monkeypatch.setattr(recorder, "MIN_DRIVER_COPY_BYTES", 1)
    assert kernel_verbs(check(device, fn, WEIGHTS)) == verbs


def test_copy_within_one_array_is_left_to_a_kernel(device, monkeypatch):
    monkeypatch.setattr(recorder, "MIN_DRIVER_COPY_BYTES", 1)
    check(device, lambda x: lax.fori_loop(0, 8, lambda n, x: x.at[n].set(x[n + 1]), -x), WEIGHTS)
