"""Ctrl-C during a short call that donates leaves the caller with the call's results."""

import pytest
from children import in_child

# The program itself sends the signal, from native code, so it always comes during the call.
STEP = """
import ctypes, functools, jax, jax.numpy as jnp
from insitu.codegen.function import Function
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER
from insitu.cpu import native
from insitu.hlo.shape import S32

signal.signal(signal.SIGUSR1, signal.default_int_handler)
f = Function(Unit(native.host_target()), [POINTER, POINTER])
f.call("raise", f.constant(S32, signal.SIGUSR1))
f.unit.define(f, "send")
library = native.load_cached(f.unit)
insitu.register_custom_call("send", library.address("send"))
send = jax.ffi.ffi_call("send", [], has_side_effect=True, custom_call_api_version=1)

def step(w):
    jax.lax.cond(w[0] == 2, lambda: send(), lambda: [])
    return w + 1

def wrapped(run):
    def call(w):
        return jax.tree.map(jax.block_until_ready, {"w": run(w)})["w"]
    return call

def in_a_loop(run):
    global state
    try:
        while True:
            state = run(state)
    except KeyboardInterrupt:
        print(int(state[0]))

def before_a_wait(run):
    global state
    try:
        state = run(run(run(state)))
        threading.Event().wait(100)
    except KeyboardInterrupt:
        print(int(state[0]))

def with_no_loop_in_python(run):
    def advance(*_):
        global state
        state = run(state)
    try:
        functools.reduce(advance, iter(int, 1))
    except KeyboardInterrupt:
        print(int(state[0]) >= 3)
"""

RUNS = {
    "jit": "run = insitu.jit(step, donate_argnums=0)",
    "in a wrapper": "run = wrapped(insitu.jit(step, donate_argnums=0))",
    "under jax.jit": "run = jax.jit(insitu.jit(step), donate_argnums=0)",
    "enabled": "run = insitu.enabled()(jax.jit(step, donate_argnums=0))",
}


@pytest.mark.parametrize("name", RUNS)
def test_the_state_survives_and_the_interrupt_arrives(name):
    code = f"""
{RUNS[name]}
for drive in in_a_loop, before_a_wait, in_a_loop:
    state = jnp.zeros(3).block_until_ready()
    drive(run)
time.sleep(0.3)
print(signal.getsignal(signal.SIGURG) == signal.SIG_DFL)"""
    assert in_child(STEP + code) == ["3", "3", "3", "True"]


def test_calls_that_follow_each_other_cannot_hold_it_back_for_ever():
    code = """
state = jnp.zeros(3).block_until_ready()
with_no_loop_in_python(insitu.jit(step, donate_argnums=0))"""
    assert in_child(STEP + code) == ["True"]


def test_a_program_that_never_ends_is_still_stopped_by_it():
    code = """
run, state = insitu.jit(step, donate_argnums=0), jnp.full(3, 2.0).block_until_ready()
endless = insitu.compile(ENDLESS.format(n=2))
try:
    state = run(state)
    endless(np.ones(2, np.float32))
except KeyboardInterrupt:
    print(int(state[0]))"""
    assert in_child(STEP + code) == ["3"]
