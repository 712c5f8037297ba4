"""Handlers built from XLA's C++ headers give what they give under XLA, or an error."""

import ctypes
import math
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_matches_interpreter

import insitu
from insitu.callouts import callout, ffi_api
from insitu.callouts.native import says_it_can_be_captured

X = np.arange(300, dtype=np.float32)
Words = ctypes.POINTER(ctypes.c_uint64)


@pytest.fixture(autouse=True)
def forget_targets():
    yield
    callout.TARGETS.clear()


@pytest.fixture(scope="module")
def register(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    built, source = tmp_path_factory.mktemp("ffi") / "handlers.so", Path(__file__).parent
    flags = "-std=c++17", "-w", "-shared", "-fPIC", "-pthread", f"-I{jax.ffi.include_dir()}"
    subprocess.run([compiler, *flags, source / "handlers.cc", "-o", built], check=True)
    library = ctypes.CDLL(built)

    def register(symbol, prefix="users_"):
        jax.ffi.register_ffi_target(prefix + symbol, jax.ffi.pycapsule(getattr(library, symbol)))
        return prefix + symbol

    return register


def call_of(name):
    return lambda x: jax.ffi.ffi_call(name, x)(x) * 2


@pytest.mark.parametrize("symbol", ["split", "tasks", "later", "ordinal"])
def test_what_a_handler_may_ask_for(register, symbol):
    call = call_of(register(symbol))
    for jit in (jax.jit, insitu.jit):
        np.testing.assert_array_equal(jit(call)(X), (X + 1) * 2)


@pytest.mark.parametrize("symbol", ["split", "replayable"])
def test_a_handler_tells_whether_a_graph_can_replay_it(register, symbol):
    insitu.jit(call_of(name := register(symbol)))(X)
    assert says_it_can_be_captured(callout.TARGETS[name].address) == (symbol == "replayable")


def test_an_error_in_a_future_reaches_the_caller(register):
    with pytest.raises(insitu.Error, match=r"users_later.* failed: it is negative"):
        insitu.jit(call_of(register("later")))(X - 1)


def test_what_is_not_offered_is_an_error(register):
    with pytest.raises(insitu.Error, match=r"offers FFI handlers no .*run id"):
        insitu.jit(call_of(register("run_id")))(X)


@pytest.mark.parametrize("prefix", ["cpu_", "lapack_", "xla_", "tridiagonal_"])
def test_a_user_s_target_may_be_named_like_jaxlib_s(register, prefix):
    np.testing.assert_array_equal(insitu.jit(call_of(register("split", prefix)))(X), (X + 1) * 2)


def test_jaxlib_s_own_targets_are_not_adopted():
    insitu.jit(lambda x: jnp.linalg.eigh(jax.lax.lgamma(x)))(np.ones((9, 9), "f4"))
    assert not callout.TARGETS


@pytest.mark.parametrize(
    ("dtype", "dims", "layout"),
    [
        ("uint4", (8,), (0,)),
        ("int4", (3, 101), (1, 0)),
        ("int4", (), ()),
        ("uint2", (7, 3), (0, 1)),
        ("float4_e2m1fn", (2, 3), (0, 1)),
    ],
)
def test_narrow_elements_are_packed(register, dtype, dims, layout):
    name, bits = register("copy_bytes"), 2 if dtype == "uint2" else 4
    whole, every = math.prod(dims) * bits // 8, -(-math.prod(dims) * bits // 8)
    narrow = jax.ShapeDtypeStruct(dims, getattr(jnp, dtype))
    out = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct([whole], "u1"), input_layouts=[layout])
    into = jax.ffi.ffi_call(name, narrow, output_layouts=layout)

    def both_ways(data):
        elements = into(data, count=np.int64(every))
        return elements.astype("f4"), out(elements, count=np.int64(whole))

    data = np.random.default_rng(0).integers(0, 256, every, np.uint8)
    elements, same = insitu.jit(both_ways)(data)
    np.testing.assert_array_equal(same, data[:whole])
    np.testing.assert_array_equal(elements, jax.jit(both_ways)(data)[0])
    assert_matches_interpreter(jax.jit(both_ways).lower(data).as_text("hlo"), data)


def ask(slot, *fields):
    """Calls a function of the table. Gives the error's message, and the fields."""
    table = ctypes.cast(ffi_api.table_address(), Words)
    arguments = (ctypes.c_uint64 * (2 + len(fields)))(8 * (2 + len(fields)), 0, *fields)
    error = ctypes.CFUNCTYPE(ctypes.c_uint64, Words)(table[6 + slot])(arguments)
    return error and ffi_api.take_message(error), arguments[2:]


def test_the_table_answers_what_newer_headers_ask():
    find_extension, get_options, unknown = 18, 19, 30
    assert ask(find_extension, 0, 12345, 7) == (0, [0, 12345, 0])
    error, (_, options) = ask(get_options, 0, 0)
    assert not error and ctypes.cast(options, Words)[:3] == [48, 0, 0]
    assert "offers FFI handlers no" in ask(unknown)[0]
