"""What `insitu.jit` compiles for a GPU: JAX's dot algorithms, and the targets of `jax.ffi`."""

import ctypes
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from on_device import commands_of, floats
from simulator import simulated_device

import insitu
from insitu import jax_gpu_targets
from insitu.callouts import callout
from insitu.cuda import commands as c
from insitu.frontend import cuda_handler, lowering

Words = ctypes.POINTER(ctypes.c_uint64)


@pytest.fixture
def compiled(monkeypatch):
    """Gives the executable that `insitu.jit` makes of a function for a device."""

    def compile_for(device, fn, *arguments):
        made = []
        monkeypatch.setattr(lowering, "LISTENERS", [made.append])
        monkeypatch.setattr(cuda_handler, "backend", lambda _: cuda_handler.CudaBackend(device))
        insitu.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",))
        return made[0].executable

    yield compile_for
    for table in (callout.TARGETS, callout.GPU_TARGETS, jax_gpu_targets.REGISTERED):
        table.clear()


@pytest.mark.parametrize(
    ("algorithm", "form", "passes", "bits"),
    [
        ("TF32_TF32_F32", ("f32", True), 1, 10),
        ("TF32_TF32_F32_X3", ("f32", True), 3, 19),
        ("F16_F16_F32", ("f16", False), 1, 10),
        ("BF16_BF16_BF16", ("bf16", False), 1, 7),
        ("BF16_BF16_F32", ("bf16", False), 1, 7),
        ("BF16_BF16_F32_X3", ("bf16", False), 3, 14),
        ("BF16_BF16_F32_X6", ("bf16", False), 6, 20),
        ("BF16_BF16_F32_X9", ("bf16", False), 9, 20),
        ("F32_F32_F32", ("f32", False), 1, 20),
    ],
)
def test_dot_algorithm_reaches_tensor_cores(device, compiled, algorithm, form, passes, bits):
    x, y = floats(128, 128), floats(128, 128, seed=1)
    executable = compiled(device, lambda x, y: jnp.dot(x, y, precision=algorithm).T, x, y)
    calls = [command.call for command in commands_of(executable, c.Traced)]
    assert [(call.operand_type, call.tf32) for call in calls] == [form] * passes
    error = executable(x, y)[0].T - x.astype(np.float64) @ y
    assert (abs(error) < 2.0**-bits * (abs(x) @ abs(y))).all()


def test_product_in_passes_keeps_infinities_and_nans(device, compiled):
    x, y = floats(128, 128), np.ones((128, 128), np.float32)
    x[:3, 0] = np.inf, np.finfo(np.float32).min, 0
    x.view(np.uint32)[2, 0] = 0x7F800001
    executable = compiled(device, lambda x, y: jnp.dot(x, y, precision="BF16_BF16_F32_X6"), x, y)
    np.testing.assert_allclose(executable(x, y)[0][:3, 0], [np.inf, x[1, 0], np.nan], rtol=1e-6)


def test_eight_bit_floats_are_multiplied_in_bf16(device, compiled):
    x = floats(128, 128).astype(jnp.float8_e4m3fn)
    options = {"precision": "ANY_F8_ANY_F8_F32", "preferred_element_type": np.float32}
    executable, wide = compiled(device, lambda x: jnp.dot(x, x, **options), x), x.astype("f4")
    assert [each.call.operand_type for each in commands_of(executable, c.Traced)] == ["bf16"]
    np.testing.assert_allclose(executable(x)[0], wide @ wide, atol=1e-4)


def handler(work, traits=0):
    """An FFI handler of one array and one result. `work` takes their addresses and the context."""

    def at(address):
        return ctypes.cast(address, Words)

    def call(frame):
        if frame[1]:  # It is asked for its metadata.
            at(at(frame[1])[3])[4] = traits
        else:
            work(*(at(at(frame[n])[0])[3] for n in (9, 14)), frame[3])

    return ctypes.CFUNCTYPE(ctypes.c_void_p, Words)(call)


@pytest.mark.parametrize("traits", [0, 1])
@pytest.mark.parametrize("has_cpu_version", [False, True])
def test_ffi_target_for_cuda_runs_on_the_stream(simulated, compiled, traits, has_cpu_version):
    def on_stream(source, target, stream):
        streams.append(stream)
        device.call("cuMemcpyDtoDAsync", target, source, x.nbytes, stream)

    def fn(x):
        return jax.ffi.ffi_call(name, x)(x + 1) * 2

    device, x, streams = simulated_device(simulated), floats(100), []
    name, versions = f"copy_{traits}_{has_cpu_version}", {"CUDA": handler(on_stream, traits)}
    if has_cpu_version:
        versions["cpu"] = handler(lambda source, target, _: ctypes.memset(target, 0, x.nbytes))
    for platform, function in versions.items():
        capsule = jax.ffi.pycapsule(function)
        if platform == "cpu":
            insitu.register_custom_call(name, capsule)
        else:
            jax.ffi.register_ffi_target(name, capsule, platform)
    executable = compiled(device, fn, x)
    np.testing.assert_array_equal(executable(x)[0], (x + 1) * 2)
    assert [each.call.traceable for each in commands_of(executable, c.Traced)] == [bool(traits)]
    assert (streams == [device.stream]) != bool(traits)
    if has_cpu_version:
        np.testing.assert_array_equal(insitu.jit(fn)(x), 0)


@pytest.mark.parametrize("first", ["insitu", "jax"])
def test_target_that_goes_straight_to_the_plugin_is_seen(first):
    script = f"""
import {first}, jax
jax.ffi.register_ffi_target("early", 1, "gpu")
import insitu, jaxlib.xla_client
jaxlib.xla_client.register_custom_call_handler("CUDA", lambda *_: None)
jax.ffi.register_ffi_target("late", 2, "CUDA", api_version=0)
assert insitu.jax_gpu_targets.REGISTERED == {{"early": (1, 1), "late": (2, 0)}}
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(insitu.__file__).parents[1], check=True)
