"""What JAX can store never leads to another function's code."""

import gc
import re

import jax
import numpy as np
import pytest
from children import in_child
from jax.experimental.serialize_executable import serialize

import insitu
from insitu.frontend import handler, programs

X = np.ones(3, np.float32)


@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.jit(lambda x: f(x) + 1)])
def test_serialising_an_executable_is_refused(around):
    with pytest.raises(insitu.Error, match=r"cannot be serialised.*jax\.export"):
        serialize(around(insitu.jit(lambda x: x * 2)).lower(X).compile())


def ticket_of(lowered):
    return int(re.search(r"program = (\d+)", lowered.as_text())[1])


def call_with(ticket):
    """As a module does that was stored as text or bytecode."""
    call = jax.ffi.ffi_call(handler.TARGET, jax.ShapeDtypeStruct(X.shape, X.dtype))
    return jax.jit(lambda x: call(x, program=np.int64(ticket)))(X).tolist()


def test_a_stored_call_runs_its_own_function_or_none():
    lowered = insitu.jit(lambda x: x * 2).lower(X)
    ticket = ticket_of(lowered)
    assert call_with(ticket) == [2, 2, 2]
    del lowered
    jax.clear_caches()
    gc.collect()
    successor = insitu.jit(lambda x: x + 100).lower(X)
    of_another_process = ticket_of(successor) ^ programs.ROWS
    for stale in (ticket, of_another_process, 0, -1, programs.ROWS - 1):
        with pytest.raises(jax.errors.JaxRuntimeError, match="another process, or has been freed"):
            call_with(stale)


def test_jax_s_persistent_cache_serves_each_function_its_own_code(tmp_path):
    code = """
        import jax
        for factor in os.environ["FACTORS"]:
            scale = insitu.jit(lambda x: x * int(factor))
            print(np.asarray(jax.jit(lambda x: scale(x) + 1)(np.ones(3, "i4")))[0])
        print(len(os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])))"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, again, swapped = (in_child(code, FACTORS=x, **settings) for x in ("23", "23", "32"))
    assert first[:2] == ["3", "4"] and again == first and swapped[:2] == ["4", "3"]
